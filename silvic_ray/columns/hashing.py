"""Give the hashes by which CatBoost knows categories."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.columns import buffers
from silvic_ray.columns.kinds import kind_of

_WIDE_OFFSETS = (pa.large_string(), pa.large_binary())


def hashes(array: pa.Array) -> NDArray[np.float64]:
    """Of texts, or of the digits of whole numbers. A null gives NaN."""
    # Imported here, so that a job with no such categories does not pay for it.
    from silvic_ray.kernels.cpu.hashes import hash_texts

    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    if pa.types.is_dictionary(array.type):
        return buffers.per_row(array, hashes(array.dictionary), np.nan)
    if kind_of(array.type) == "number":
        encoded = pc.dictionary_encode(array.cast("int8") if array.type == pa.bool_() else array)
        return buffers.per_row(encoded, hashes(encoded.dictionary.cast(pa.string())), np.nan)
    if array.type not in (pa.string(), pa.binary(), *_WIDE_OFFSETS):
        array = array.cast(pa.large_binary())
    found, (_, cells, texts) = np.empty(len(array)), array.buffers()
    width = 8 if array.type in _WIDE_OFFSETS else 4
    stored = memoryview(cells).toreadonly()
    offsets = np.frombuffer(stored, f"i{width}", len(array) + 1, width * array.offset)
    hash_texts(offsets, texts.address if texts else 0, found)
    return buffers.nulls_as_nan(array, found)
