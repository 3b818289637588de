"""`Pipeline`: how the features of one forest or more come from a table's raw columns."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.model import fingerprint
from silvic_ray.model.inputs import Inputs
from silvic_ray.model.pipeline.running import (
    Form,
    Transformed,
    as_fitted,
    in_form,
    is_nullable,
    run_steps,
)
from silvic_ray.model.pipeline.state import digest_of
from silvic_ray.model.pipeline.strands import Strand, opaque

# scikit-learn joins columns into one array, of the narrowest float type that holds them all.
# For each such type, from the widest: the integer types that it holds exactly.
_HELD_BY: dict[Form, tuple[pa.DataType, ...]] = {
    "float32": (pa.bool_(), pa.int8(), pa.uint8(), pa.int16(), pa.uint16()),
    "float16": (pa.bool_(), pa.int8(), pa.uint8()),
}
# About how many 4-byte numbers the steps hold in each row, for each column that they give.
_VALUES_PER_UNTRACED_COLUMN = 4


class Member(NamedTuple):
    """One forest, and the steps that come before it."""

    steps: tuple[Any, ...]
    inputs: Inputs
    """What the forest reads: the steps' outputs, by position."""
    absent: float
    """The value that the forest's library gives to a cell that a sparse matrix leaves out."""


class Section(NamedTuple):
    """Steps that give some of a member's inputs, and can run by themselves."""

    steps: tuple[Any, ...]
    positions: tuple[int, ...]
    """For each column that the steps give, its position among the member's inputs."""
    sources: tuple[int, ...]
    """The pipeline's inputs that the steps read."""
    is_traced: bool
    """Whether its strands say all that the steps do, so the steps need not run on every row."""


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A `Derivation`. The trees' features are those of each member in turn."""

    names: tuple[str, ...] | int
    """The names of the training columns, or their count if the training data was an array."""
    positions: tuple[int, ...]
    """Each input's place among those columns. A named column that no step reads is not an input."""
    forms: tuple[Form, ...]
    """How each input is given to the steps. `forms_for` may change "float64" to a narrower type."""
    read_by_user_code: frozenset[int]
    """The inputs that the user's own code reads. Their integers stay integers."""
    input_groups: tuple[tuple[int, ...], ...]
    """Groups of inputs that scikit-learn converts to one array, and so to one type."""
    members: tuple[Member, ...]
    strands: tuple[tuple[Strand, ...], ...]
    """For each member, a strand for each of its inputs."""
    sections: tuple[tuple[Section, ...], ...]
    """For each member, its steps divided into sections."""

    @cached_property
    def digest(self) -> str:
        digests = [(digest_of(m.steps), fingerprint.INPUTS.digest(m.inputs)) for m in self.members]
        return hashlib.sha256(repr((self.names, digests)).encode()).hexdigest()

    @cached_property
    def sources(self) -> tuple[tuple[int, ...], ...]:
        return tuple(
            opaque(strands[index] for index in member_sources).sources
            for member, strands in zip(self.members, self.strands)
            for member_sources in member.inputs.sources
        )

    @cached_property
    def players(self) -> NDArray[np.int32]:
        players, first_feature = [], 0
        for member in self.members:
            derivation = member.inputs.derivation
            count = len(member.inputs.sources)
            players.append(first_feature + (derivation.players if derivation else np.arange(count)))
            first_feature += count
        return np.concatenate(players).astype(np.int32)

    @cached_property
    def mixtures(self) -> tuple[tuple[int, ...], ...]:
        used = (strands[i] for m, strands in zip(self.members, self.strands) for i in m.inputs.used)
        return tuple(sorted({strand.sources for strand in used if len(strand.sources) > 1}))

    @property
    def values_held(self) -> int:
        untraced = [s for sections in self.sections for s in sections if not s.is_traced]
        untraced_columns = sum(len(section.positions) for section in untraced)
        by_member = [m.inputs.derivation.values_held for m in self.members if m.inputs.derivation]
        return _VALUES_PER_UNTRACED_COLUMN * untraced_columns + sum(by_member)

    def undo(self, feature: int, values: NDArray[np.float64]) -> NDArray[np.float64] | None:
        for member, strands in zip(self.members, self.strands):
            if feature < len(member.inputs.sources):
                return strands[feature].undo(values) if feature < len(strands) else None
            feature -= len(member.inputs.sources)
        raise IndexError(feature)

    def forms_for(self, types: Mapping[int, pa.DataType]) -> tuple[Form, ...]:
        """Each input's form. `types` maps an input's index to the type of its column.

        Scalers compute in the type that they are given, so the form decides a result's last bits.
        """
        types = {i: t.value_type if pa.types.is_dictionary(t) else t for i, t in types.items()}
        narrow: dict[int, Form] = {
            i: form for i, t in types.items() for form in _HELD_BY if t == pa.type_for_alias(form)
        }
        for group in self.input_groups:
            floats = {narrow[i] for i in group if i in narrow and pa.types.is_floating(types[i])}
            for form, integers in _HELD_BY.items():
                if form in floats or "float16" in floats:
                    narrow |= {i: form for i in group if types.get(i) in integers}
        return tuple(
            narrow.get(index, form) if form == "float64" else form
            for index, form in enumerate(self.forms)
        )

    def run(
        self,
        member: Member,
        steps: Sequence[Any],
        columns: Mapping[int, pa.Array | pa.ChunkedArray],
        forms: Sequence[Form],
    ) -> Transformed:
        """Run `steps`, which are the member's or those of one of its sections.

        `columns` maps an input's index to its column.
        """
        try:
            transformed = run_steps(steps, self.as_fitted(columns, forms), member.absent)
        except Exception:  # Many steps refuse pandas' nullable integers, and may raise anything.
            nullable = [
                i for i in self.read_by_user_code & columns.keys() if is_nullable(columns[i])
            ]
            if not nullable:
                raise
            floats = {index: pa.array(in_form(columns[index], "float64")) for index in nullable}
            return self.run(member, steps, {**columns, **floats}, forms)
        return transformed.in_order_of([feature.name for feature in member.inputs.features])

    def as_fitted(
        self, columns: Mapping[int, pa.Array | pa.ChunkedArray], forms: Sequence[Form]
    ) -> Any:
        series = {
            self.positions[i]: in_form(column, forms[i], keeps_type=i in self.read_by_user_code)
            for i, column in columns.items()
        }
        return as_fitted(self.names, series)
