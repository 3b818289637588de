"""Run a job: lease the output, score what is missing, check the whole, and commit it."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from silvic_ray import devices
from silvic_ray.columns.kept import common_schema, unportable
from silvic_ray.engines.choose import open_engine
from silvic_ray.engines.ray.session import named_cluster
from silvic_ray.errors import InputError, LeaseLostError, OutputRefusedError, SilvicError
from silvic_ray.job import finish, plan
from silvic_ray.job.baseline import find_baseline
from silvic_ray.job.collect import Tally, score_shards
from silvic_ray.job.dates import fill_date, note_first_try
from silvic_ray.job.failure import describe_failure
from silvic_ray.job.finished import finished_report
from silvic_ray.job.gate import reason_to_hold
from silvic_ray.job.prepare import input_files, instructions_for, load_model, stored_options
from silvic_ray.job.survey import no_rows
from silvic_ray.job.waiting import when_ready
from silvic_ray.report.build import build_report
from silvic_ray.report.drift import compare
from silvic_ray.report.explanation import build_explanation
from silvic_ray.report.page import render_page
from silvic_ray.report.schema import Inputs, Report
from silvic_ray.report.summary import summarise
from silvic_ray.scoring.outputs import check_names, column_names
from silvic_ray.sinks.folder.commit import FolderSink, new_staging
from silvic_ray.sinks.folder.contents import Contents
from silvic_ray.sinks.folder.names import PAGE, REPORT, STAGING
from silvic_ray.sources.base import input_changed
from silvic_ray.sources.cutting import cut_files
from silvic_ray.sources.files import FileSource
from silvic_ray.sources.pieces import InputFile
from silvic_ray.spec import Job
from silvic_ray.state.lease import leased
from silvic_ray.state.records import MANIFEST_VERSION, Manifest
from silvic_ray.storage import Location
from silvic_ray.storage.cutoff import cleaning_up
from silvic_ray.worker import rejections

log = logging.getLogger(__name__)


def run_job(job: Job) -> Report:
    started = time.time()
    job, contents = _open_output(job)
    output = contents.output
    try:
        with leased(output) as check_lease:
            sink = FolderSink(new_staging(output), check_lease)
            try:
                report = _score_and_commit(job, sink, started)
            except OutputRefusedError:
                raise
            except BaseException as error:
                with cleaning_up(error):
                    sink.note_failure(describe_failure(error))
                raise
    except LeaseLostError:
        with suppress(SilvicError):
            sink.restore_success()
        raise
    log.info("%s", summarise(report))
    return report


def plan_job(job: Job) -> dict[str, Any]:
    """Check all that a run would before it scores, and say what it would do. Writes nothing."""
    job, contents = _open_output(job)
    forest = load_model(job)
    find_baseline(job, forest.fingerprint)
    files = input_files(job, contents.output)
    instructions = instructions_for(job, forest, files, new_staging(contents.output))
    if not job.overwrite:
        contents.refuse_other_job(instructions.key, files)
    pieces = cut_files(files, job.shard_mb)
    reused = plan.intact_receipts(contents, pieces, instructions.key, job.verify_rate)
    shards = plan.shards_to_score(pieces, reused, job.shard_mb)
    with open_engine(job, forest, instructions, shards) as engine:
        workers = engine.describe()
    return {
        "model": f"{forest.format} {forest.objective}, {forest.tree_count:,} trees",
        "input": str(instructions.source.location),
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "shards_to_score": len(shards),
        "shards_reused": len(reused),
        "workers": workers,
        "output": str(contents.output),
        "columns": [*instructions.identity.names, *column_names(instructions.outputs)],
    }


def _open_output(job: Job) -> tuple[Job, Contents]:
    """Fill in the date and scan the output. An error here writes no `_failure.json`."""
    check_names(job.outputs)
    for name in job.devices:
        devices.kind_named(name)
    job = fill_date(job)
    output, source = Location.parse(job.output, job.storage), Location.parse(job.input, job.storage)
    is_path = output.is_local and "://" not in job.output
    if is_path and not Path(job.output).expanduser().is_absolute() and named_cluster(job.address):
        raise InputError(
            f"the output {job.output!r} is a relative path, which on a cluster lands in Ray's "
            "temporary folder; give a URI or an absolute path"
        )
    if f"{output}/".startswith(f"{source}/") or str(source).startswith(f"{output}/"):
        raise InputError(f"the output {output} and the input {source} overlap; keep them apart")
    contents = Contents.scan(output).with_uris_of(source)
    contents.refuse_foreign(job.overwrite)
    return job, contents


def _score_and_commit(job: Job, sink: FolderSink, started: float) -> Report:
    output = sink.staging.output
    contents = Contents.scan(output).with_uris_of(Location.parse(job.input, job.storage))
    note_first_try(job, contents)
    forest = load_model(job)
    baseline = find_baseline(job, forest.fingerprint)
    files = when_ready(lambda: input_files(job, output), job.wait_for_input, job.require_success)
    instructions = instructions_for(job, forest, files, sink.staging)
    if not job.overwrite:
        contents.refuse_other_job(instructions.key, files)
    for name in contents.foreign[:1]:
        log.warning("Leaving %s alone; readers of the whole folder may trip on it", output / name)

    pieces = cut_files(files, job.shard_mb)
    intact = plan.intact_receipts(contents, pieces, instructions.key, job.verify_rate)
    if report := finished_report(job, contents, pieces, intact, baseline):
        Tally(output, job.max_bad_rows).add(intact)
        log.info("Nothing to do: this job has finished before")
        sink.keep_result(contents)
        return report

    reused = sink.take_over(contents, plan.reusable_receipts(intact, forest, instructions))
    tally, engine_name = Tally(output, job.max_bad_rows), "none"
    tally.add(reused)
    if shards := plan.shards_to_score(pieces, reused, job.shard_mb):
        with open_engine(job, forest, instructions, shards) as engine:
            score_shards(engine, shards, tally, sink.journal)
            engine_name = engine.name

    receipts = sorted(tally.receipts, key=lambda receipt: receipt.shard.number)
    finish.check_complete(pieces, receipts)
    _refuse_changed_input(job, files, output)
    _refuse_empty_result(tally, instructions.source)
    receipts = finish.with_enough_samples(receipts, forest, instructions, sink.journal)
    schema = common_schema(tally.types)
    receipts = finish.with_one_schema(receipts, schema, sink.staging)

    size = sum(file.size for file in files)
    inputs = Inputs(str(instructions.source.location), len(files), size, len(receipts), len(reused))
    report = build_report(job, forest, instructions.binding, inputs, receipts, engine_name, started)
    report.explanation = build_explanation(instructions.binding, instructions.outputs, receipts)
    report.warnings += unportable(schema)
    _pass_gate(job, report, baseline, sink)
    manifest = Manifest(
        format_version=MANIFEST_VERSION,
        key=instructions.key,
        model_fingerprint=forest.fingerprint,
        options=stored_options(job, forest, instructions.identity),
        rows=report.rows,
        shards=receipts,
    )
    sink.commit(manifest, _report_files(report, baseline))
    return report


def _refuse_changed_input(job: Job, files: Sequence[InputFile], output: Location) -> None:
    if difference := set(files) ^ set(input_files(job, output)):
        raise input_changed(min(difference).uri)


def _refuse_empty_result(tally: Tally, source: FileSource) -> None:
    if any(receipt.rows for receipt in tally.receipts):
        return
    if any(receipt.rejected for receipt in tally.receipts):
        example = rejections.describe(tally.first_rejection())
        raise InputError(f"every row is bad, such as {example}; repair the input")
    raise no_rows(source)


def _pass_gate(job: Job, report: Report, baseline: Report | None, sink: FolderSink) -> None:
    """Add the drift to the report, and raise if it holds the commit."""
    if baseline:
        report.drift = compare(baseline, report, job.max_drift)
    elif job.baseline:
        warning = "drift was not measured: no earlier night has this model's scores"
        report.warnings.insert(0, warning)
    if held := reason_to_hold(report, str(sink.staging.output / STAGING / PAGE)):
        report.status = "held"
        sink.keep_held_report(_report_files(report, baseline))
        raise held


def _report_files(report: Report, baseline: Report | None) -> dict[str, bytes]:
    return {REPORT: msgspec.json.encode(report), PAGE: render_page(report, baseline).encode()}
