"""What the reader of each file format offers."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import pyarrow as pa

from silvic_ray.sources.cells import DecimalMark
from silvic_ray.sources.pieces import Extent, Piece

_REQUEST_BYTES = 8 << 20


class UntypedCells(Protocol):
    """What is known of a file whose cells are all text, such as a CSV."""

    @property
    def decimal_mark(self) -> DecimalMark: ...

    def first_cells(self, name: str) -> list[str]:
        """The start of a column, from which to tell whether it holds words or numbers."""


class FileReader(Protocol):
    """Reads one file. Each row must be in exactly one piece.

    A reader need not split the file: it may put every row in piece 0, and leave the others empty.
    """

    schema: pa.Schema
    rows: int | None
    """None unless the file says how many it has."""

    @property
    def untyped(self) -> UntypedCells | None:
        """None if the format has typed columns.

        In an untyped file's `schema`, every column has the type `pa.null()`, to mean "not known".
        The `tables` method still yields the real cells, as text. It may instead yield float64 for
        the columns named in `Request.numbers`.
        """

    def estimate_rows(self) -> float:
        """About how many rows the file has, found without reading it all."""

    def tables(
        self, names: Sequence[str], piece: Piece, rows: int
    ) -> Iterator[tuple[int, pa.Table]]:
        """Yield the piece as pairs (first_row, table), each table holding the columns `names`.

        `first_row` is the number of the table's first row in the whole file, counted from 0.
        Each table has about `rows` rows.
        """

    def extent(self, piece: Piece) -> Extent:
        """Which rows the piece should hold, according to the file's metadata.

        It is called after `tables` has finished, to check that `tables` lost no rows. If the format
        has no such metadata, have `tables` count the rows as the parser gives them, before it cuts
        them into tables. Use that count as `Extent.rows`, as `CsvReader` and `IpcStreamReader` do.
        """


def from_start(file: pa.NativeFile, buffered: bool) -> pa.NativeFile:
    """A stream over the whole file, with its own position.

    Arrow reads ahead in another thread, so streams that shared a position would disturb each other.
    """
    stream = file.get_stream(0, file.size())
    return pa.BufferedInputStream(stream, _REQUEST_BYTES) if buffered else stream
