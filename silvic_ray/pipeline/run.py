"""Run a job from end to end: hold the output, score what is missing, check, and commit."""

import datetime as dt
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from silvic_ray.engines import named_cluster, open_engine
from silvic_ray.errors import CheckError, InputError, SilvicError
from silvic_ray.pipeline.collect import count_rejected, first_rejection, score_shards
from silvic_ray.pipeline.commit import check_complete, commit, tidy, unify_types
from silvic_ray.pipeline.dates import fill_date, note_first_try
from silvic_ray.pipeline.folder import (
    FAILURE,
    PAGE,
    REPORT,
    STAGING,
    SUCCESS,
    Folder,
    OutputRefusedError,
)
from silvic_ray.pipeline.lock import exclusive
from silvic_ray.pipeline.prepare import (
    Prepared,
    job_inputs,
    no_rows,
    prepare,
    stored_options,
)
from silvic_ray.pipeline.read import changed
from silvic_ray.pipeline.records import MANIFEST_VERSION, Manifest
from silvic_ray.report.build import build_report
from silvic_ray.report.drift import moved_most
from silvic_ray.report.page import render_page
from silvic_ray.report.schema import Report, decode_report
from silvic_ray.report.summary import list_moved, summarise
from silvic_ray.spec import Job, read_job_file
from silvic_ray.storage import Location, redact

log = logging.getLogger(__name__)


def score(*, config: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Score files into a folder of Parquet, and return the contents of its `_report.json`.

    The keywords are the flags of `silvic-ray score`; `model`, `input` and `output` are needed.
    They override those in the job file `config`. With `dry_run`, the plan is returned instead.
    """
    started = time.time()
    given = {name: value for name, value in options.items() if value is not None}
    job = fill_date(Job.parse((read_job_file(config) if config else {}) | given))
    output = _output_of(job)
    folder = Folder.scan(output)
    folder.refuse_foreign(job.overwrite)
    if job.dry_run:
        return _dry_run(prepare(job, folder, started))
    with exclusive(output) as check_hold:
        try:
            report = _run(job, Folder.scan(output), started, check_hold)
        except OutputRefusedError:
            raise
        except BaseException as error:
            _leave_cause(job, output, error, check_hold)
            raise
    log.info("%s", summarise(report))
    result: dict[str, Any] = msgspec.to_builtins(report)
    return result


def _output_of(job: Job) -> Location:
    output, source = Location.parse(job.output, job.storage), Location.parse(job.input, job.storage)
    is_relative = (
        output.is_local
        and "://" not in job.output
        and not Path(job.output).expanduser().is_absolute()
    )
    if is_relative and named_cluster(job.address):
        raise InputError(
            f"the output {job.output!r} is a relative path, which on a cluster lands in Ray's "
            "temporary folder; give a URI or an absolute path"
        )
    if f"{output}/".startswith(f"{source}/") or str(source).startswith(f"{output}/"):
        raise InputError(f"the output {output} and the input {source} overlap; keep them apart")
    return output


def _dry_run(prepared: Prepared) -> dict[str, Any]:
    with open_engine(prepared) as engine:
        workers = engine.describe()
    forest = prepared.forest
    return {
        "model": f"{forest.format} {forest.objective}, {forest.tree_count:,} trees",
        "input": str(prepared.task.source.location),
        "files": len(prepared.files),
        "bytes": sum(file.size for file in prepared.files),
        "shards_to_score": len(prepared.shards),
        "shards_reused": len(prepared.reused),
        "workers": workers,
        "output": str(prepared.output),
        "columns": [*(prepared.job.keep or ("source_file", "source_row")), *prepared.job.outputs],
    }


def _run(job: Job, folder: Folder, started: float, check_hold: Callable[[], None]) -> Report:
    if SUCCESS not in folder.sizes:
        note_first_try(job, folder)
    prepared, output = prepare(job, folder, started), folder.location
    if foreign := folder.foreign:
        log.warning(
            "Leaving %s alone; readers of the whole folder may trip on it", output / foreign[0]
        )
    count_rejected(prepared, prepared.reused)
    if finished := _finished_report(prepared, folder):
        log.info("Nothing to do: this job has finished before")
        tidy(folder)
        return finished

    engine, receipts = score_shards(prepared) if prepared.shards else ("none", [])
    receipts = sorted([*prepared.reused, *receipts], key=lambda receipt: receipt.shard.pieces[0])
    check_complete(prepared.pieces, receipts)
    source = prepared.task.source.location
    if difference := set(prepared.files) ^ set(job_inputs(job, source, output)):
        raise changed(min(difference).uri)
    if not any(receipt.rows for receipt in receipts):
        if any(receipt.rejected for receipt in receipts):
            raise InputError(
                f"every row is bad, such as {first_rejection(prepared, receipts)}; repair the input"
            )
        raise no_rows(source)
    unify_types(output, receipts)

    report = build_report(prepared, receipts, engine)
    if job.baseline and not prepared.baseline:
        report.warnings.insert(
            0, "drift was not measured: no earlier night has this model's scores"
        )
    _hold_if_drifted(prepared, report)
    manifest = Manifest(
        format_version=MANIFEST_VERSION,
        key=prepared.task.key,
        model_fingerprint=prepared.forest.fingerprint,
        options=stored_options(job),
        rows=report.rows,
        shards=receipts,
    )
    commit(output, manifest, _report_files(report, prepared), check_hold)
    return report


def _finished_report(prepared: Prepared, folder: Folder) -> Report | None:
    """The published report, if the published result is just what this job would make."""
    manifest, job = folder.manifest, prepared.job
    if prepared.shards or not manifest or not {SUCCESS, REPORT, PAGE} <= folder.sizes.keys():
        return None
    names = {part.name for receipt in manifest.shards for part in receipt.files}
    if not names == folder.published == {p.name for r in prepared.reused for p in r.files}:
        return None
    report = decode_report((folder.location / REPORT).read(), str(folder.location / REPORT))
    compared = (report.drift.baseline, report.drift.limit) if report.drift else None
    is_current = manifest.key == prepared.task.key and report.verification.rate >= job.verify_rate
    same_inputs = {r.shard for r in manifest.shards} == {r.shard for r in prepared.reused}
    same_gate = not prepared.baseline or compared == (prepared.baseline.output, job.max_drift)
    return report if is_current and same_inputs and same_gate else None


def _report_files(report: Report, prepared: Prepared) -> dict[str, bytes]:
    return {
        REPORT: msgspec.json.encode(report),
        PAGE: render_page(report, prepared.baseline).encode(),
    }


def _hold_if_drifted(prepared: Prepared, report: Report) -> None:
    drift = report.drift
    if drift is None or drift.limit is None or not (moved := moved_most(drift, drift.limit)):
        return
    report.status = "held"
    for name, data in _report_files(report, prepared).items():
        (prepared.output / STAGING / name).write(data)
    raise CheckError(
        f"the drift from {drift.baseline} is over {drift.limit:g} for {list_moved(moved)}. Nothing "
        f"was published; see {prepared.output / STAGING / PAGE}, then repair the input, or raise "
        "--max-drift to commit these scores"
    )


def _leave_cause(
    job: Job, output: Location, error: BaseException, check_hold: Callable[[], None]
) -> None:
    """`ray job submit` turns every exit code into 1, so schedulers read this file instead."""
    expected = isinstance(error, SilvicError)
    cause = {
        "exit_code": error.exit_code if isinstance(error, SilvicError) else 1,
        "error": type(error).__name__,
        "message": redact(
            str(error) if expected or str(error) else "the run was stopped", job.storage
        ),
        "time": dt.datetime.now(dt.UTC).replace(microsecond=0),
    }
    with suppress(SilvicError, OSError):
        check_hold()
        (output / FAILURE).write(msgspec.json.encode(cause))
