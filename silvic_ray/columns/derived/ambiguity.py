"""Find untyped columns whose type would matter to the user's own code in a pipeline.

A CSV cell `1` may have been the float 1.0, the integer 1 or the text "1" in training. We run the
steps on each of these readings, and refuse the column if the scores would depend on our choice.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.columns.derived.own_steps import OwnSteps
from silvic_ray.columns.values import Features
from silvic_ray.model.pipeline.running import Form

# Each distinct cell of a column is tried once, until this many have been tried.
_MOST_CELLS_TRIED = 4096
# A cell may matter only beside certain cells of other columns, so some whole rows are tried too.
_FIRST_ROWS_TRIED = 256

_Run = Callable[[pa.ChunkedArray], NDArray[np.float64] | None]
"""Runs the steps on one reading of a column. Gives shape (features, rows), or None if they fail."""


class AmbiguityCheck:
    """Checks the inputs of one section of a pipeline. Safe to share between threads."""

    def __init__(self, steps: OwnSteps) -> None:
        self._steps = steps
        self._tried: defaultdict[int, set[str]] = defaultdict(set)

    def ambiguous_inputs(
        self, features: Features, forms: Sequence[Form], good: NDArray[np.int64]
    ) -> Iterator[int]:
        """The inputs for which the `good` rows could be read in two ways."""
        for index, cells in features.untyped.items():
            tried = self._tried[index]
            if index not in self._steps.read_by_user_code or len(tried) >= _MOST_CELLS_TRIED:
                continue
            rows = good[_rows_to_try(cells.take(good), list(tried))]
            if not len(rows):
                continue
            if self._is_ambiguous(features, forms, index, rows):
                yield index
            tried.update(cells.take(rows).drop_null().to_pylist())

    def _is_ambiguous(
        self, features: Features, forms: Sequence[Form], index: int, rows: NDArray[np.int64]
    ) -> bool:
        columns = self._steps.take(features.columns, rows)

        def run(reading: pa.ChunkedArray) -> NDArray[np.float64] | None:
            given = [*forms[:index], "as_it_is", *forms[index + 1 :]]
            is_new_text = pa.types.is_string(reading.type) and forms[index].startswith("float")
            try:
                transformed = self._steps.run(
                    {**columns, index: reading}, given if is_new_text else forms
                )
                values, _ = self._steps.read(transformed)
            except Exception:  # A step may raise anything.
                return None
            return np.array([values[used] for used in self._steps.used], np.float64)

        parsed = columns[index]
        text = pc.utf8_trim_whitespace(features.untyped[index].take(rows).cast(pa.string()))
        text = pc.if_else(pc.equal(text, ""), None, text)
        ours = run(parsed)
        if ours is None:
            return run(text) is not None
        return _differs_as_integers(run, parsed, ours) or _differs_as_text(run, text, ours)


def _rows_to_try(cells: pa.ChunkedArray, tried: list[str]) -> NDArray[np.int64]:
    """Among the rows whose cell is new: the first few, and the first that has each cell."""
    is_new = pc.and_(cells.is_valid(), pc.invert(pc.is_in(cells, pa.array(tried, cells.type))))
    rows = np.flatnonzero(is_new.to_numpy(zero_copy_only=False))
    codes = cells.take(rows).combine_chunks().dictionary_encode().indices.to_numpy()
    firsts = np.unique(codes, return_index=True)[1][:_MOST_CELLS_TRIED]
    return np.union1d(rows[:_FIRST_ROWS_TRIED], rows[firsts])


def _differs_as_integers(run: _Run, parsed: pa.ChunkedArray, ours: NDArray[np.float64]) -> bool:
    if not pa.types.is_floating(parsed.type):
        return False
    try:
        integers = pa.array(parsed.to_numpy(), from_pandas=True).cast(pa.int64())
    except pa.ArrowInvalid:  # The numbers are not whole.
        return False
    result = run(pa.chunked_array([integers]))
    return result is not None and bool(_differing(result, ours).any())


def _differs_as_text(run: _Run, text: pa.ChunkedArray, ours: NDArray[np.float64]) -> bool:
    """Whether the code knows some cell by its spelling, as `column == "1"` does.

    Code that is meant for numbers, such as `column == 1`, also gives another result on text. To
    tell the two apart, each cell is tried in a second spelling: "1" becomes "1e0". Code that is
    meant for numbers treats both spellings alike.
    """
    as_written = run(text)
    if as_written is None or not _differing(as_written, ours).any():
        return False
    respelled = run(pc.binary_join_element_wise(text, "e0", ""))
    if respelled is None:
        return False
    return bool((_differing(as_written, ours) & _differing(as_written, respelled)).any())


def _differing(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray((first != second) & ~(np.isnan(first) & np.isnan(second)))
