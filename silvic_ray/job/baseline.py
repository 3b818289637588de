"""Find the earlier output that a job's drift is measured from."""

from silvic_ray.errors import InputError
from silvic_ray.report.schema import Report, decode_report
from silvic_ray.sinks.folder.names import REPORT, SUCCESS
from silvic_ray.spec import Job
from silvic_ray.storage import Location

_DAYS_SEARCHED = 31


def find_baseline(job: Job, fingerprint: str) -> Report | None:
    """If the baseline's path has a date, find this model's latest finished night, or give None.

    The search goes back from that date. Otherwise the night after a held one would have no
    baseline, and would pass unchecked.
    """
    if job.baseline is None:
        return None
    uris = job.baselines(_DAYS_SEARCHED)
    for uri in uris:
        place = Location.parse(uri, job.storage)
        if (place / SUCCESS).info() is None or (place / REPORT).info() is None:
            fault = "is not a finished output; name one that is"
            continue
        baseline = decode_report((place / REPORT).read(), str(place / REPORT))
        if baseline.model.fingerprint == fingerprint:
            baseline.output = str(place)
            return baseline
        fault = "was scored by another model; score it with this one, or drop --baseline"
    if uris == [job.baseline]:
        raise InputError(f"{place}: this baseline {fault}")
    return None
