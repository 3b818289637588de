"""Look into some input files before any worker starts: their columns, types and rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa

from silvic_ray.columns.batches import request_for
from silvic_ray.columns.binding import Binding, bind, name_columns
from silvic_ray.columns.kept import KeptTypes, common_schema, portable
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Forest
from silvic_ray.sources.base import Request
from silvic_ray.sources.files import FileSource, FileSummary
from silvic_ray.sources.formats.detect import is_named_csv
from silvic_ray.sources.pieces import InputFile
from silvic_ray.spec import Scoring

_FILES_SEARCHED_FOR_ROWS = 64
_MOST_FAILED_BINDINGS = 8
_FOOTERS_READ = 256
# A CSV's head is slow to read, and its columns have no types to clash.
_CSV_HEADS_READ = 8


def no_rows(source: FileSource) -> InputError:
    chosen = " that meet --where" if source.where else ""
    return InputError(f"{source.uri}: the input has no rows{chosen}; check the job that wrote it")


def bind_to_files(
    forest: Forest, options: Scoring, source: FileSource, files: Sequence[InputFile]
) -> Binding:
    """Bind the model to the columns of the largest file that has rows.

    If that fails, try again without the types of the file's empty columns, and then try a few other
    files. If all fail, raise the first error.
    """
    offset = options.offset or forest.offset_column
    names = name_columns(forest, options.features, offset)
    request = request_for(names, options.keep)
    faults = []
    for file in sorted(files, key=lambda file: -file.size)[:_FILES_SEARCHED_FOR_ROWS]:
        for find_empty in (False, True):
            if (schema := source.schema(file, request, find_empty)) is None:
                break
            try:
                return bind(forest, schema, options.features, options.categories, offset=offset)
            except InputError as error:
                faults.append(error.reworded(f"{file.uri}: {error}"))
        if len(faults) >= _MOST_FAILED_BINDINGS:
            break
    raise faults[0] if faults else no_rows(source)


def survey_files(
    source: FileSource, files: Sequence[InputFile], request: Request
) -> tuple[float, pa.Schema]:
    """Raise InputError for a wrong column or a clash of kept types.

    Gives about how many rows there are, and the types of the kept columns.
    """
    surveyed = sorted({max(files, key=lambda file: file.size), *_spread(files)})
    summaries = source.location.map(partial(source.summarise, request=request), surveyed)
    with suppress(InputError):
        return _estimate_rows(files, surveyed, summaries), _kept_types(surveyed, summaries)
    # The types clash, so check again, ignoring empty columns. The first check did not ignore them,
    # because finding them means reading the data.
    summarise = partial(source.summarise, request=request, find_empty=True)
    kept = _kept_types(surveyed, source.location.map(summarise, surveyed))
    return _estimate_rows(files, surveyed, summaries), kept


def _spread(files: Sequence[InputFile]) -> Iterator[InputFile]:
    texts = [file for file in files if is_named_csv(file.uri)]
    others = [file for file in files if not is_named_csv(file.uri)] if texts else files
    for group, most in ((texts, _CSV_HEADS_READ), (others, _FOOTERS_READ)):
        yield from group[:: max(-(-len(group) // most), 1)]


def _kept_types(files: Sequence[InputFile], summaries: Sequence[FileSummary | None]) -> pa.Schema:
    as_read: dict[KeptTypes, str] = {}
    for file, summary in zip(files, summaries):
        if summary:
            as_read.setdefault(KeptTypes(summary.kept, summary.empty), file.uri)
    to_write: dict[KeptTypes, str] = {}
    for types, uri in as_read.items():
        try:
            schema = portable(pa.Table.from_batches([], types.schema)).schema
        except InputError as error:
            raise error.reworded(f"{uri}: {error}") from None
        to_write.setdefault(KeptTypes(schema, types.empty), uri)
    return common_schema(to_write) if to_write else pa.schema([])


def _estimate_rows(
    files: Sequence[InputFile],
    surveyed: Sequence[InputFile],
    summaries: Sequence[FileSummary | None],
) -> float:
    rows = sum(summary.estimated_rows for summary in summaries if summary)
    return rows * sum(file.size for file in files) / max(sum(file.size for file in surveyed), 1)
