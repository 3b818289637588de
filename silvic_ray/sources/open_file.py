"""One open file: its own columns, then a column for each `key=value` folder in its path."""

from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from silvic_ray.sources.base import Batch, ColumnTypeError, Request, Span, select_as
from silvic_ray.sources.cells import DecimalMark, apparent_type
from silvic_ray.sources.formats.base import FileReader
from silvic_ray.sources.names import name_key
from silvic_ray.sources.partitions import key_column
from silvic_ray.sources.pieces import InputFile, Piece

_ROWS_SEARCHED_AT_ONCE = 1 << 16


class OpenFile:
    """CSV columns and partition keys are untyped text. `schema` marks them with the null type."""

    def __init__(
        self, file: InputFile, reader: FileReader, keys: dict[str, str | None], request: Request
    ) -> None:
        self._file = file
        self.reader = reader
        self.schema = reader.schema
        self._keys = _keys_not_hidden(keys, reader.schema.names, request) if keys else {}
        for name in self._keys:
            self.schema = self.schema.append(pa.field(name, pa.null()))

    def _is_untyped(self, name: str) -> bool:
        return name in self._keys or self.reader.untyped is not None

    def _decimal_mark(self, name: str) -> DecimalMark:
        cells = self.reader.untyped
        return cells.decimal_mark if cells and name not in self._keys else "."

    def number_columns(self, request: Request) -> set[str]:
        """The `name_key`s of the file's own columns that a model reads as numbers."""
        return set(map(name_key, request.numbers)) - set(map(name_key, self._keys))

    def field(self, name: str) -> pa.Field:
        """The column's field, with the string type if the column is untyped."""
        return pa.field(name, pa.string()) if self._is_untyped(name) else self.schema.field(name)

    def apparent_schema(self) -> pa.Schema:
        """The schema, in which each untyped column has the `apparent_type` of its first cells."""
        schema = self.reader.schema
        if cells := self.reader.untyped:
            schema = pa.schema([(n, apparent_type(cells.first_cells(n))) for n in schema.names])
        for name, value in self._keys.items():
            schema = schema.append(pa.field(name, apparent_type([value or ""])))
        return schema

    def is_empty(self, name: str) -> bool:
        """Whether a column holds only nulls and NaN. Reading stops at its first value.

        A CSV column is not read, and never counts as empty.
        """
        if self._is_untyped(name):
            return name in self._keys and self._keys[name] is None
        for _, table in self.reader.tables([name], Piece(self._file), _ROWS_SEARCHED_AT_ONCE):
            column = table.column(0)
            if column.null_count == len(column):
                continue
            if not pa.types.is_floating(column.type):
                return False
            if not pc.all(pc.is_null(column, nan_is_null=True)).as_py():
                return False
        return True

    def locate(self, request: Request) -> tuple[dict[str, str], set[str]]:
        """Return the result of `request.locate`, and the columns to read as all null.

        Those are the columns that have the wrong type but hold no value. They are accepted because
        a writer that guesses types, as pandas does, can give an empty column any type.
        """
        empty: set[str] = set()
        while True:
            try:
                return request.locate(with_null_types(self.schema, empty)), empty
            except ColumnTypeError as error:
                if error.column in empty or not self.is_empty(error.column):
                    raise
                empty.add(error.column)

    def batches(
        self, piece: Piece, located: dict[str, str], empty: set[str], rows: int
    ) -> Iterator[Batch]:
        wanted = dict.fromkeys(located.values())
        stored = [name for name in wanted if name not in self._keys and name not in empty]
        keys = [name for name in self._keys if name in wanted]
        untyped = {}
        if keys or self.reader.untyped:
            untyped = {
                name: self._decimal_mark(name_in_file)
                for name, name_in_file in located.items()
                if self._is_untyped(name_in_file)
            }
        # If none of the file's own columns is needed, read its first one just to count the rows.
        for first_row, table in self.reader.tables(stored or self.schema.names[:1], piece, rows):
            count = table.num_rows
            if not stored:
                table = table.select([])
            for name in keys:
                table = table.append_column(name, key_column(self._keys[name], count))
            for name in empty:
                table = table.append_column(name, pa.nulls(count))
            span = Span(piece.file.uri, first_row, count)
            yield Batch(select_as(table, located), [span], untyped)


def _keys_not_hidden(
    keys: dict[str, str | None], columns: Collection[str], request: Request
) -> dict[str, str | None]:
    """The partition keys that no column of the file hides.

    A column hides a partition key of exactly the same name. If the two names differ only in case or
    spacing (see `name_key`), the column hides the key unless the job asks for the column by its
    exact name.
    """
    # For a file in the folder `day=1`:
    # - If the file has a column `day`, the key `day` is dropped.
    # - If it has a column `DAY`, and the job asks for that exact spelling, the key stays. The job
    #   can then read `DAY` from the file, and `day` from the folder's name.
    # - If it has a column `DAY`, and the job does not ask for that spelling, the key is dropped.
    #   The column is probably the same data, so a request for `day` reads the column.
    maybe_renamed = set(columns).difference(request.inputs, request.kept)
    hidden = set(map(name_key, maybe_renamed))
    return {k: v for k, v in keys.items() if k not in columns and name_key(k) not in hidden}


def with_null_types(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    if not names:
        return schema
    fields = [pa.field(f.name, pa.null()) if f.name in names else f for f in schema]
    return pa.schema(fields, schema.metadata)
