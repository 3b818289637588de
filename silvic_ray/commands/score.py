"""`silvic_ray.score`: the whole job, from Python."""

import datetime as dt
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Never

import msgspec

from silvic_ray.errors import hiding_secrets
from silvic_ray.job.backfill import nights_of, run_nights
from silvic_ray.job.dry_run import plan_job
from silvic_ray.spec import with_job_file

Place = str | os.PathLike[str]
Names = str | Sequence[str]


def score(
    *,
    model: Any = None,
    models: Mapping[str, Mapping[str, Any]] | None = None,
    input: Place | None = None,
    output: Place | None = None,
    where: str | None = None,
    snapshot: int | None = None,
    output_format: Literal["parquet", "delta", "iceberg"] | None = None,
    partition_by: Names | None = None,
    stamp: Names | None = None,
    keep: Names | None = None,
    outputs: Names | None = None,
    transform: Names | None = None,
    reasons: int | None = None,
    reasons_toward: Literal["high", "low"] | None = None,
    reasons_beyond: float | None = None,
    reason_groups: Mapping[str, Sequence[str]] | None = None,
    precision: Literal["float32", "library"] | None = None,
    iterations: int | None = None,
    features: Names | Mapping[str, str] | None = None,
    offset: str | None = None,
    categories: Names | None = None,
    levels: Mapping[str, Sequence[str | int]] | None = None,
    missing: float | None = None,
    trust_model: bool | None = None,
    device: str | None = None,
    engine: Literal["auto", "ray", "inline"] | None = None,
    address: str | None = None,
    wait_for_devices: float | None = None,
    max_workers: int | None = None,
    shard_mb: float | None = None,
    verify_rate: float | None = None,
    seed: int | None = None,
    max_bad_rows: int | None = None,
    baseline: Place | None = None,
    max_drift: float | None = None,
    max_score_drift: float | None = None,
    drift_ignore: Names | None = None,
    max_row_change: float | None = None,
    max_unseen: float | None = None,
    unique: Names | None = None,
    require_baseline: bool | None = None,
    allow: Names | None = None,
    require_success: bool | None = None,
    wait_for_input: float | None = None,
    date: dt.date | str | None = None,
    overwrite: bool | None = None,
    dry_run: bool | None = None,
    config: Place | None = None,
    storage: Mapping[str, Mapping[str, Any]] | None = None,
    **unknown: Never,
) -> dict[str, Any]:
    """Score files into a folder of Parquet, and return the contents of its `_report.json`.

    The keywords are the flags of `silvic-ray score`; `model`, `input` and `output` are needed.
    An option that is None takes its value from the job file `config`, or else takes its default.
    With `dry_run`, the plan is returned instead of the report. For a range of dates, the last
    night's report or plan is returned.
    """
    options = dict(locals())
    del options["config"], options["unknown"]
    with hiding_secrets():
        jobs = nights_of(with_job_file(config, options | unknown))
        if jobs[0].dry_run:
            return [plan_job(job) for job in jobs][-1]
        report: dict[str, Any] = msgspec.to_builtins(run_nights(jobs))
        return report
