"""Hash cells in two ways: as CatBoost hashes categories, and to 64 bits for comparing rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.arrays import TEXT_TYPES, text_offsets
from silvic_ray.columns import buffers
from silvic_ray.columns.kinds import kind_of
from silvic_ray.sources.formats.nested import child_arrays, list_lengths

_NULL_HASH = np.uint64(0x9E3779B97F4A7C15)


def hashes(array: pa.Array) -> NDArray[np.float64]:
    """CatBoost's hash of each text, or of each whole number written as text. A null gives NaN."""
    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    if pa.types.is_dictionary(array.type):
        return buffers.per_row(array, hashes(array.dictionary), np.nan)
    if kind_of(array.type) == "number":
        encoded = pc.dictionary_encode(array.cast("int8") if array.type == pa.bool_() else array)
        return buffers.per_row(encoded, hashes(encoded.dictionary.cast(pa.string())), np.nan)
    return buffers.nulls_as_nan(array, _of_texts(array).astype(np.int32).astype(np.float64))


def _of_texts(array: pa.Array) -> NDArray[np.uint64]:
    # Imported here, so that a job that hashes nothing does not pay for it.
    from silvic_ray.kernels.cpu.hashes import hash_texts

    if array.type not in TEXT_TYPES:
        array = array.cast(pa.large_binary())
    found = np.empty(len(array), np.uint64)
    texts = array.buffers()[2]
    hash_texts(text_offsets(array), texts.address if texts else 0, found)
    return found


def mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Spread each number's bits over all 64. Different numbers stay different."""
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        numbers = (numbers ^ (numbers >> 31)) * np.uint64(factor)
    return np.asarray(numbers ^ (numbers >> 31))


def cell_hashes(array: pa.Array) -> NDArray[np.uint64]:
    """A hash of each cell. Equal cells have equal hashes, and so do all nulls."""
    array = getattr(array, "storage", array)
    if array.null_count == len(array):
        return np.full(len(array), _NULL_HASH)
    if pa.types.is_dictionary(array.type):
        return buffers.per_row(array, cell_hashes(array.dictionary), _NULL_HASH)
    if pa.types.is_temporal(array.type):
        array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    if pa.types.is_struct(array.type):
        found = _combined(map(cell_hashes, child_arrays(array)), len(array))
    elif children := child_arrays(array):
        found = _of_lists(cell_hashes(children[0]), list_lengths(array))
    elif kind_of(array.type) == "text":
        found = _of_texts(array)
    elif pa.types.is_decimal(array.type):
        found = _of_texts(array.cast(pa.string()))
    elif pa.types.is_floating(array.type):
        # Adding 0.0 turns -0.0 into 0.0.
        found = mixed((buffers.numbers(array).astype(np.float64) + 0.0).view(np.uint64))
    else:
        found = mixed(buffers.numbers(array).astype(np.uint64))
    return np.where(buffers.nulls(array), _NULL_HASH, found) if array.null_count else found


def row_hashes(table: pa.Table) -> NDArray[np.uint64]:
    """A hash of each row, which depends on the order of the columns."""
    by_batch = (
        _combined(map(cell_hashes, batch.columns), len(batch)) for batch in table.to_batches()
    )
    return np.concatenate([np.zeros(0, np.uint64), *by_batch])


def _combined(columns: Iterable[NDArray[np.uint64]], rows: int) -> NDArray[np.uint64]:
    found = np.ones(rows, np.uint64)
    for column in columns:
        found = mixed(found + column)
    return found


def _of_lists(items: NDArray[np.uint64], lengths: NDArray[Any]) -> NDArray[np.uint64]:
    """A hash of each list, from the hashes of all the lists' items, end to end."""
    ends = np.cumsum(lengths)
    starts = ends - lengths
    places = np.arange(len(items)) - np.repeat(starts, lengths)
    terms = mixed(items + mixed(places.astype(np.uint64) + np.uint64(1)))
    totals = np.cumsum(np.append(np.uint64(0), terms))
    return np.asarray(totals[ends] - totals[starts])
