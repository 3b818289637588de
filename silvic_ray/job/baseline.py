"""Find the report that a job's drift is measured from."""

import datetime as dt
from collections.abc import Callable, Iterator

from silvic_ray.errors import InputError
from silvic_ray.job.output import nights_in, nights_with
from silvic_ray.report.schema import Report, decode_report
from silvic_ray.sinks.folder.names import FAILURE, MANIFEST, REPORT, STAGING, SUCCESS
from silvic_ray.sources.tables import format_of
from silvic_ray.sources.tables.iceberg import SCHEME
from silvic_ray.spec import Job
from silvic_ray.storage import Location

_DAYS_SEARCHED = 31


def find_baseline(
    job: Job, folder: Location, describe_data: Callable[[str], Report]
) -> Report | None:
    """The baseline's report, or None if there is no baseline.

    `folder` is where the job writes. `describe_data` makes a report from a URI of raw data.

    If the baseline has a date in its path, or is a Delta or Iceberg table that jobs have written
    scores to, search back for the latest finished night, and give None if there is none. Without
    that search, the night after a held one would have no baseline, and would pass unchecked.
    """
    if job.baseline is None:
        return None
    uris = job.baselines(_DAYS_SEARCHED)
    is_dated = uris != [job.baseline]
    if is_dated:
        reports = (_finished_at(uri, job, folder) for uri in uris)
        return next(filter(None, reports), None)
    if nights := nights_in(job.baseline, job.storage):
        return next(_earlier_nights(nights, job.date, folder), None)
    if job.table_format and job.baseline == job.output:
        return None  # This is the table's first night.
    if format_of(job.baseline, job.storage):
        return describe_data(job.baseline)
    place = Location.parse(job.baseline, job.storage)
    if report := _finished(place):
        return report
    marks = (MANIFEST, REPORT, STAGING, FAILURE)
    is_absent = place.info() is None and "*" not in job.baseline
    if is_absent or (place.is_folder and any((place / mark).info() for mark in marks)):
        raise InputError(f"{place}: this baseline is not a finished output; name one that is")
    return describe_data(job.baseline)


def _finished_at(uri: str, job: Job, folder: Location) -> Report | None:
    """The report of the output at `uri` or, if that is a table, of its latest earlier night."""
    if not uri.startswith(SCHEME):
        place = Location.parse(uri, job.storage)
        if not place.is_folder:
            return None
        if report := _finished(place):
            return report
    nights = nights_in(uri, job.storage)
    return next(_earlier_nights(nights, job.date, folder), None) if nights else None


def _finished(place: Location) -> Report | None:
    if not (place.is_folder and all((place / name).info() for name in (SUCCESS, REPORT))):
        return None
    report = decode_report((place / REPORT).read(), str(place / REPORT))
    report.output = str(place)
    return report


def _earlier_nights(nights: Location, date: dt.date | None, folder: Location) -> Iterator[Report]:
    """The reports of earlier finished nights, the latest first.

    Jobs with a different input or `--where` can write to the same table. If `nights` belongs to
    this job's own output table, skip the nights of those jobs, because they scored different rows.
    """
    is_own_table = folder.path.startswith(nights.path)
    job_name = folder.path.rpartition("/")[2]
    days = [date - dt.timedelta(back + 1) for back in range(_DAYS_SEARCHED)] if date else [None]
    for day in days:
        found = nights_with(nights, day, SUCCESS)
        if is_own_table:
            found = [night for night in found if night.path.endswith(job_name)]
        reports = filter(None, map(_finished, found))
        yield from sorted(reports, key=lambda report: report.finished_at, reverse=True)
