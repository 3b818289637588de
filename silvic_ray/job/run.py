"""Run a job: lease the output, score what is missing, check the whole, and commit it."""

import logging
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from silvic_ray import devices
from silvic_ray.columns.kept import common_schema, unportable
from silvic_ray.engines.choose import open_engine
from silvic_ray.engines.ray.session import named_cluster
from silvic_ray.errors import (
    DeviceTimeoutError,
    InputError,
    LeaseLostError,
    OutputRefusedError,
    SilvicError,
)
from silvic_ray.job import finish, plan
from silvic_ray.job.baseline import find_baseline
from silvic_ray.job.collect import Tally, score_shards
from silvic_ray.job.dates import choose_date, note_first_try
from silvic_ray.job.failure import describe_failure
from silvic_ray.job.finished import finished_report
from silvic_ray.job.gate import gate_key, reason_to_hold, run_checks
from silvic_ray.job.input import Input, await_input, find_input, input_uri, pinned_snapshot
from silvic_ray.job.output import Output, output_of, refuse_other_files
from silvic_ray.job.prepare import instructions_for, joint_fingerprint, load_models, stored_options
from silvic_ray.job.publish import Night, hold, publish, publish_in_table
from silvic_ray.job.survey import no_rows
from silvic_ray.job.unique import find_doubles
from silvic_ray.model.forest import Forest
from silvic_ray.report.build import build_report
from silvic_ray.report.drift import add_comparison, can_serve, why_no_drift
from silvic_ray.report.schema import Inputs, Report
from silvic_ray.report.summary import summarise
from silvic_ray.scoring.outputs import check_names
from silvic_ray.sinks.folder.commit import FolderSink, new_staging
from silvic_ray.sinks.folder.contents import Contents
from silvic_ray.sinks.folder.names import PAGE, SNAPSHOT, STAGING
from silvic_ray.sinks.tables.publishing import TableSink
from silvic_ray.sources import where
from silvic_ray.sources.base import input_changed
from silvic_ray.sources.cutting import cut_files
from silvic_ray.sources.files import FileSource
from silvic_ray.sources.pieces import Piece
from silvic_ray.sources.tables.iceberg import SCHEME
from silvic_ray.spec import Job
from silvic_ray.state.lease import leased
from silvic_ray.state.records import MANIFEST_VERSION, Manifest, Receipt
from silvic_ray.storage import Location
from silvic_ray.storage.cutoff import cleaning_up
from silvic_ray.worker import rejections
from silvic_ray.worker.instructions import Instructions

log = logging.getLogger(__name__)


def run_job(job: Job) -> Report:
    report = _run(job)
    log.info("%s", summarise(report))
    return report


def _run(job: Job) -> Report:
    started = time.time()
    job, (folder, table), _ = _open_output(job, create=True)
    try:
        with leased(folder) as check_lease:
            staging = new_staging(folder, not table or table.table.omits_partition_columns)
            sink = FolderSink(staging, check_lease)
            try:
                return _score_and_commit(job, sink, table, started)
            except BaseException as error:
                with cleaning_up(error):
                    _note_failure(error, sink)
                raise
    except LeaseLostError:
        with suppress(SilvicError):
            sink.restore_success()
        raise


def _note_failure(error: BaseException, sink: FolderSink) -> None:
    needs_repair = isinstance(error, SilvicError) and error.exit_code > 1
    if needs_repair and not isinstance(error, DeviceTimeoutError):
        # The repair may be to the input table, so the next run should read its latest snapshot.
        (sink.staging.output / SNAPSHOT).remove()
    if not isinstance(error, OutputRefusedError):
        sink.note_failure(describe_failure(error))


def plan_job(job: Job) -> dict[str, Any]:
    """Check all that a run would before it scores, and say what it would do. Writes nothing."""
    job, (folder, table), contents = _open_output(job, create=False)
    forests = load_models(job).forests
    find_baseline(job, folder, partial(_describe_data, job))
    found = find_input(job, folder, pinned_snapshot(job, contents))
    instructions = instructions_for(job, forests, found, new_staging(folder))
    _refuse_other_result(job, contents, table, instructions, found)
    pieces = cut_files(found.files, job.shard_mb)
    reused = plan.intact_receipts(contents, pieces, instructions.key, job.verify_rate)
    shards = plan.shards_to_score(pieces, reused, job.shard_mb)
    with open_engine(job, forests, instructions, shards) as engine:
        workers = engine.describe()
    snapshot = found.source.snapshot
    return {
        "model": "; ".join(f"{f.format} {f.objective}, {f.tree_count:,} trees" for f in forests),
        "input": found.source.uri + (f", snapshot {snapshot.id}" if snapshot else ""),
        "files": len(found.files),
        "bytes": sum(file.size for file in found.files),
        "shards_to_score": len(shards),
        "shards_reused": len(reused),
        "workers": workers,
        "output": table.table.uri if table else job.output if job.table_format else str(folder),
        "columns": instructions.columns,
    }


def _open_output(template: Job, create: bool) -> tuple[Job, Output, Contents]:
    """Fill in the date and scan the output. An error here writes no `_failure.json`."""
    for own in template.each_model().values():
        check_names(own.outputs)
    for name in template.devices:
        devices.kind_named(name)
    date = choose_date(template)
    job = template.with_date(date)
    if job.where:
        where.parse(job.where)
    if (
        "://" not in job.output
        and not Path(job.output).expanduser().is_absolute()
        and named_cluster(job.address)
    ):
        raise InputError(
            f"the output {job.output!r} is a relative path, which on a cluster lands in Ray's "
            "temporary folder; give a URI or an absolute path"
        )
    output = output_of(template, date, create)
    target, source = output.table.table.uri if output.table else str(output.folder), input_uri(job)
    if f"{target}/".startswith(f"{source}/") or source.startswith(f"{target}/"):
        raise InputError(f"the output {target} and the input {source} overlap; keep them apart")
    contents = _scan(job, output.folder)
    if not output.table and any(name.startswith("_delta_log/") for name in contents.listing):
        raise OutputRefusedError(f"{target} is a Delta table; give --output-format delta")
    contents.refuse_foreign(job.overwrite)
    if output.table:
        refuse_other_files(output.table)
    return job, output, contents


def _scan(job: Job, folder: Location) -> Contents:
    contents = Contents.scan(folder)
    is_named = job.input.startswith(SCHEME)
    return contents if is_named else contents.with_uris_of(Location.parse(job.input, job.storage))


def _refuse_other_result(
    job: Job, contents: Contents, table: TableSink | None, instructions: Instructions, found: Input
) -> None:
    if not job.overwrite:
        contents.refuse_other_job(instructions.key, found.files)
    if table:
        table.check(instructions.columns)


def _score_and_commit(
    job: Job, sink: FolderSink, table: TableSink | None, started: float
) -> Report:
    folder = sink.staging.output
    contents = _scan(job, folder)
    note_first_try(job, contents)
    forests, gains = load_models(job)
    baseline = find_baseline(job, folder, partial(_describe_data, job))
    found = await_input(job, contents)
    instructions = instructions_for(job, forests, found, sink.staging)
    _refuse_other_result(job, contents, table, instructions, found)
    for name in contents.foreign[:1]:
        log.warning("Leaving %s alone; readers of the whole folder may trip on it", folder / name)
    if job.baseline and not can_serve(baseline, instructions.models):
        log.warning("Drift will not be measured: %s", why_no_drift(baseline))

    pieces = cut_files(found.files, job.shard_mb)
    intact = plan.intact_receipts(contents, pieces, instructions.key, job.verify_rate)
    if (
        report := finished_report(job, contents, pieces, intact, baseline, found.source)
    ) and contents.manifest:
        Tally(folder, job.max_bad_rows).add(intact)
        if table:
            publish_in_table(contents.manifest, sink, table, job.overwrite)
        log.info("Nothing to do: this job has finished before")
        sink.keep_result(contents)
        if found.source.snapshot:
            (folder / SNAPSHOT).remove()
        return report

    reused = sink.take_over(contents, plan.reusable_receipts(intact, forests, instructions))
    tally, engine_name = _score(job, forests, instructions, pieces, reused, sink)
    _refuse_changed_input(job, found, folder)
    _refuse_empty_result(tally, instructions.source)
    receipts = finish.with_enough_samples(tally.in_order, forests, instructions, sink.journal)
    schema = table.schema_for(tally.types) if table else common_schema(tally.types)
    receipts = finish.with_one_schema(receipts, schema, sink.staging)

    snapshot, size = found.source.snapshot, sum(file.size for file in found.files)
    counts = len(found.files), size, len(receipts), len(reused)
    inputs = Inputs(
        found.source.uri, *counts, snapshot=snapshot.id if snapshot else None, where=job.where
    )
    report = build_report(job, forests, gains, instructions, inputs, receipts, engine_name, started)
    report.table = table.table.uri if table else None
    report.warnings += unportable(schema)
    manifest = Manifest(
        format_version=MANIFEST_VERSION,
        key=instructions.key,
        model_fingerprint=joint_fingerprint(forests),
        options=stored_options(job, forests, instructions, table),
        rows=report.rows,
        shards=receipts,
    )
    night = Night(manifest, report, baseline)
    _pass_gate(job, night, sink)
    publish(night, sink, table, job.overwrite)
    return report


def _score(
    job: Job,
    forests: Sequence[Forest],
    instructions: Instructions,
    pieces: Sequence[Piece],
    reused: Sequence[Receipt],
    sink: FolderSink,
) -> tuple[Tally, str]:
    """Score the pieces that are not reused. Also gives the engine's name."""
    tally, engine_name = Tally(sink.staging.output, job.max_bad_rows), "none"
    tally.add(reused)
    if shards := plan.shards_to_score(pieces, reused, job.shard_mb):
        with open_engine(job, forests, instructions, shards) as engine:
            score_shards(engine, shards, tally, sink.journal)
            engine_name = engine.name
    finish.check_complete(pieces, tally.in_order)
    return tally, engine_name


def _refuse_changed_input(job: Job, found: Input, folder: Location) -> None:
    """Raise if the input's files changed during the run. A table's snapshot cannot change."""
    if not found.source.snapshot and (
        difference := set(found.files) ^ set(find_input(job, folder).files)
    ):
        raise input_changed(min(difference).uri)


def _refuse_empty_result(tally: Tally, source: FileSource) -> None:
    if any(receipt.rows for receipt in tally.receipts):
        return
    if any(receipt.rejected for receipt in tally.receipts):
        example = rejections.describe(tally.first_rejection())
        raise InputError(f"every row is bad, such as {example}; repair the input")
    raise no_rows(source)


def _pass_gate(job: Job, night: Night, sink: FolderSink) -> None:
    """Add the drift and the checks to the report, and raise if they hold the commit."""
    report, baseline, folder = night.report, night.baseline, sink.staging.output
    add_comparison(report, baseline, job)
    parts = [part for receipt in night.manifest.shards for part in receipt.parts]
    doubles = find_doubles(folder, parts, job.unique) if job.unique else None
    report.checks, report.gate_key = (
        run_checks(job, report, baseline, doubles),
        gate_key(job, baseline),
    )
    if held := reason_to_hold(report, str(folder / STAGING / PAGE)):
        hold(night, sink)
        raise held


def _describe_data(job: Job, uri: str) -> Report:
    """Score a baseline that is data, in this process, and keep only its report."""
    log.info("Scoring the baseline %s", uri)
    scoring = ("model", "trust_model", "transform", "iterations", "missing", "features", "offset")
    models = {
        name: {key: getattr(own, key) for key in (*scoring, "categories", "levels")}
        | {"outputs": "score" if own.transform else "raw_score"}
        for name, own in job.each_model().items()
    }
    options = {"models": models} if job.models else models[""]
    options |= {"input": uri, "storage": job.storage, "device": "cpu", "engine": "inline"}
    options |= {"max_bad_rows": sys.maxsize, "allow": "constant,unseen"}
    with tempfile.TemporaryDirectory() as folder:
        try:
            report = _run(Job.parse(options | {"output": folder}))
        except InputError as error:
            raise InputError(f"the baseline cannot be scored: {error}") from None
    return msgspec.structs.replace(report, output=report.inputs.uri, status="data")
