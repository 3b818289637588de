"""Learn from the start of a CSV file where its header is and how it is written."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from silvic_ray.errors import InputError
from silvic_ray.sources.cells import is_number
from silvic_ray.sources.names import name_key

HEAD_BYTES = 1 << 20
_DELIMITERS = "\t;,|"
_LINES_SEARCHED = 100
_CHARACTERS_SNIFFED = 2000
# `first_rows` holds about `_CELLS_READ` cells, or `_FEWEST_ROWS_READ` rows if that is more.
_CELLS_READ = 20_000
_FEWEST_ROWS_READ = 10


@dataclass(frozen=True)
class CsvHead:
    encoding: str
    delimiter: str
    padded: bool
    """Whether a space follows each delimiter."""
    header: list[str]
    lines_before_rows: int
    first_rows: list[list[str]]
    """Only rows with the header's number of cells."""
    longest_line: int
    is_table: bool
    """Whether the header names a wanted column, or the file is blank."""
    is_empty: bool
    is_binary: bool
    is_whole: bool
    """Whether the file ends within its head."""
    line_count: int
    first_bytes: bytes


def read_head(stream: pa.NativeFile, wanted_names: Iterable[str]) -> CsvHead:
    head = stream.read(HEAD_BYTES)
    encoding = json.detect_encoding(head)
    text = head.decode(encoding, "replace")
    is_whole = len(head) < HEAD_BYTES
    is_binary = "\0" in text
    lines = io.StringIO(text, newline="").readlines()
    if not is_whole:
        lines = lines[:-1]  # The last line may be cut short.
    header_at, names_found = _find_header(lines, set(map(name_key, wanted_names)))
    delimiter, padded = _dialect(lines[header_at] if lines else "")
    rows = _rows(lines[header_at:], delimiter)
    header_lines, header = next(rows, (0, []))
    if not header and not is_whole:
        raise InputError(f"no header ends within {HEAD_BYTES >> 20} MB; save the rows as Parquet")
    if not names_found and not is_binary and any(map(is_number, header)):
        _refuse_missing_header(header)
    _refuse_rows_above(lines[:header_at], delimiter, len(header))
    first_rows = islice(rows, max(_CELLS_READ // (len(header) + 1), _FEWEST_ROWS_READ))
    lines_before_rows = header_at + header_lines
    is_table = names_found > 0 or not text.strip()
    return CsvHead(
        # Arrow skips a UTF-8 byte-order mark itself. Told "utf-8-sig", it would decode in Python.
        encoding=encoding.removesuffix("-sig"),
        delimiter=delimiter,
        padded=padded,
        header=[cell.strip() for cell in header],
        lines_before_rows=lines_before_rows,
        first_rows=[row for _, row in first_rows if len(row) == len(header)],
        longest_line=max(map(len, lines), default=0),
        is_table=is_table,
        is_empty=is_table and is_whole and not any(map(str.strip, lines[lines_before_rows:])),
        is_binary=is_binary,
        is_whole=is_whole,
        line_count=len(lines),
        first_bytes=head,
    )


def _dialect(line: str) -> tuple[str, bool]:
    """The delimiter, and whether a space follows it.

    Only the header is examined, because decimal commas in the rows would mislead the sniffer.
    """
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_DELIMITERS, key=line.count, reverse=True)
    try:
        dialect = sniffer.sniff(line[:_CHARACTERS_SNIFFED].rstrip("\r\n"), _DELIMITERS)
    except csv.Error:
        return ",", False  # One column.
    return dialect.delimiter, dialect.skipinitialspace


def _rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (the number of lines read so far, the row's cells) for each row."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    # A very long cell stops this reader. Arrow's reader decides later whether that is an error.
    with suppress(csv.Error):
        for row in reader:
            yield reader.line_num, row


def _find_header(lines: list[str], wanted: set[str]) -> tuple[int, int]:
    """The index of the header line, and how many of the wanted columns it names.

    The header is the line with the highest such count, and the earliest in a tie. If no line names
    a wanted column, it is the first line that is not blank.
    """
    header_at = next((at for at, line in enumerate(lines) if line.strip()), 0)
    most_found = 0
    for at, line in enumerate(lines[:_LINES_SEARCHED]):
        delimiter, _ = _dialect(line)
        _, cells = next(_rows(lines[at : at + _LINES_SEARCHED], delimiter), (0, []))
        found = len(wanted.intersection(map(name_key, cells)))
        if found > most_found:
            header_at, most_found = at, found
        if most_found == len(wanted):
            break
    return header_at, most_found


def _refuse_rows_above(lines: list[str], delimiter: str, width: int) -> None:
    """Refuse data above the header, which would otherwise be skipped as if it were a title.

    Sorting a file, or joining its parts, can leave rows there.
    """
    for line, cells in _rows(lines, delimiter):
        filled = sum(bool(cell.strip()) for cell in cells)
        if len(cells) == width and 2 * filled > width and any(map(is_number, cells)):
            raise InputError(
                f"line {line} looks like a row of data, but is above the header; "
                "move the header to the top, or remove the line"
            )


def _refuse_missing_header(first_row: list[str]) -> None:
    raise InputError(
        f"the file seems to have no header: its first line, {first_row[:4]}, holds numbers and "
        "names no wanted column; add a first line with the columns' names"
    )
