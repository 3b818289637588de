"""Keep batches of a Parquet file small in bytes, when its kept cells are large.

No metadata bounds a batch's size, as dictionary pages let a tiny file decode to gigabytes. So
columns whose cells may be large are read in short steps, which are joined into batches. The other
columns are read in batches of matching length.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from silvic_ray.arrays import cell_bits
from silvic_ray.sources.base import KEPT_BYTES_A_BATCH

_MOST_ROWS_A_STEP = 4096
_FIRST_STEP_ROWS = 64
_STEP_BYTES = KEPT_BYTES_A_BATCH // 4
_SMALL_CELL_BITS = 256


class Columns(NamedTuple):
    """Some of a file's columns, with a reader of their own."""

    reader: pq.ParquetReader
    leaves: list[int]

    def batches(self, groups: list[int], rows: int) -> Iterator[pa.RecordBatch]:
        """Yield batches of `rows` rows, until a call to `reader.set_batch_size` sets a new size."""
        yield from self.reader.iter_batches(rows, groups, self.leaves, use_threads=False)


def may_be_large(data_type: pa.DataType) -> bool:
    """Whether its cells may be large. A dictionary's cells count as small: they stay encoded."""
    return cell_bits(data_type) > _SMALL_CELL_BITS and not pa.types.is_null(data_type)


def bounded_batches(
    large: Columns, others: Columns, groups: list[int], rows: int
) -> Iterator[pa.RecordBatch]:
    """Read `large` in steps, and join each batch of it with the same rows of `others`."""
    if not others.leaves:
        yield from _in_steps(large, groups, rows)
        return
    latest_rows = rows

    def large_batches() -> Iterator[pa.RecordBatch]:
        nonlocal latest_rows
        for batch in _in_steps(large, groups, rows):
            latest_rows = len(batch)
            others.reader.set_batch_size(latest_rows)
            yield batch

    def other_batches() -> Iterator[pa.RecordBatch]:
        # This generator starts only after `large_batches` has first set `latest_rows`.
        yield from others.batches(groups, latest_rows)

    for large_batch, joined in aligned(large_batches(), other_batches()):
        for field, column in zip(large_batch.schema, large_batch.columns):
            joined = joined.append_column(field, column)
        yield joined


def _in_steps(columns: Columns, groups: list[int], rows: int) -> Iterator[pa.RecordBatch]:
    steps: list[pa.RecordBatch] = []
    held_rows = held_bytes = 0
    for step in columns.batches(groups, min(_FIRST_STEP_ROWS, rows)):
        step_bytes = max(step.get_total_buffer_size(), 1)
        steps.append(step)
        held_rows += len(step)
        held_bytes += step_bytes
        if held_rows >= rows or held_bytes >= KEPT_BYTES_A_BATCH - _STEP_BYTES:
            batch = pa.concat_batches(steps)
            steps = []
            held_rows = held_bytes = 0
            yield batch
        fitting_rows = _STEP_BYTES * len(step) // step_bytes
        next_rows = min(fitting_rows, _MOST_ROWS_A_STEP, rows - held_rows)
        columns.reader.set_batch_size(max(next_rows, 1))
    if held_rows:
        yield pa.concat_batches(steps)


def aligned(
    batches: Iterable[pa.RecordBatch], others: Iterator[pa.RecordBatch]
) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
    """Pair two readings of the same rows. Arrow may end their batches at different rows."""
    other = None
    for batch in batches:
        while len(batch):
            if other is None or not len(other):
                other = next(others, None)
            if other is None:
                raise pa.ArrowInvalid("its columns differ in length")
            count = min(len(batch), len(other))
            yield batch.slice(0, count), other.slice(0, count)
            batch, other = batch.slice(count), other.slice(count)
