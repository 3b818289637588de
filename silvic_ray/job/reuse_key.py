"""The reuse key: a digest of everything that decides what a shard's parts hold.

A new option must enter the digest only in jobs that set it. Otherwise every job's key would change,
and would no longer match the key stored with its earlier output.
"""

from collections.abc import Sequence

import msgspec

from silvic_ray.job.input import Input
from silvic_ray.model.forest import Forest
from silvic_ray.model.precision import is_float64
from silvic_ray.scoring.identity import Identity
from silvic_ray.scoring.models import Model, joint_request
from silvic_ray.scoring.outputs import (
    reasons_among,
)
from silvic_ray.sources.where import columns_of
from silvic_ray.spec import Job, Scoring
from silvic_ray.state.records import sha256


def reuse_key(
    job: Job, forests: Sequence[Forest], models: Sequence[Model], identity: Identity, found: Input
) -> str:
    by_model = list(map(_model_settings, job.each_model().values(), forests, models))
    settings: list[object] = [list(job.models), by_model] if job.models else by_model[0]
    source = found.source
    read = [*joint_request(models, forests, job.keep).inputs, *job.keep, *columns_of(source.where)]
    optional = {
        "where": job.where,
        "stamps": identity.stamps,
        "partition_by": job.partition_by,
        "table": source.snapshot and source.snapshot.meaning_of(read),
    }
    settings += [(name, value) for name, value in optional.items() if value]
    return sha256(msgspec.json.encode(settings))


def _model_settings(options: Scoring, forest: Forest, model: Model) -> list[object]:
    columns = [(feature.name, feature.levels) for feature in model.binding.features]
    settings: list[object] = [
        forest.fingerprint,
        columns,
        options.keep,
        options.outputs,
        options.transform,
    ]
    if is_float64(forest, options.precision):
        settings.append("library")
    if any(model.binding.others):
        settings.append(model.binding.others)
    if forest.extras_digest:
        settings.append(forest.extras_digest)
    if reasons := reasons_among(model.outputs):
        settings.append(
            [reasons.count, reasons.toward, reasons.beyond, reasons.groups, reasons.names]
        )
    return settings
