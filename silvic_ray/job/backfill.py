"""Run a job for each date of `--date FROM..TO`."""

import datetime as dt
import logging
from collections.abc import Mapping
from typing import Any

from silvic_ray.engines.ray.session import keeping_ray
from silvic_ray.errors import HeldError, InputError
from silvic_ray.job.run import run_job
from silvic_ray.report.schema import Report
from silvic_ray.sinks.tables.publishing import Claimed
from silvic_ray.spec import Job

_MOST_NIGHTS = 3660

log = logging.getLogger(__name__)


def nights_of(options: Mapping[str, Any]) -> list[Job]:
    """A job for each date, oldest first. There is just one unless `date` is a range."""
    dates = options.get("date")
    if not isinstance(dates, str) or ".." not in dates:
        return [Job.parse(options)]
    jobs = [Job.parse({**options, "date": date}) for date in dates.split("..", 1)]
    first, last = (job.date or dt.date.min for job in jobs)
    if not 0 <= (last - first).days < _MOST_NIGHTS:
        raise InputError(f"--date {dates} must go forward, and have at most {_MOST_NIGHTS:,} days")
    days = (first + dt.timedelta(later) for later in range((last - first).days + 1))
    jobs = [Job.parse({**options, "date": day}) for day in days]
    if len({job.with_date(job.date).output for job in jobs}) < len(jobs):
        if not jobs[0].table_format:
            raise InputError("several nights would have the same output; put {date} in --output")
        if not jobs[0].partition_by:
            raise InputError("every night would replace the whole table; give --partition-by")
    return jobs


def run_nights(jobs: list[Job]) -> Report:
    """Run each night, and give the last one's report.

    A held night does not stop the others. Its HeldError is raised after they have all run.
    """
    if len(jobs) == 1:
        return run_job(jobs[0])
    held: dict[str, HeldError] = {}
    claimed: Claimed = set()
    with keeping_ray():
        for job in jobs:
            log.info("The night of %s", job.date)
            try:
                report = run_job(job, claimed)
            except HeldError as error:
                held[str(job.date)] = error
                log.warning("Held: %s", error)
    if held:
        first = next(iter(held.values()))
        raise first.reworded(f"the nights {', '.join(held)} were held. In the first, {first}")
    return report
