"""Read files, with the keys of their folders, as batches of the columns that a job asks for."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import pyarrow as pa

from silvic_ray.errors import InputError
from silvic_ray.sources.base import Batch, Request, input_changed
from silvic_ray.sources.formats.detect import open_reader
from silvic_ray.sources.names import fold
from silvic_ray.sources.open_file import OpenFile, with_null_types
from silvic_ray.sources.partitions import partition_keys
from silvic_ray.sources.pieces import Extent, InputFile, Piece
from silvic_ray.storage import Location

T = TypeVar("T")

_BATCH_VALUES = 1 << 24
_BATCH_STEP_ROWS = 4096
_MOST_JOINED_BYTES = 32 << 20


class FileSummary(NamedTuple):
    estimated_rows: float
    kept: pa.Schema
    """The types of the kept columns, as they will be read."""
    empty: frozenset[str]
    """The kept columns that hold no value, if that was asked."""


@dataclass(frozen=True)
class FileSource:
    """A file, folder or glob."""

    location: Location

    def schema(self, file: InputFile, request: Request, find_empty: bool) -> pa.Schema | None:
        """A file's columns, or None if it has no rows. The request's `locate` is not used.

        Text that has no type is shown as string if it holds words, and otherwise as null, which
        fits any use. With `find_empty`, an input that holds no value is shown as null too.
        """

        def look(opened: OpenFile) -> pa.Schema:
            inputs = set(map(fold, request.inputs if find_empty else ()))
            empty = [n for n in opened.schema.names if fold(n) in inputs and opened.is_empty(n)]
            return with_null_types(opened.apparent_schema(), empty)

        return self._look_into(file, request, look)

    def summarise(
        self, file: InputFile, request: Request, find_empty: bool = False
    ) -> FileSummary | None:
        """None if the file has no rows. Raises InputError unless it has the wanted columns."""

        def look(opened: OpenFile) -> FileSummary:
            located, _ = opened.locate(request)
            kept = {name: located[name] for name in request.kept}
            return FileSummary(
                opened.reader.estimate_rows(),
                pa.schema([opened.field(own).with_name(name) for name, own in kept.items()]),
                frozenset(n for n, own in kept.items() if find_empty and opened.is_empty(own)),
            )

        return self._look_into(file, request, look)

    def _look_into(
        self, file: InputFile, request: Request, look: Callable[[OpenFile], T]
    ) -> T | None:
        with self._open(file, request) as opened:
            return None if opened.reader.rows == 0 else look(opened)

    def batches(
        self, pieces: Iterable[Piece], request: Request, note_extent: Callable[[Extent], None]
    ) -> Iterator[Batch]:
        """The pieces' rows in order. Small files are joined, so that tiles are full."""
        waiting: list[Batch] = []
        waiting_rows = waiting_bytes = 0
        for batch in self._read(pieces, request, note_extent):
            if waiting and not _alike(waiting[0], batch):
                yield _join(waiting)
                waiting, waiting_rows, waiting_bytes = [], 0, 0
            waiting.append(batch)
            waiting_rows += batch.rows
            waiting_bytes += batch.columns.get_total_buffer_size()
            enough_rows = _batch_rows(batch.columns.num_columns) // 2
            if waiting_rows >= enough_rows or waiting_bytes >= _MOST_JOINED_BYTES:
                yield _join(waiting)
                waiting, waiting_rows, waiting_bytes = [], 0, 0
        if waiting:
            yield _join(waiting)

    def _read(
        self,
        pieces: Iterable[Piece],
        request: Request,
        note_extent: Callable[[Extent], None],
    ) -> Iterator[Batch]:
        located: dict[str, str] = {}
        empty: set[str] = set()
        known = None
        for piece in pieces:
            with self._open(piece.file, request) as opened:
                if opened.reader.rows != 0:
                    # Most files are like the one before, and matching names is slow.
                    if empty or not (known and opened.schema.equals(known, check_metadata=True)):
                        (located, empty), known = opened.locate(request), opened.schema
                    yield from opened.batches(piece, located, empty, _batch_rows(len(located)))
                note_extent(opened.reader.extent(piece))

    @contextmanager
    def _open(self, file: InputFile, request: Request) -> Iterator[OpenFile]:
        """Open a file, checking that it is unchanged since it was listed. Errors get its URI."""
        place = self.location.of_uri(file.uri)
        try:
            with place.open() as (data, version):
                # A local file's times may differ between nodes; the driver checks those.
                if not (data.size() == file.size if version is None else version == file.version):
                    raise FileNotFoundError
                reader = open_reader(data, file.uri, not place.is_local, request)
                yield OpenFile(file, reader, partition_keys(place.path), request)
        except FileNotFoundError:
            raise input_changed(file.uri) from None
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError):
                raise
            raise InputError(
                f"{file.uri}: the file is corrupt or not a table ({str(error).strip()}); "
                "repair or remove it, then run the same command again"
            ) from None


def _batch_rows(columns: int) -> int:
    steps = _BATCH_VALUES // max(columns, 1) // _BATCH_STEP_ROWS
    return min(max(steps, 2), 64) * _BATCH_STEP_ROWS


def _alike(first: Batch, second: Batch) -> bool:
    return bool(first.columns.schema == second.columns.schema and first.untyped == second.untyped)


def _join(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    columns = pa.concat_tables([batch.columns for batch in batches])
    return Batch(columns, [span for batch in batches for span in batch.spans], batches[0].untyped)
