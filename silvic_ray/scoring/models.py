"""The models of one job. They share each batch, and write their columns side by side."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import get_args

import msgspec
import numpy as np
import pyarrow as pa

from silvic_ray.columns.batches import batch_features, request_for
from silvic_ray.columns.binding import Binding
from silvic_ray.columns.values import Codes
from silvic_ray.devices.base import Quantity
from silvic_ray.devices.shared_search import SharedSearch
from silvic_ray.errors import CheckError, InputError
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.identity import Identity
from silvic_ray.scoring.outputs import Output, column_names, values_out
from silvic_ray.scoring.outputs.scores import Score
from silvic_ray.scoring.scorer import Scored, Scorer
from silvic_ray.scoring.verifier import Verifier
from silvic_ray.sources.base import Batch, Request
from silvic_ray.verify.sample import Sample


def prefix_of(name: str) -> str:
    """What a model's columns start with.

    A model that was given without a name has no prefix.
    """
    return f"{name}_" if name else ""


@dataclass(frozen=True)
class Model:
    """A job's settings for one model. The forest is large, so it is sent to workers separately."""

    name: str
    """Empty if the job has one model that was given without a name."""
    binding: Binding
    outputs: tuple[Output, ...]
    score: Score
    """The score that the report's statistics describe, even if `score` is not an output."""

    @cached_property
    def columns(self) -> list[str]:
        return [prefix_of(self.name) + name for name in column_names(self.outputs)]

    def view(self, batch: Batch) -> Batch:
        """The batch with only this model's columns, or unchanged if the model has no name."""
        if not self.name:
            return batch
        binding, offset = self.binding, self.binding.others.offset
        names = [binding.vector or binding.names[index] for index in binding.used]
        if offset:
            names.append(offset)
        return replace(batch, columns=batch.columns.select(list(dict.fromkeys(names))))


def joint_columns(identity: Sequence[str], models: Sequence[Model]) -> list[str]:
    """The names of all the columns that are written, in order."""
    return [*identity, *(name for model in models for name in model.columns)]


def joint_request(
    models: Sequence[Model], forests: Sequence[Forest], keep: tuple[str, ...]
) -> Request:
    """Asks once for each column that any model reads."""
    widths = [values_out(forest, model.outputs) for model, forest in zip(models, forests)]
    requests = [request_for(model.binding, keep, sum(widths)) for model in models]
    if len(requests) == 1:
        return requests[0]
    inputs = tuple(dict.fromkeys(name for request in requests for name in request.inputs))
    texts = {name for request in requests for name in set(request.inputs) - request.numbers}
    locate = partial(_locate_all, requests)
    return Request(inputs, frozenset(inputs) - texts, keep, locate, sum(widths))


def _locate_all(requests: Sequence[Request], schema: pa.Schema) -> dict[str, str]:
    located: dict[str, str] = {}
    for request in requests:
        for name, column in request.locate(schema).items():
            if located.setdefault(name, column) != column:
                raise InputError(
                    f"{name!r} is the column {located[name]!r} for one model and {column!r} for "
                    "another; map it with `features` for one of them"
                )
    return located


class JointScorer:
    """Scores a batch with each model. Safe to share between threads."""

    def __init__(self, models: Sequence[Model], scorers: Sequence[Scorer]) -> None:
        self._models, self._scorers = models, scorers
        # Leave models on accelerators out of `SharedSearch`: it runs on the host, and would only
        # slow them.
        keys = [
            {} if s.kind.is_accelerator else _number_keys(m.binding)
            for m, s in zip(models, scorers)
        ]
        self._search = SharedSearch([scorer.forest for scorer in scorers], keys)

    def score(self, batch: Batch) -> list[Scored]:
        """If any model finds a row bad, the row is left out for all of them."""
        models = self._models
        codes: Codes = {} if len(models) > 1 else None
        views = [model.view(batch) for model in models]
        features = [batch_features(m.binding, view, codes) for m, view in zip(models, views)]
        rounded = self._search.rounded([model_features.values for model_features in features])
        results = [
            scorer.score(views[n], features[n], model.binding, model.outputs, rounded[n])
            for n, (model, scorer) in enumerate(zip(models, self._scorers))
        ]
        if not models[0].name:
            return results
        bad = [replace(cells, model=m.name) for m, s in zip(models, results) for cells in s.bad]
        bad_rows = np.concatenate([[], *(cells.rows for cells in bad)]).astype(int)
        good = np.delete(np.arange(batch.rows), bad_rows)
        return [replace(scored, batch=batch, bad=bad, good=good) for scored in results]


def _number_keys(binding: Binding) -> dict[int, Hashable]:
    """A key for each feature that is a column of numbers. Equal keys mean equal values."""
    if binding.is_derived or binding.vector:
        return {}
    rules = binding.rules
    return {
        index: (feature.name, feature.time_unit, rules.precision, rules.missing_value)
        for index, feature in enumerate(binding.features)
        if feature.levels is None and not feature.takes
    }


def joint_table(identity: pa.Table, models: Sequence[Model], results: Sequence[Scored]) -> pa.Table:
    """The good rows: the columns of `identity`, then each model's."""
    table = results[0].table(identity, models[0].outputs)
    if not models[0].name:
        return table
    others = (s.table(identity.select([]), m.outputs) for m, s in zip(models[1:], results[1:]))
    fields, columns = list(table.schema), table.columns
    for other in others:
        fields, columns = [*fields, *other.schema], [*columns, *other.columns]
    names = joint_columns(identity.column_names, models)
    return pa.Table.from_arrays(columns, schema=pa.schema(map(pa.Field.with_name, fields, names)))


def with_joint_quantities(models: Sequence[Model], results: Sequence[Scored]) -> Scored:
    """The first model's result, with the quantities of all models, each with its model's prefix."""
    quantities = {
        prefix_of(model.name) + name: quantity
        for model, scored in zip(models, results)
        for name, quantity in scored.quantities.items()
    }
    return replace(results[0], quantities=quantities)


@dataclass(frozen=True)
class JointVerifier:
    models: Sequence[Model]
    identity: Identity
    verifiers: Sequence[Verifier]
    """One for each model. Only the first checks the identity."""

    @classmethod
    def of(
        cls, models: Sequence[Model], forests: Sequence[Forest], identity: Identity, rate: float
    ) -> "JointVerifier":
        verifiers = [
            Verifier(
                forest,
                model.binding.features,
                identity if number == 0 else None,
                model.outputs,
                rate,
                model.binding.others,
            )
            for number, (model, forest) in enumerate(zip(models, forests))
        ]
        return cls(models, identity, verifiers)

    def warm_up(self) -> None:
        self.verifiers[0].warm_up()

    def check(self, sample: Sample, written: pa.Table, device: str) -> None:
        if not self.models[0].name:
            return self.verifiers[0].check(sample, written, device)
        if written.column_names != joint_columns(self.identity.names, self.models):
            found = ", ".join(written.column_names)
            raise CheckError(f"the output has other columns than it should: {found}")
        for model, verifier in zip(self.models, self.verifiers):
            identity = self.identity.names if verifier.identity else []
            columns = written.select([*identity, *model.columns])
            columns = columns.rename_columns([*identity, *column_names(model.outputs)])
            quantities = {
                name: sample.quantities[key]
                for name in get_args(Quantity)
                if (key := prefix_of(model.name) + name) in sample.quantities
            }
            model_sample = msgspec.structs.replace(sample, quantities=quantities)
            try:
                verifier.check(model_sample, columns, device)
            except CheckError as error:
                raise error.reworded(f"model {model.name!r}: {error}") from None
        return None
