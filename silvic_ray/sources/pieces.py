"""Descriptions of input files, their pieces, and each piece's rows. Receipts store them."""

from msgspec import Struct


class InputFile(Struct, frozen=True, order=True):
    uri: str
    size: int
    version: str
    """Changes whenever the file's rows may have changed.

    It is the file's ETag, or else its timestamps joined together. For a file of a Delta or Iceberg
    table, it is a digest of the file's partition values and deleted rows.
    """


class Piece(Struct, frozen=True, order=True):
    """Piece number `index` of a file that is cut into `count` pieces.

    The file's reader decides which rows are in each piece.
    """

    file: InputFile
    index: int = 0
    count: int = 1

    @property
    def size(self) -> int:
        return self.file.size // self.count


class Extent(Struct, frozen=True, array_like=True):
    """Which rows of its file a piece should hold.

    It comes from the file's metadata or, for a format such as CSV, from the parser's own count.
    """

    first_row: int
    rows: int
    is_last: bool
    """Whether this piece reads to the end of the file. Every file must have such a piece."""
