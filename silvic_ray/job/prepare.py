"""Everything that a job's options and input settle: the model, the files and the instructions."""

from collections.abc import Sequence
from typing import Any

import msgspec

from silvic_ray.columns.batches import request_for
from silvic_ray.columns.binding import Binding
from silvic_ray.errors import InputError
from silvic_ray.job.survey import bind_to_files, survey_files
from silvic_ray.model import load_forest, model_uri
from silvic_ray.model.forest import Forest
from silvic_ray.model.precision import is_float64
from silvic_ray.scoring.identity import Identity
from silvic_ray.scoring.outputs import (
    Output,
    device_needs,
    extras_for,
    make_outputs,
    reasons_among,
    with_columns,
)
from silvic_ray.scoring.outputs.scores import Score
from silvic_ray.scoring.statistics import profile_share
from silvic_ray.sinks.staging import Staging
from silvic_ray.sources.files import FileSource
from silvic_ray.sources.listing import list_inputs
from silvic_ray.sources.names import fold
from silvic_ray.sources.partitions import own_keys
from silvic_ray.sources.pieces import InputFile
from silvic_ray.spec import Job, Scoring
from silvic_ray.state.records import sha256
from silvic_ray.storage import Location
from silvic_ray.verify.sample import LEAST_ROWS_A_JOB
from silvic_ray.worker.instructions import Instructions

# The rows are only estimated, and a sample that falls short has to be drawn again.
_SAMPLE_MARGIN = 1.03


def load_model(options: Scoring) -> Forest:
    """With only the extras that the outputs read."""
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


def input_files(job: Job, output: Location) -> list[InputFile]:
    """A glob may match the job's own output, which is no input."""
    source, inside = Location.parse(job.input, job.storage), f"{output}/"
    files = [f for f in list_inputs(source, job.require_success) if not f.uri.startswith(inside)]
    if not files:
        raise InputError(f"{source}: there are no input files outside the output; check the paths")
    return files


def instructions_for(
    job: Job, forest: Forest, files: Sequence[InputFile], staging: Staging
) -> Instructions:
    outputs, source = make_outputs(forest, job), FileSource(Location.parse(job.input, job.storage))
    binding = bind_to_files(forest, job, source, files)
    outputs = with_columns(outputs, binding.spellings)
    rows = max(survey_files(source, files, request_for(binding, job.keep)), 1)
    keys = {fold(name): value for name, value in own_keys(staging.output.path).items()}
    return Instructions(
        source=source,
        staging=staging,
        binding=binding,
        identity=Identity(job.keep, {n: keys[fold(n)] for n in job.keep if fold(n) in keys}),
        outputs=outputs,
        needs=device_needs(forest, outputs, binding.others.offset),
        score=Score.of(forest, job).in_float32,
        key=reuse_key(forest, binding, job, outputs),
        max_bad_rows=job.max_bad_rows,
        seed=job.seed,
        verify_rate=job.verify_rate,
        verify_share=max(job.verify_rate, min(_SAMPLE_MARGIN * LEAST_ROWS_A_JOB / rows, 1)),
        profile_share=profile_share(rows, len(binding.used)),
    )


def reuse_key(forest: Forest, binding: Binding, options: Scoring, outputs: Sequence[Output]) -> str:
    """Stored outputs hold this key. Hash a new option only when it is set, so old keys match."""
    columns = [(feature.name, feature.levels) for feature in binding.features]
    shaping: list[object] = [
        forest.fingerprint,
        columns,
        options.keep,
        options.outputs,
        options.transform,
    ]
    if is_float64(forest, options.precision):
        shaping.append("library")
    if any(binding.others):
        shaping.append(binding.others)
    if forest.extras_digest:
        shaping.append(forest.extras_digest)
    if reasons := reasons_among(outputs):
        shaping.append(
            [reasons.count, reasons.toward, reasons.beyond, reasons.groups, reasons.names]
        )
    return sha256(msgspec.json.encode(shaping))


def stored_options(job: Job, forest: Forest, identity: Identity) -> dict[str, Any]:
    """What an audit needs. Storage options are left out, because they may hold secrets.

    So is `trust_model`, or a manifest could make an audit run code.
    """
    names = ("keep", "outputs", "transform", "iterations", "features", "categories")
    is_file = isinstance(job.model, str)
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
        "model": model_uri(job.model, job.storage) if is_file else None,
        "input": str(Location.parse(job.input, job.storage)),
        "in_path": identity.in_path,
    }
