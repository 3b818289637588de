"""Tell whether the output already holds just what a job would publish."""

import logging
from collections.abc import Sequence

from silvic_ray.errors import InputError
from silvic_ray.job.gate import gate_key
from silvic_ray.report.schema import Report, decode_report
from silvic_ray.sinks.folder.contents import Contents
from silvic_ray.sinks.folder.names import PAGE, REPORT, SUCCESS
from silvic_ray.sources.files import FileSource
from silvic_ray.sources.pieces import Piece
from silvic_ray.spec import Job
from silvic_ray.state.records import Manifest, Receipt, sha256

log = logging.getLogger(__name__)


def finished_report(
    job: Job,
    contents: Contents,
    pieces: Sequence[Piece],
    intact: Sequence[Receipt],
    baseline: Report | None,
    source: FileSource,
) -> Report | None:
    """The published report, or None if there is something to do."""
    manifest = contents.sound_manifest
    if not manifest or not {SUCCESS, REPORT, PAGE} <= contents.listing.keys():
        return None
    # A manifest with no checksums of its reports is from release 0.1.0. With `--overwrite`, such a
    # result is verified again, and the shards that fail are scored again.
    if job.overwrite and not manifest.reports:
        return None
    if manifest.options.get("snapshot") != (source.snapshot and source.snapshot.id):
        return None
    in_order = [part.name.rpartition("/")[2] for receipt in intact for part in receipt.parts]
    if not (
        [piece for receipt in intact for piece in receipt.shard.pieces] == list(pieces)
        and [part for receipt in intact for part in receipt.files] == manifest.files
        and {part.name for part in manifest.files} == contents.parts
        and in_order == sorted(set(in_order))
        and (report := _read_report(contents, manifest))
    ):
        return None
    # Release 0.1.0 stored no `gate_key`. Its gate checked only drift, so compare those settings.
    compared = (report.drift.baseline, report.drift.limit) if report.drift else None
    was_alike = not baseline or compared == (baseline.output, job.max_drift)
    is_alike = report.gate_key == gate_key(job, baseline) if report.gate_key else was_alike
    # A job with no baseline, `--unique` or `--max-unseen` accepts a published night, even if that
    # night was gated under other options.
    return (
        report if is_alike or not (baseline or job.unique or job.max_unseen is not None) else None
    )


def _read_report(contents: Contents, manifest: Manifest) -> Report | None:
    try:
        files = {name: (contents.output / name).read() for name in (REPORT, PAGE)}
        for name, data in files.items():
            if manifest.reports and manifest.reports.get(name) != sha256(data):
                raise InputError(f"{contents.output / name} was altered")
        return decode_report(files[REPORT], str(contents.output / REPORT))
    except (InputError, FileNotFoundError) as error:
        log.warning("The report is written again: %s", error)
        return None
