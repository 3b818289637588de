"""Everything that a job's options and input settle: the models and the instructions."""

import datetime as dt
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from silvic_ray.errors import InputError
from silvic_ray.job.input import Input, input_uri
from silvic_ray.job.survey import bind_to_files, survey_files
from silvic_ray.model import load_forest, model_uri
from silvic_ray.model.forest import Forest
from silvic_ray.model.importance import gain_shares
from silvic_ray.model.precision import is_float64
from silvic_ray.scoring.identity import Identity
from silvic_ray.scoring.models import Model, joint_request, prefix_of
from silvic_ray.scoring.outputs import (
    device_needs,
    extras_for,
    make_outputs,
    reasons_among,
    with_columns,
)
from silvic_ray.scoring.outputs.scores import Score
from silvic_ray.sinks.partitions import check_type
from silvic_ray.sinks.staging import Staging
from silvic_ray.sinks.tables.publishing import TableSink
from silvic_ray.sources.names import fold
from silvic_ray.sources.partitions import own_keys
from silvic_ray.sources.where import columns_of
from silvic_ray.spec import Job, Scoring
from silvic_ray.state.records import sha256
from silvic_ray.verify.sample import LEAST_ROWS_A_JOB
from silvic_ray.worker.instructions import Instructions

# Sample a little extra: the row count is an estimate, and a short sample has to be drawn again.
_SAMPLE_MARGIN = 1.03


class Loaded(NamedTuple):
    """Each list has an item for each of a job's models."""

    forests: list[Forest]
    """With only the extras that the outputs read."""
    gains: list[NDArray[np.float64] | None]
    """Each input's share of the gain. It is computed only for a job with a baseline."""


def load_models(job: Job) -> Loaded:
    loaded = Loaded([], [])
    for own in job.each_model().values():
        forest = load_whole_model(own)
        loaded.gains.append(gain_shares(forest) if job.baseline else None)
        loaded.forests.append(forest.without_extras(but=extras_for(forest, own)))
    return loaded


def load_model(options: Scoring) -> Forest:
    """Load the forest, with only the extras that the outputs read."""
    forest = load_whole_model(options)
    return forest.without_extras(but=extras_for(forest, options))


def load_whole_model(options: Scoring) -> Forest:
    return load_forest(
        options.model,
        iterations=options.iterations,
        missing=options.missing,
        levels=options.levels,
        columns=options.features if isinstance(options.features, tuple) else (),
        trust_model=options.trust_model,
        storage=options.storage,
    )


def bind_models(job: Job, forests: Sequence[Forest], found: Input) -> tuple[Model, ...]:
    models = []
    for (name, own), forest in zip(job.each_model().items(), forests):
        try:
            # A named model's output columns start with its name, so they cannot clash with a kept
            # column called `score`.
            alone = msgspec.structs.replace(own, keep=(), unique=()) if name else own
            outputs = make_outputs(forest, alone)
            binding = bind_to_files(forest, own, *found)
            outputs = with_columns(outputs, binding.spellings)
        except InputError as error:
            raise error.reworded(f"model {name!r}: {error}" if name else str(error)) from None
        models.append(Model(name, binding, outputs, Score.of(forest, own).in_float32))
    return tuple(models)


def identity_for(
    job: Job, forests: Sequence[Forest], in_path: Mapping[str, str | None]
) -> Identity:
    stamps: dict[str, dt.date | str] = (
        {"score_date": job.date} if "date" in job.stamp and job.date else {}
    )
    for name, forest in zip(job.each_model(), forests if "model" in job.stamp else ()):
        stamps[f"{prefix_of(name)}model_version"] = forest.fingerprint[:12]
    return Identity(job.keep, in_path, stamps, job.partition_by)


def instructions_for(
    job: Job, forests: Sequence[Forest], found: Input, staging: Staging
) -> Instructions:
    models, keys = bind_models(job, forests, found), own_keys(staging.output.path)
    keys = {fold(name): value for name, value in keys.items()}
    identity = identity_for(job, forests, {n: keys[fold(n)] for n in job.keep if fold(n) in keys})
    rows, kept = survey_files(*found, joint_request(models, forests, job.keep))
    needs = (device_needs(f, m.outputs, m.binding.others.offset) for f, m in zip(forests, models))
    instructions = Instructions(
        source=found.source,
        staging=staging,
        models=models,
        identity=identity,
        needs=frozenset().union(*needs),
        key=_reuse_key(job, forests, models, identity, found),
        max_bad_rows=job.max_bad_rows,
        seed=job.seed,
        verify_rate=job.verify_rate,
        verify_share=max(job.verify_rate, min(_SAMPLE_MARGIN * LEAST_ROWS_A_JOB / max(rows, 1), 1)),
        expected_rows=max(rows, 1),
    )
    _check_columns(job, instructions, {field.name: field.type for field in kept})
    return instructions


def _check_columns(job: Job, instructions: Instructions, kept_types: Mapping[str, Any]) -> None:
    columns, identity = instructions.columns, instructions.identity
    for name in (name for name in columns if columns.count(name) > 1):
        raise InputError(f"the output would have two columns named {name!r}; drop one")
    for flag, names in (("--partition-by", job.partition_by), ("--unique", job.unique)):
        for name in names:
            if name not in identity.names or names.count(name) > 1:
                raise InputError(f"{flag}: name {name!r} once, and have --keep or --stamp write it")
    for name in kept_types.keys() & job.partition_by:
        check_type(name, kept_types[name])
    for name in (name for name in kept_types.keys() & job.unique if kept_types[name].num_fields):
        raise InputError(f"--unique: column {name!r} is {kept_types[name]}, which is no key")
    read = {fold(name) for model in instructions.models for name in model.binding.names}
    for name in (name for name in job.drift_ignore if fold(name) not in read):
        raise InputError(
            f"--drift-ignore: no model has a feature {name!r}; see `silvic-ray inspect`"
        )


def _reuse_key(
    job: Job, forests: Sequence[Forest], models: Sequence[Model], identity: Identity, found: Input
) -> str:
    """Stored outputs hold this key. Hash a new option only when it is set, so old keys match."""
    each = [_shaping(*own) for own in zip(job.each_model().values(), forests, models)]
    shaping: list[object] = [list(job.models), each] if job.models else each[0]
    source = found.source
    names = [*joint_request(models, forests, job.keep).inputs, *job.keep, *columns_of(source.where)]
    more = {
        "where": job.where,
        "stamps": identity.stamps,
        "partition_by": job.partition_by,
        "table": source.snapshot and source.snapshot.meaning_of(names),
    }
    shaping += [(name, value) for name, value in more.items() if value]
    return sha256(msgspec.json.encode(shaping))


def _shaping(options: Scoring, forest: Forest, model: Model) -> list[object]:
    columns = [(feature.name, feature.levels) for feature in model.binding.features]
    shaping: list[object] = [
        forest.fingerprint,
        columns,
        options.keep,
        options.outputs,
        options.transform,
    ]
    if is_float64(forest, options.precision):
        shaping.append("library")
    if any(model.binding.others):
        shaping.append(model.binding.others)
    if forest.extras_digest:
        shaping.append(forest.extras_digest)
    if reasons := reasons_among(model.outputs):
        shaping.append(
            [reasons.count, reasons.toward, reasons.beyond, reasons.groups, reasons.names]
        )
    return shaping


def joint_fingerprint(forests: Sequence[Forest]) -> str:
    each = [forest.fingerprint for forest in forests]
    return each[0] if len(each) == 1 else sha256("".join(each).encode())


def stored_options(
    job: Job, forests: Sequence[Forest], instructions: Instructions, table: TableSink | None
) -> dict[str, Any]:
    """What an audit needs. Storage options are left out, because they may hold secrets.

    `trust_model` is left out too, so that a manifest cannot make an audit run code.
    """
    each = {
        name: _model_options(own, f) for (name, own), f in zip(job.each_model().items(), forests)
    }
    options: dict[str, Any] = {"models": each, "order": list(each)} if job.models else each[""]
    options |= {"keep": job.keep, "input": input_uri(job), "in_path": instructions.identity.in_path}
    options |= {
        name: value for name in ("where", "partition_by", "stamp") if (value := getattr(job, name))
    }
    if snapshot := instructions.source.snapshot:
        options["snapshot"] = snapshot.id
    if "date" in job.stamp:
        options["date"] = job.date
    if table:
        options |= {"table": table.table.uri, "output_format": job.table_format}
        options["night_mark"] = table.night_mark
    return options


def _model_options(job: Job, forest: Forest) -> dict[str, Any]:
    names = ("outputs", "transform", "iterations", "features", "categories")
    extras = {"extras_digest": forest.extras_digest} if forest.extras_digest else {}
    return {name: getattr(job, name) for name in names} | {
        **job.reason_options,
        **extras,
        **{
            name: value
            for name in ("precision", "levels", "offset")
            if (value := getattr(job, name))
        },
        "missing": None if job.missing is None else repr(job.missing),
        "model": model_uri(job.model, job.storage) if isinstance(job.model, str) else None,
        "fingerprint": forest.fingerprint,
    }
