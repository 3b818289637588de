"""Settle which night a job is for."""

import datetime as dt
import logging
import time

import msgspec

from silvic_ray.job.output import destination_of
from silvic_ray.sinks.folder.contents import Contents
from silvic_ray.sinks.folder.names import STARTED, SUCCESS
from silvic_ray.spec import Job

_RETRY_WINDOW_S = 12 * 3600

log = logging.getLogger(__name__)


class _FirstTry(msgspec.Struct):
    date: dt.date
    time: float


def choose_date(job: Job) -> dt.date | None:
    """Use `--date`, or today in UTC, or yesterday if this is a retry of last evening's run.

    Gives None if there is no `--date` and the job needs no date.
    """
    if job.date or not job.is_dated:
        return job.date
    now = time.time()
    today = dt.datetime.fromtimestamp(now, dt.UTC).date()
    yesterday = today - dt.timedelta(1)
    note = destination_of(job, yesterday).folder / STARTED
    try:
        first_try = msgspec.json.decode(note.read(), type=_FirstTry)
    except (FileNotFoundError, NotADirectoryError):
        return today
    except (msgspec.DecodeError, UnicodeError):
        log.warning("%s is damaged, so this run is for today; --date names another day", note)
        return today
    if first_try.date == yesterday and now - first_try.time < _RETRY_WINDOW_S:
        log.info("Keeping the date %s, whose run began before midnight", yesterday)
        return yesterday
    return today


def note_first_try(job: Job, contents: Contents) -> None:
    """Record the start time for `choose_date`, but only if the job's date is today."""
    now = time.time()
    is_for_today = job.date == dt.datetime.fromtimestamp(now, dt.UTC).date()
    if job.date and is_for_today and not contents.listing.keys() & {STARTED, SUCCESS}:
        (contents.output / STARTED).write(msgspec.json.encode(_FirstTry(job.date, now)))
