"""Settle which night a job is for, and which earlier night it is compared with."""

import datetime as dt
import logging
import time

import msgspec

from silvic_ray.errors import InputError
from silvic_ray.model.forest import Forest
from silvic_ray.pipeline.folder import REPORT, STARTED, SUCCESS, Folder
from silvic_ray.report.schema import Report, decode_report
from silvic_ray.spec import Job
from silvic_ray.storage import Location

_RETRY_WINDOW_S = 12 * 3600
_BASELINE_SEARCH_DAYS = 31

log = logging.getLogger(__name__)


def fill_date(job: Job) -> Job:
    """Use `--date`, or today in UTC, or yesterday if this is a retry of last evening's run."""
    if job.date or not job.is_dated:
        return job.on(job.date)
    now = time.time()
    today = dt.datetime.fromtimestamp(now, dt.UTC).date()
    yesterday = job.on(today - dt.timedelta(1))
    try:
        note = (Location.parse(yesterday.output, job.storage) / STARTED).read()
    except (FileNotFoundError, NotADirectoryError):
        return job.on(today)
    first_try = msgspec.json.decode(note)
    if first_try["date"] == str(yesterday.date) and now - first_try["time"] < _RETRY_WINDOW_S:
        log.info("Keeping the date %s, whose run began before midnight", yesterday.date)
        return yesterday
    return job.on(today)


def note_first_try(job: Job, folder: Folder) -> None:
    """For `fill_date`. A backfill, whose date is not today's, must not capture tonight's run."""
    now = time.time()
    if job.date == dt.datetime.fromtimestamp(now, dt.UTC).date() and STARTED not in folder.sizes:
        (folder.location / STARTED).write(msgspec.json.encode({"date": job.date, "time": now}))


def find_baseline(job: Job, forest: Forest) -> Report | None:
    """A dated baseline falls back to earlier nights, so that a held night cannot open the gate.

    It gives None if there is none to compare with: on the first night, or a new model's.
    """
    if job.baseline is None:
        return None
    uris = job.baselines(_BASELINE_SEARCH_DAYS)
    for uri in uris:
        place = Location.parse(uri, job.storage)
        if (place / SUCCESS).info() is None or (place / REPORT).info() is None:
            fault = "is not a finished output; name one that is"
            continue
        baseline = decode_report((place / REPORT).read(), str(place / REPORT))
        if baseline.model.fingerprint == forest.fingerprint:
            baseline.output = str(place)
            return baseline
        fault = "was scored by another model; score it with this one, or drop --baseline"
    if uris == [job.baseline]:
        raise InputError(f"{place}: this baseline {fault}")
    return None
