"""Stream the rows of a CSV file through Arrow's reader.

At first, Arrow parses numbers as it reads, and skips most columns that are not wanted. If that
meets an error or a blank row, the file is read again with every column as text, and the rows that
were already given are skipped.
"""

import csv
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from silvic_ray.errors import InputError
from silvic_ray.sources import cells
from silvic_ray.sources.base import Request
from silvic_ray.sources.formats.base import UntypedCells
from silvic_ray.sources.formats.csv.head import HEAD_BYTES, CsvHead
from silvic_ray.sources.formats.csv.totals import refuse_totals
from silvic_ray.sources.names import name_key
from silvic_ray.sources.pieces import Extent, Piece

_MOST_TABLE_BYTES = 32 << 20
_ROWS_THAT_TELL_TEXT = 20
_BYTES_THAT_TELL_COMPRESSION = 1 << 16
_NOT_TEXT = "the file is not UTF-8 text, nor whole UTF-16; save it again as CSV UTF-8"


class CsvReader:
    """Gives columns as text. A column that is wanted only as a number may come as float64."""

    def __init__(
        self,
        stream: Callable[[], pa.NativeFile],
        head: CsvHead,
        request: Request,
        size: int,
        is_compressed: bool,
    ) -> None:
        self._stream, self._head = stream, head
        self._width = len(head.header)
        self._size, self._is_compressed = size, is_compressed
        self._positions = {name: position for position, name in enumerate(head.header)}
        self._inputs = self._positions_of(request.inputs)
        self._numbers = self._inputs - self._positions_of(set(request.inputs) - request.numbers)
        self._kept = self._positions_of(request.kept)
        # A row must fit in one block. But blocks are kept small, as Arrow reads 32 of them ahead.
        self._block_bytes = max(HEAD_BYTES, 16 * head.longest_line)
        self._quotes_pair_up = False
        self._rows_parsed = 0
        self.schema: pa.Schema = pa.schema([(name, pa.null()) for name in head.header])
        self.rows: int | None = 0 if head.is_empty else None

    def _positions_of(self, names: Iterable[str]) -> set[int]:
        keys = set(map(name_key, names))
        return {at for at, name in enumerate(self._head.header) if name_key(name) in keys}

    @property
    def untyped(self) -> UntypedCells:
        return self

    def first_cells(self, name: str) -> list[str]:
        return [row[self._positions[name]] for row in self._head.first_rows]

    @cached_property
    def decimal_mark(self) -> cells.DecimalMark:
        numbers = (row[at] for row in self._head.first_rows for at in self._numbers)
        # Semicolon files often use "." for thousands, so no decimal mark is assumed for them.
        return cells.decimal_mark(numbers, None if self._head.delimiter == ";" else ".")

    def estimate_rows(self) -> float:
        head = self._head
        rows = head.line_count - head.lines_before_rows
        if head.is_whole:
            return rows
        stored_bytes = float(len(head.first_bytes))
        if self._is_compressed:
            sample = head.first_bytes[:_BYTES_THAT_TELL_COMPRESSION]
            stored_bytes *= len(zlib.compress(sample)) / len(sample)
        return rows * self._size / stored_bytes

    def extent(self, piece: Piece) -> Extent:
        """A CSV states no row count, so this uses the parser's count, less the blank rows."""
        if piece.index:
            return Extent(0, 0, is_last=False)
        return Extent(0, self._rows_parsed, is_last=True)

    def tables(
        self, names: Sequence[str], piece: Piece, rows: int
    ) -> Iterator[tuple[int, pa.Table]]:
        if piece.index:
            return
        positions = [self._positions[name] for name in names]
        first_row, table = 0, None
        for table in self._tables(positions, rows):
            if not self._quotes_pair_up and any(map(self._may_have_swallowed_a_row, table.columns)):
                self._check_quotes()
            columns = [table[str(at)] for at in positions]
            if self._head.padded:
                columns = [pc.ascii_ltrim(c, " ") if c.type == "string" else c for c in columns]
            yield first_row, pa.Table.from_arrays(columns, list(names))
            first_row += len(table)
        if table is not None:
            inputs = {str(at): at in self._numbers for at in positions if at in self._inputs}
            refuse_totals(table, inputs, lambda: self._tables(positions, rows))

    def _tables(self, positions: list[int], rows: int) -> Iterator[pa.Table]:
        wanted = dict.fromkeys(positions, pa.string())
        rows_given = 0
        with suppress(pa.ArrowInvalid, UnicodeError):
            for table in self._gather(self._open(self._quick_types(wanted)), rows):
                if self._blank(table) is not None:
                    break
                yield table
                rows_given += len(table)
            else:
                return
        # The quick reading met an error or a blank row, so start again.
        rows_to_skip = rows_given
        for table in self._text_tables(wanted, rows):
            skipped = min(rows_to_skip, len(table))
            table = table.slice(skipped)
            rows_to_skip -= skipped
            if (blank := self._blank(table)) is not None:
                self._rows_parsed -= pc.sum(blank).as_py()
                table = table.filter(pc.invert(blank))
            if len(table):
                yield table

    def _quick_types(self, wanted: dict[int, pa.DataType]) -> dict[int, pa.DataType]:
        first_rows = self._head.first_rows[:_ROWS_THAT_TELL_TEXT]
        texts = {
            at
            for at in range(self._width)
            if not all(row[at] in cells.MISSING or cells.is_number(row[at]) for row in first_rows)
        }
        numbers = self._numbers.intersection(wanted) - texts - self._kept
        floats = dict.fromkeys(numbers, pa.float64()) if self.decimal_mark else {}
        # The first, last and text columns are read too, to detect a stray quote or a row of totals.
        return dict.fromkeys([0, *texts, self._width - 1], pa.binary()) | wanted | floats

    def _text_tables(self, wanted: dict[int, pa.DataType], rows: int) -> Iterator[pa.Table]:
        misfits = []  # Rows with too few or too many cells.

        def on_misfit(row: arrow_csv.InvalidRow) -> str:
            if not row.text.replace(self._head.delimiter, "").strip():
                return "skip"
            misfits.append(row)
            return "error"

        types = dict.fromkeys(range(self._width), pa.binary()) | wanted
        try:
            yield from self._gather(self._open(types, on_misfit), rows)
        except (pa.ArrowInvalid, UnicodeError) as error:
            if misfits:
                row = misfits[0]
                if re.search(r"[\r\n]", row.text):
                    self._check_quotes()
                raise InputError(
                    f"the header has {self._width} cells, but the row {row.text[:100]!r} near line "
                    f"{row.number:,} has {row.actual_columns}; complete or remove it, and check "
                    f"the quotes round cells that hold {self._head.delimiter!r}"
                ) from None
            if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
                raise InputError(_NOT_TEXT) from None
            if "straddl" in str(error):
                raise InputError(
                    f"a row is over {self._block_bytes >> 20} MB long; close the quote that is "
                    "left open in it, or save the rows as Parquet"
                ) from None
            raise

    def _open(
        self,
        types: dict[int, pa.DataType],
        on_misfit: Callable[[arrow_csv.InvalidRow], str] | None = None,
    ) -> arrow_csv.CSVStreamingReader:
        """Columns are named by position, because a header may repeat a name or leave one out."""
        head = self._head
        return arrow_csv.open_csv(
            self._stream(),
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=self._block_bytes,
                skip_rows=head.lines_before_rows,
                column_names=list(map(str, range(self._width))),
                encoding=head.encoding,
            ),
            arrow_csv.ParseOptions(
                delimiter=head.delimiter,
                newlines_in_values=True,
                # With one column, an empty line is how a missing value is written.
                ignore_empty_lines=self._width > 1,
                invalid_row_handler=on_misfit,
            ),
            arrow_csv.ConvertOptions(
                column_types={str(at): data_type for at, data_type in types.items()},
                include_columns=list(map(str, sorted(types))),
                null_values=cells.MISSING,
                decimal_point=self.decimal_mark or ".",
            ),
        )

    def _blank(self, table: pa.Table) -> pa.ChunkedArray | None:
        """A mask of the blank rows, which hold only delimiters and spaces. None if there are none.

        If every column is an input, such a row is data, and does not count as blank.
        """
        if len(self._inputs) == self._width:
            return None
        blank = None
        for column in table.columns:
            is_number = pa.types.is_floating(column.type)
            empty = column.is_null() if is_number else pc.match_substring_regex(column, r"^\s*$")
            blank = empty if blank is None else pc.and_(blank, empty)
            if not pc.any(blank).as_py():
                return None
        return blank

    def _check_quotes(self) -> None:
        """Raise if the file has an unclosed quote.

        This uses Python's strict reader, because Arrow's lets such a quote swallow the next rows.
        """
        csv.field_size_limit(max(csv.field_size_limit(), 2 * self._block_bytes))
        lines = io.TextIOWrapper(self._stream(), self._head.encoding, "replace", newline="")
        skipped = self._head.lines_before_rows
        last_good_line = skipped
        for _ in range(skipped):
            lines.readline()
        reader = csv.reader(lines, delimiter=self._head.delimiter, strict=True)
        try:
            for _ in reader:
                last_good_line = skipped + reader.line_num
        except csv.Error:
            raise InputError(
                f"a quote in the row at line {last_good_line + 1:,} is not closed where its cell "
                'ends; put the cell in quotes, and write each quote inside it as ""'
            ) from None
        self._quotes_pair_up = True

    def _may_have_swallowed_a_row(self, column: pa.ChunkedArray) -> bool:
        """Whether a cell holds a line break, and at least as many delimiters as a row."""
        if pa.types.is_floating(column.type):
            return False
        # Searching the bytes whole is many times quicker than searching each cell.
        data = b"".join(chunk.buffers()[2] or b"" for chunk in column.chunks)
        if b"\n" not in data and b"\r" not in data:
            return False
        multiline = column.filter(pc.match_substring_regex(column, r"[\r\n]"))
        most_delimiters = pc.max(pc.count_substring(multiline, self._head.delimiter)).as_py()
        return most_delimiters is not None and most_delimiters >= self._width - 1

    def _gather(self, batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.Table]:
        """Join Arrow's small batches into tables, as later steps have a fixed cost per table."""
        waiting = []
        waiting_rows = waiting_bytes = 0
        self._rows_parsed = 0
        for batch in batches:
            self._rows_parsed += len(batch)
            waiting.append(batch)
            waiting_rows += len(batch)
            waiting_bytes += batch.get_total_buffer_size()
            if waiting_rows >= rows or waiting_bytes >= _MOST_TABLE_BYTES:
                yield pa.Table.from_batches(waiting)
                waiting = []
                waiting_rows = waiting_bytes = 0
        if waiting_rows:
            yield pa.Table.from_batches(waiting)
