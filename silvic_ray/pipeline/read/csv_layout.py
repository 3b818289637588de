"""Learn from the start of a CSV file where its header is and how it is written."""

import csv
import io
import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from silvic_ray.columns.binding import Binding
from silvic_ray.errors import InputError
from silvic_ray.pipeline.read.cells import is_number

HEAD_BYTES = 1 << 20
_DELIMITERS = "\t;,|"
_LINES_SEARCHED = 100
_SAMPLE_CELLS = 20_000


@dataclass(frozen=True)
class Layout:
    encoding: str
    delimiter: str
    padded: bool
    """Whether a space follows each delimiter."""
    header: list[str]
    lines_before_rows: int
    columns: list[tuple[str, int]]
    """Names and positions: the header's own, then wanted names that it spells another way."""
    sample: list[list[str]]
    """The first rows, as far as they have the header's number of cells."""
    longest_line: int
    is_table: bool
    """Whether the header names a wanted column, or the file is blank."""
    is_empty: bool
    is_binary: bool


def read_layout(stream: pa.NativeFile, binding: Binding, keep: Sequence[str]) -> Layout:
    head = stream.read(HEAD_BYTES)
    encoding = json.detect_encoding(head)
    text, is_whole = head.decode(encoding, "replace"), len(head) < HEAD_BYTES
    lines = io.StringIO(text, newline="").readlines()
    lines = lines if is_whole else lines[:-1]
    wanted = {_fold(name) for name in (*keep, *(feature.name for feature in binding.features))}
    start, found = _find_header(lines, wanted)
    delimiter, padded = _dialect(lines[start] if lines else "")
    rows = _rows(lines[start:], delimiter)
    height, header = next(rows, (0, []))
    if not header and not is_whole:
        raise InputError(f"no header ends within {HEAD_BYTES >> 20} MB; save the rows as Parquet")
    _refuse_rows_above(lines[:start], delimiter, len(header))
    sample = islice(rows, max(_SAMPLE_CELLS // (len(header) + 1), 10))
    is_table = found > 0 or not text.strip()
    return Layout(
        # Arrow skips this mark itself, and would hand any other encoding to Python.
        encoding=encoding.removesuffix("-sig"),
        delimiter=delimiter,
        padded=padded,
        header=header,
        lines_before_rows=start + height,
        columns=_columns(header, binding, keep),
        sample=[row for _, row in sample if len(row) == len(header)],
        longest_line=max(map(len, lines), default=0),
        is_table=is_table,
        is_empty=is_table and is_whole and not any(map(str.strip, lines[start + height :])),
        is_binary="\0" in text,
    )


def _fold(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def _dialect(line: str) -> tuple[str, bool]:
    """From the header alone, because decimal commas in the rows would mislead the sniffer."""
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_DELIMITERS, key=line.count, reverse=True)
    try:
        dialect = sniffer.sniff(line[:2000].rstrip("\r\n"), _DELIMITERS)
    except csv.Error:
        return ",", False  # One column.
    return dialect.delimiter, dialect.skipinitialspace


def _rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, after the number of lines read so far."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    # A very long cell ends the sample; Arrow has the last word on it.
    with suppress(csv.Error):
        for row in reader:
            yield reader.line_num, row


def _find_header(lines: list[str], wanted: set[str]) -> tuple[int, int]:
    """The first line that names the most wanted columns, and how many it names."""
    best, most = next((at for at, line in enumerate(lines) if line.strip()), 0), 0
    for at, line in enumerate(lines[:_LINES_SEARCHED]):
        _, cells = next(_rows(lines[at : at + _LINES_SEARCHED], _dialect(line)[0]), (0, []))
        if (found := len(wanted.intersection(map(_fold, cells)))) > most:
            best, most = at, found
        if most == len(wanted):
            break
    return best, most


def _refuse_rows_above(lines: list[str], delimiter: str, width: int) -> None:
    """Sorting a file, or joining its parts, can leave data where a title would be."""
    for line, cells in _rows(lines, delimiter):
        filled = sum(bool(cell.strip()) for cell in cells)
        if len(cells) == width and 2 * filled > width and any(map(is_number, cells)):
            raise InputError(
                f"line {line} looks like a row of data, but is above the header; "
                "move the header to the top, or remove the line"
            )


def _columns(header: list[str], binding: Binding, keep: Sequence[str]) -> list[tuple[str, int]]:
    """A name as written wins, so that a model may have both `x` and `X`."""
    features = {feature.name for feature in binding.features}
    columns = [(cell.strip(), position) for position, cell in enumerate(header)]
    alike = defaultdict(list)
    for name, position in columns:
        alike[_fold(name)].append((name, position))

    def add(name: str, present: set[str], taken: set[str]) -> None:
        if name not in present:
            columns.extend((name, at) for own, at in alike[_fold(name)] if own not in taken)

    for name in keep:
        add(name, {own for own, _ in columns}, set())
    present = {name for name, _ in columns}
    if binding.rules.names_lose_spaces:
        present |= {name.replace(" ", "_") for name in present} - binding.exact
    for feature in binding.features:
        # Made-up names such as f0 say too little to be matched loosely.
        if binding.named or feature.name in binding.exact:
            add(feature.name, present, features)
    return columns
