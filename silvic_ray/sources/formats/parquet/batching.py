"""Keep batches of a Parquet file small in bytes, when its kept cells are large.

No metadata bounds a batch's size, as dictionary pages let a tiny file decode to gigabytes. So
columns whose cells may be large are read in short steps, and the others in batches of equal length.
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
        """The reader's `set_batch_size` changes `rows` for the batches that follow."""
        yield from self.reader.iter_batches(rows, groups, self.leaves, use_threads=False)


def may_be_large(data_type: pa.DataType) -> bool:
    """Whether its cells may be large. A dictionary's cells count as small: they stay encoded."""
    return cell_bits(data_type) > _SMALL_CELL_BITS and not pa.types.is_null(data_type)


def bounded_batches(
    large: Columns, others: Columns, groups: list[int], rows: int
) -> Iterator[pa.RecordBatch]:
    if not others.leaves:
        yield from _in_steps(large, groups, rows)
        return
    wanted = rows

    def leading() -> Iterator[pa.RecordBatch]:
        nonlocal wanted
        for batch in _in_steps(large, groups, rows):
            others.reader.set_batch_size(wanted := len(batch))
            yield batch

    def following() -> Iterator[pa.RecordBatch]:
        yield from others.batches(groups, wanted)

    for first, second in aligned(leading(), following()):
        for field, column in zip(first.schema, first.columns):
            second = second.append_column(field, column)
        yield second


def _in_steps(columns: Columns, groups: list[int], rows: int) -> Iterator[pa.RecordBatch]:
    steps: list[pa.RecordBatch] = []
    count = size = 0
    for step in columns.batches(groups, min(_FIRST_STEP_ROWS, rows)):
        step_bytes = max(step.get_total_buffer_size(), 1)
        steps.append(step)
        count, size = count + len(step), size + step_bytes
        if count >= rows or size >= KEPT_BYTES_A_BATCH - _STEP_BYTES:
            batch, steps, count, size = pa.concat_batches(steps), [], 0, 0
            yield batch
        fitting = _STEP_BYTES * len(step) // step_bytes
        columns.reader.set_batch_size(max(min(fitting, _MOST_ROWS_A_STEP, rows - count), 1))
    if count:
        yield pa.concat_batches(steps)


def aligned(
    batches: Iterable[pa.RecordBatch], others: Iterator[pa.RecordBatch]
) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
    """Pair two readings of the same rows. Arrow may end their batches at different rows."""
    other = None
    for batch in batches:
        while len(batch):
            if not other and (other := next(others, None)) is None:
                raise pa.ArrowInvalid("its columns differ in length")
            count = min(len(batch), len(other))
            yield batch.slice(0, count), other.slice(0, count)
            batch, other = batch.slice(count), other.slice(count)
