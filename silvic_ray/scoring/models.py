"""The models of one job. They share each batch, and write their columns side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa

from silvic_ray.columns.batches import request_for
from silvic_ray.columns.binding import Binding
from silvic_ray.errors import InputError, SilvicError
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.outputs import Output, values_out
from silvic_ray.scoring.outputs.scores import Score
from silvic_ray.sources.base import Batch, Request


def prefix_of(name: str) -> str:
    """What the columns of a model with this name start with."""
    return f"{name}_" if name else ""


def naming_model(error: SilvicError, name: str) -> SilvicError:
    """The error, with the name of the model that caused it, if that model has a name."""
    return error.reworded(f"model {name!r}: {error}") if name else error


@dataclass(frozen=True)
class Model:
    """A job's settings for one model. The forest is large, so it is sent to workers separately."""

    name: str
    """Empty if the job has one model that was given without a name."""
    binding: Binding
    outputs: tuple[Output, ...]
    score: Score
    """The score that the report's statistics describe, even if `score` is not an output."""

    @property
    def prefix(self) -> str:
        return prefix_of(self.name)

    @cached_property
    def fields(self) -> list[pa.Field]:
        """The columns that it writes, each named with the prefix."""
        fields = (field for output in self.outputs for field in output.fields)
        return [field.with_name(self.prefix + field.name) for field in fields]

    @cached_property
    def columns(self) -> list[str]:
        return [field.name for field in self.fields]

    def view(self, batch: Batch) -> Batch:
        """The batch with only the columns that this model reads."""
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
