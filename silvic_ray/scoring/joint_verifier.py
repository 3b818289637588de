"""Verify sampled rows of a job's output: its identity columns, then each model's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, get_args

import msgspec
import pyarrow as pa

from silvic_ray.devices.base import Quantity
from silvic_ray.errors import CheckError
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.identity import Identity
from silvic_ray.scoring.models import Model, joint_columns, naming_model
from silvic_ray.scoring.outputs import column_names
from silvic_ray.scoring.verifier import Verifier, wrong_row
from silvic_ray.verify.compare import first_changed_value
from silvic_ray.verify.sample import Sample


@dataclass(frozen=True)
class JointVerifier:
    models: Sequence[Model]
    identity: Identity
    verifiers: Sequence[Verifier]
    """One for each of `models`."""

    @classmethod
    def of(
        cls, models: Sequence[Model], forests: Sequence[Forest], identity: Identity, rate: float
    ) -> Self:
        verifiers = [
            Verifier(forest, model.binding.features, model.outputs, rate, model.binding.others)
            for model, forest in zip(models, forests)
        ]
        return cls(models, identity, verifiers)

    def warm_up(self) -> None:
        self.verifiers[0].warm_up()

    def check(self, sample: Sample, written: pa.Table, device: str) -> None:
        """Raise CheckError unless `written` has the right columns, and its sampled rows match."""
        self._check_schema(written.schema)
        self._check_identity(sample, written, device)
        for model, verifier in zip(self.models, self.verifiers):
            columns = written.select(model.columns).rename_columns(column_names(model.outputs))
            try:
                verifier.check(_with_own_quantities(sample, model), columns, device)
            except CheckError as error:
                raise naming_model(error, model.name) from None

    def _check_schema(self, schema: pa.Schema) -> None:
        identity = self.identity.names
        types = [field.type for model in self.models for field in model.fields]
        has_names = schema.names == joint_columns(identity, self.models)
        if not has_names or schema.types[len(identity) :] != types:
            found = ", ".join(f"{field.name} ({field.type})" for field in schema)
            raise CheckError(f"the output has other columns than it should: {found}")

    def _check_identity(self, sample: Sample, written: pa.Table, device: str) -> None:
        if not (names := self.identity.names):
            return
        found, expected = sample.rows_of(written.select(names)), self.identity.of_sample(sample)
        for name in names:
            if difference := first_changed_value(found[name], expected[name]):
                raise wrong_row(sample, device, name, f"the written column {name!r}", difference)


def _with_own_quantities(sample: Sample, model: Model) -> Sample:
    """The sample with only this model's quantities, named without its prefix."""
    quantities = {
        name: sample.quantities[model.prefix + name]
        for name in get_args(Quantity)
        if model.prefix + name in sample.quantities
    }
    return msgspec.structs.replace(sample, quantities=quantities)
