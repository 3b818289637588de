"""Stream the record batches of an Arrow IPC file (Feather) or stream.

Neither format stores a total row count, so we add up the counts in the record batches' headers.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from silvic_ray.arrays import cell_bits
from silvic_ray.sources.formats.base import from_start
from silvic_ray.sources.formats.ipc.schema import open_ipc
from silvic_ray.sources.formats.pandas_metadata import RangeIndex, named_columns, with_range_index
from silvic_ray.sources.formats.refusals import (
    classifying_errors,
    refuse_unreadable,
    with_unreadable,
)
from silvic_ray.sources.pieces import Extent, Piece

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SAMPLE_BYTES = 1 << 20
_LARGE_BATCH_BYTES = 128 << 20
_COPY_BYTES = 32 << 20
# The extent of an empty piece.
_NO_ROWS = Extent(0, 0, is_last=False)


class IpcFileReader:
    untyped = None

    @classifying_errors()
    def __init__(self, file: pa.NativeFile, remote: bool) -> None:
        self._file, footer, self._unreadable = open_ipc(file, is_stream=False)
        self._remote = remote
        self._batch_count: int = footer.num_record_batches
        self._batch_rows: dict[int, int] = {}
        self._stored_schema: pa.Schema = footer.schema
        schema, self._range_index = with_range_index(
            self._stored_schema, lambda: self._rows_in(range(self._batch_count))
        )
        self.schema: pa.Schema = with_unreadable(schema, self._unreadable)
        self.rows: int | None = None if self._batch_count else 0

    @classifying_errors()
    def estimate_rows(self) -> float:
        if not self._batch_count:
            return 0
        # All batches but the last usually have the same size, so count the middle one and the last.
        last = self._batch_count - 1
        return self._rows_in([last // 2]) * last + self._rows_in([last])

    @classifying_errors()
    def extent(self, piece: Piece) -> Extent:
        numbers = self._batch_numbers(piece)
        if not numbers and self._batch_count:
            return _NO_ROWS
        is_last = not any(
            self._rows_in([later]) for later in range(numbers.stop, self._batch_count)
        )
        return Extent(self._rows_in(range(numbers.start)), self._rows_in(numbers), is_last)

    def tables(
        self, names: Sequence[str], piece: Piece, rows: int
    ) -> Iterator[tuple[int, pa.Table]]:
        refuse_unreadable(self._unreadable, names)
        if numbers := self._batch_numbers(piece):
            with classifying_errors():
                first_row = self._rows_in(range(numbers.start))
            yield from _slices(
                self._batches(names, numbers), names, self._range_index, first_row, rows
            )

    def _batch_numbers(self, piece: Piece) -> range:
        # A remote file is not split. Each piece would have to count the rows before it, and that
        # takes one request for each earlier batch.
        pieces = 1 if self._remote else piece.count
        start = piece.index * self._batch_count // pieces
        stop = (piece.index + 1) * self._batch_count // pieces
        return range(min(start, self._batch_count), min(stop, self._batch_count))

    def _batches(self, names: Sequence[str], numbers: range) -> Iterator[pa.RecordBatch]:
        wanted = set(names)
        fields = [i for i, name in enumerate(self._stored_schema.names) if name in wanted]
        # From a remote file, read every column (`[]` means all), so that a batch takes one request.
        reader = self._open([] if self._remote else fields)
        for number in numbers:
            batch = reader.get_batch(number)
            self._batch_rows[number] = batch.num_rows
            yield batch
            del batch  # See `_slices`.

    def _rows_in(self, numbers: Sequence[int]) -> int:
        for number in numbers:
            if number not in self._batch_rows:
                self._batch_rows[number] = self._narrowest_column.get_batch(number).num_rows
        return sum(self._batch_rows[number] for number in numbers)

    @cached_property
    def _narrowest_column(self) -> Any:
        widths = list(map(cell_bits, self._stored_schema.types))
        return self._open([widths.index(min(widths))] if widths else [])

    def _open(self, fields: list[int]) -> Any:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        return pa.ipc.open_file(self._file, options=options)


class IpcStreamReader:
    untyped = None

    @classifying_errors()
    def __init__(self, file: pa.NativeFile, remote: bool) -> None:
        self._file, header, self._unreadable = open_ipc(file, is_stream=True)
        self._remote = remote
        self._stated_rows: int | None = None
        schema, self._range_index = with_range_index(header.schema, self._count_rows)
        self.schema: pa.Schema = with_unreadable(schema, self._unreadable)
        self.rows: int | None = None

    @classifying_errors()
    def estimate_rows(self) -> float:
        stream, rows = self._file, 0
        stream.seek(0)
        for batch in _open_stream(stream):
            rows += batch.num_rows
            if rows and stream.tell() >= _SAMPLE_BYTES:
                return float(rows * self._file.size() / stream.tell())
        return rows

    @classifying_errors()
    def extent(self, piece: Piece) -> Extent:
        return _NO_ROWS if piece.index else Extent(0, self._count_rows(), True)

    def tables(
        self, names: Sequence[str], piece: Piece, rows: int
    ) -> Iterator[tuple[int, pa.Table]]:
        refuse_unreadable(self._unreadable, names)
        if not piece.index:
            yield from _slices(self._batches(), names, self._range_index, 0, rows)

    def _count_rows(self) -> int:
        if self._stated_rows is None:
            return sum(map(len, self._batches()))
        return self._stated_rows

    def _batches(self) -> Iterator[pa.RecordBatch]:
        stream = from_start(self._file, self._remote)
        rows = 0
        for batch in _open_stream(stream):
            rows += batch.num_rows
            yield batch
            del batch  # See `_slices`.
        # Arrow says nothing if data follows the end mark, or the mark is missing. Both lose rows.
        if stream.read(1):
            raise pa.ArrowInvalid("more follows the end of its Arrow stream")
        mark_bytes = len(_END_OF_STREAM)
        if self._file.read_at(mark_bytes, self._file.size() - mark_bytes) != _END_OF_STREAM:
            raise pa.ArrowInvalid("its Arrow stream has no end mark, so it was cut off")
        self._stated_rows = rows


def _open_stream(stream: pa.NativeFile) -> Any:
    return pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))


def _slices(
    batches: Iterable[pa.RecordBatch],
    names: Sequence[str],
    index: RangeIndex | None,
    first_row: int,
    rows: int,
) -> Iterator[tuple[int, pa.Table]]:
    """Cut record batches into tables, and yield each with the number of its first row.

    The slices of a large batch are copied, so that the batch is freed before the next is read.
    """
    with classifying_errors():
        for batch in batches:
            table = named_columns(batch, names, index, first_row)
            # Arrow takes offsets and dictionary indices on trust, and a damaged one could crash it.
            table.validate(full=True)
            size = batch.get_total_buffer_size()
            is_large = size > _LARGE_BATCH_BYTES
            step = min(rows, len(table) * _COPY_BYTES // size + 1) if is_large else rows
            for start in range(0, len(table), step):
                excerpt = table.slice(start, step)
                yield first_row + start, _copied(excerpt) if is_large else excerpt
            first_row += len(table)
            batch = table = excerpt = None  # Free the batch.


def _copied(table: pa.Table) -> pa.Table:
    return pa.Table.from_batches([pa.concat_batches(table.to_batches())])
