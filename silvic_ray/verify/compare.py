"""Find the first row whose computed or written value differs from the expected one."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import on_device_of, on_host


class Difference(NamedTuple):
    row: int
    description: str
    """Completes "the score is ...", with both values."""


def first_difference(got: NDArray[Any], want: NDArray[Any], ulps: int = 0) -> Difference | None:
    """Compare the bits of two (rows, outputs) arrays, allowing `ulps` units in the last place."""
    unsigned = f"u{want.itemsize}"
    got_bits, want_bits = got.view(unsigned), want.view(unsigned)
    if np.array_equal(got_bits, want_bits):
        return None
    distances = np.maximum(got_bits, want_bits) - np.minimum(got_bits, want_bits)
    differing = np.argwhere(distances > ulps)
    if not len(differing):
        return None
    row, output = differing[0]
    digits = 2 * want.itemsize
    wrong = f"{got[row, output]!s} (0x{got_bits[row, output]:0{digits}x})"
    right = f"{want[row, output]!s} (0x{want_bits[row, output]:0{digits}x})"
    which = f" for output {output}" if got.shape[1] > 1 else ""
    return Difference(int(row), f"{wrong}{which}, but should be {right}")


def first_written_difference(
    column: pa.ChunkedArray, want: NDArray[Any], ulps: int = 0
) -> Difference | None:
    """As `first_difference`, for a written column of numbers or of lists of numbers."""
    width = want.shape[1]
    cells = column.to_pylist()
    rows = cells if width > 1 else [[cell] for cell in cells]
    for number, row in enumerate(rows):
        if row is None or len(row) != width or None in row:
            return Difference(number, f"{cells[number]}, but should be {want[number].tolist()}")
    return first_difference(np.array(rows, want.dtype), want, ulps)


def first_other_leaf(got: NDArray[np.int32], want: NDArray[np.int32]) -> Difference | None:
    """Compare two (rows, trees) arrays."""
    differing = np.argwhere(got != want)
    if not len(differing):
        return None
    row, tree = differing[0]
    return Difference(
        int(row), f"leaf {got[row, tree]} in tree {tree}, but should be {want[row, tree]}"
    )


def first_beyond(
    got: NDArray[np.float32], want: NDArray[np.float64], tolerance: NDArray[np.float64]
) -> Difference | None:
    """Compare contributions, of shape (rows, outputs, features + 1). NaN is beyond any bound."""
    differing = np.argwhere(~(np.abs(got - want) <= tolerance))
    if not len(differing):
        return None
    cell = tuple(differing[0])
    row, output, feature = cell
    which = "the bias" if feature == got.shape[2] - 1 else f"feature {feature}"
    if got.shape[1] > 1:
        which += f" of output {output}"
    right = f"{want[cell]:.9g} to within {np.broadcast_to(tolerance, got.shape)[cell]:.2g}"
    return Difference(int(row), f"{got[cell]!s} for {which}, but should be {right}")


def first_wrong_sum(
    contributions: Any, raw_scores: Any, tolerance: NDArray[np.float64]
) -> Difference | None:
    """The first row whose contributions do not add up to its raw score. Takes CuPy arrays too.

    A row whose raw score overflowed is passed over, as it is a bad row.
    """
    with np.errstate(invalid="ignore"):
        sums = contributions.sum(axis=2, dtype=np.float64)
        is_wrong = ~(np.abs(sums - raw_scores) <= on_device_of(sums, tolerance)) & np.isfinite(
            raw_scores
        )
    if not is_wrong.any():
        return None
    row, output = np.argwhere(on_host(is_wrong))[0]
    got, want = (on_host(array)[row, output] for array in (sums, raw_scores))
    which = f" for output {output}" if sums.shape[1] > 1 else ""
    allowed = np.broadcast_to(tolerance, sums.shape)[row, output]
    return Difference(
        int(row), f"{got:.9g} in all{which}, but should be {want:.9g} to within {allowed:.2g}"
    )


def written_lists(column: pa.ChunkedArray, shape: tuple[int, ...]) -> NDArray[Any] | Difference:
    """A written column of lists as an array, or a `Difference` if a row does not have `shape`."""
    cells = column.combine_chunks()
    cells_per_row = 1

    def wrong_shape(cell: int) -> Difference:
        wanted = " lists of ".join(map(str, shape))
        return Difference(cell // cells_per_row, f"not {wanted} numbers")

    for width in shape:
        if cells.null_count:
            return wrong_shape(_first_null(cells))
        other_widths = np.flatnonzero(np.diff(cells.offsets.to_tensor()) != width)
        if len(other_widths):
            return wrong_shape(int(other_widths[0]))
        cells = cells.flatten()
        cells_per_row *= width
    if cells.null_count:
        return wrong_shape(_first_null(cells))
    return np.asarray(cells.to_tensor()).reshape(len(column), *shape)


def _first_null(cells: pa.Array) -> int:
    return int(cells.is_valid().to_pylist().index(False))


def first_changed_value(written: pa.ChunkedArray, read: pa.ChunkedArray) -> Difference | None:
    """Compare a column that was copied to the output, perhaps in a wider type."""
    got = written.combine_chunks()
    if read.null_count == len(read):
        want = pa.nulls(len(read), got.type)
    else:
        try:
            want = read.cast(got.type).combine_chunks()
        except pa.ArrowException:
            return Difference(0, f"of type {got.type}, which cannot hold its {read.type} values")
    if got.equals(want):
        return None
    # Arrow says that NaN differs from NaN, so unequal cells are also compared as text.
    for row in range(len(got)):
        if not got[row].equals(want[row]) and spelled(got, row) != spelled(want, row):
            return Difference(row, f"{spelled(got, row)}, but should be {spelled(want, row)}")
    return None


def spelled(column: pa.Array, row: int) -> str:
    """One cell as text. Arrow formats it, as Python's types cannot hold every date and time."""
    no_limit = 1 << 30
    text: str = column.slice(row, 1).to_string(
        window=no_limit, container_window=no_limit, skip_new_lines=True, element_size_limit=no_limit
    )
    return text.removeprefix("[").removesuffix("]")
