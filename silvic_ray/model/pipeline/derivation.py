"""`Pipeline`: how the features of one forest or more come from a table's raw columns."""

import hashlib
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.model import fingerprint
from silvic_ray.model.features import Feature, InputRules
from silvic_ray.model.inputs import Inputs
from silvic_ray.model.pipeline.lanes import Lane, opaque
from silvic_ray.model.pipeline.running import (
    Form,
    SparseResult,
    Transformed,
    as_fitted,
    in_form,
    is_nullable,
    run_steps,
)
from silvic_ray.model.pipeline.state import digest_of
from silvic_ray.model.pipeline.tracing import Tracer, branches, own_name

_NARROW_FLOATS = (pa.float16(), pa.float32())
# Beside a float32 column, scikit-learn makes these float32 too. Otherwise it makes them float64.
_SMALL_INTEGERS = (pa.bool_(), pa.int8(), pa.uint8(), pa.int16(), pa.uint16())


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
    """The member's input for each column that the steps give."""
    sources: tuple[int, ...]
    """The pipeline's inputs that the steps read."""
    is_traced: bool
    """Whether its lanes say all that the steps do, so that the steps need not run on every row."""


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A `Derivation`. The trees' features are those of each member in turn."""

    names: tuple[str, ...] | int
    """The columns that it was fitted on, or their number if that was an array."""
    positions: tuple[int, ...]
    """Each input's place among those columns. A named column that no step reads is not an input."""
    forms: tuple[Form, ...]
    """How each input is given to the steps. `forms_for` may change "float64" to "float32"."""
    reach_code: frozenset[int]
    """The inputs that the user's own code reads. Their integers stay integers."""
    blocks: tuple[tuple[int, ...], ...]
    """Groups of inputs that scikit-learn converts to one array, and so to one type."""
    members: tuple[Member, ...]
    lanes: tuple[tuple[Lane, ...], ...]
    """For each member, a lane for each of its inputs."""
    sections: tuple[tuple[Section, ...], ...]
    """For each member, its steps divided into sections."""

    @cached_property
    def digest(self) -> str:
        own = [(digest_of(m.steps), fingerprint.INPUTS.digest(m.inputs)) for m in self.members]
        return hashlib.sha256(repr((self.names, own)).encode()).hexdigest()

    @cached_property
    def sources(self) -> tuple[tuple[int, ...], ...]:
        return tuple(
            opaque(lanes[index] for index in inner).sources
            for member, lanes in zip(self.members, self.lanes)
            for inner in member.inputs.sources
        )

    @cached_property
    def players(self) -> NDArray[np.int32]:
        players, first = [], 0
        for member in self.members:
            inner, count = member.inputs.derivation, len(member.inputs.sources)
            players.append(first + (inner.players if inner else np.arange(count)))
            first += count
        return np.concatenate(players).astype(np.int32)

    @cached_property
    def mixtures(self) -> tuple[tuple[int, ...], ...]:
        used = (lanes[i] for m, lanes in zip(self.members, self.lanes) for i in m.inputs.used)
        return tuple(sorted({lane.sources for lane in used if len(lane.sources) > 1}))

    @property
    def values_held(self) -> int:
        own = [s for sections in self.sections for s in sections if not s.is_traced]
        inner = [m.inputs.derivation.values_held for m in self.members if m.inputs.derivation]
        return 4 * sum(len(section.positions) for section in own) + sum(inner)

    def undo(self, feature: int, values: NDArray[np.float64]) -> NDArray[np.float64] | None:
        for member, lanes in zip(self.members, self.lanes):
            if feature < len(member.inputs.sources):
                return lanes[feature].undo(values) if feature < len(lanes) else None
            feature -= len(member.inputs.sources)
        raise IndexError(feature)

    def forms_for(self, types: Mapping[int, pa.DataType]) -> tuple[Form, ...]:
        """How columns of these types, by input, are given to the steps.

        Scalers compute in the type that they are given, so this decides their last bits.
        """
        plain = {i: t.value_type if pa.types.is_dictionary(t) else t for i, t in types.items()}
        narrow = {index for index, data_type in plain.items() if data_type in _NARROW_FLOATS}
        beside = {i for block in self.blocks if narrow.intersection(block) for i in block}
        narrow.update(index for index in beside if plain.get(index) in _SMALL_INTEGERS)
        return tuple(
            "float32" if form == "float64" and index in narrow else form
            for index, form in enumerate(self.forms)
        )

    def run(
        self,
        member: Member,
        steps: Sequence[Any],
        columns: Mapping[int, pa.Array | pa.ChunkedArray],
        forms: Sequence[Form],
    ) -> Transformed:
        """`steps` are the member's, or those of one of its sections. `columns` are by input."""
        try:
            transformed = run_steps(steps, self.as_fitted(columns, forms), member.absent)
        except Exception:  # Many steps refuse pandas' nullable integers, and may raise anything.
            own = [i for i in self.reach_code & columns.keys() if is_nullable(columns[i])]
            if not own:
                raise
            floats = {index: pa.array(in_form(columns[index], "float64")) for index in own}
            return self.run(member, steps, {**columns, **floats}, forms)
        return transformed.in_order_of([feature.name for feature in member.inputs.features])

    def as_fitted(
        self, columns: Mapping[int, pa.Array | pa.ChunkedArray], forms: Sequence[Form]
    ) -> Any:
        series = {
            self.positions[i]: in_form(column, forms[i], keeps_type=i in self.reach_code)
            for i, column in columns.items()
        }
        return as_fitted(self.names, series)


def pipeline_inputs(members: Sequence[Member], names: tuple[str, ...] | int) -> Inputs:
    """Trace the members' steps, which were all fitted on `names`."""
    labels = [f"x{i}" for i in range(names)] if isinstance(names, int) else names
    reads = [_blocks(member.steps, len(labels)) for member in members]
    used_positions = sorted({position for own in reads for block in own for position in block})
    # An array needs all its columns, as they are matched by position.
    positions = range(names) if isinstance(names, int) else used_positions
    index_of = {position: index for index, position in enumerate(positions)}
    start = [Lane((index_of[p],)) if p in index_of else opaque([]) for p in range(len(labels))]
    used = tuple(index_of[position] for position in used_positions)

    tracer = Tracer()
    traced = [_trace(tracer, member, start) for member in members]
    features = _features([labels[p] for p in positions], tracer, members, traced)
    lanes = tuple(
        tuple(map(_checked, own, member.inputs.features, [features] * len(own)))
        for member, own in zip(members, traced)
    )
    blocks = [tuple(index_of[p] for p in block) for own in reads for block in own]
    pipeline = Pipeline(
        names=names,
        positions=tuple(positions),
        forms=tuple(_form(f, i in tracer.null_is_none) for i, f in enumerate(features)),
        reach_code=frozenset(tracer.reach_code),
        blocks=(used,) if isinstance(names, int) else tuple(blocks),
        members=tuple(members),
        lanes=lanes,
        sections=tuple(_sections(m, own, used, index_of) for m, own in zip(members, lanes)),
    )
    return Inputs(features, used, InputRules(), not isinstance(names, int), derivation=pipeline)


def _blocks(steps: Sequence[Any], count: int) -> list[list[int]]:
    if steps and own_name(steps[0]) == "ColumnTransformer":
        return [positions for _, _, positions in branches(steps[0])]
    return [list(range(count))]


def _trace(tracer: Tracer, member: Member, start: list[Lane]) -> list[Lane]:
    """The lanes of the member's inputs.

    If the forest stores levels for an input, looking them up is traced as one more encoder.
    """
    lanes = tracer.trace(member.steps, start, len(member.inputs.features))
    return [
        lane
        if inner.levels is None
        else tracer.encoded(lane, inner.levels, bool(inner.null_is_level))
        for lane, inner in zip(lanes, member.inputs.features)
    ]


def _features(
    names: Sequence[str], tracer: Tracer, members: Sequence[Member], traced: Sequence[list[Lane]]
) -> tuple[Feature, ...]:
    hashed: dict[int, Feature] = {}
    numbers: set[int] = set()
    for member, lanes in zip(members, traced):
        for lane, inner in zip(lanes, member.inputs.features):
            if lane.state in ("raw", "scaled") and inner.takes == "hashed":
                hashed[lane.sources[0]] = inner
            elif lane.state in ("raw", "scaled"):
                numbers.update(lane.sources)

    def feature(index: int, name: str) -> Feature:
        if levels := tracer.levels.get(index):
            return Feature(name, categorical=True, levels=tuple(levels), null_is_level=True)
        if index in hashed:
            return replace(hashed[index], name=name)
        # An encoder that met no value in training has no levels to say what type it takes.
        is_unknown = index in tracer.unknown or index in tracer.levels
        return Feature(name, takes="any" if is_unknown and index not in numbers else None)

    return tuple(
        replace(feature(index, name), reaches_code=True if index in tracer.reach_code else None)
        for index, name in enumerate(names)
    )


def _checked(lane: Lane, inner: Feature, features: Sequence[Feature]) -> Lane:
    """The lane, made opaque if it needs its input in a different form from the one that is read.

    Each input is read in only one form, such as numbers, levels or hashes.
    """
    if lane.state == "opaque":
        return lane
    source = features[lane.sources[0]]
    if lane.state in ("encoded", "flag") and source.levels:
        return lane._replace(state="encoded")
    is_number = source.is_number and inner.is_number and lane.state != "encoded"
    is_hash = source.takes == inner.takes == "hashed" and lane.state == "raw"
    return lane if is_number or is_hash else opaque([lane])


def _form(feature: Feature, null_is_none: bool) -> Form:
    if null_is_none:
        return "objects_with_none"
    if feature.takes == "any":
        return "as_it_is"
    levels = feature.levels or ()
    fits_floats = all(not isinstance(level, str) and abs(level) < 2**53 for level in levels)
    return "float64" if fits_floats and not feature.takes else "objects"


def _sections(
    member: Member, lanes: Sequence[Lane], used: tuple[int, ...], index_of: Mapping[int, int]
) -> tuple[Section, ...]:
    """Divide the member's steps into sections.

    If its only step is a ColumnTransformer, the fully traced branches make one section and the
    other branches another. Otherwise all the steps make one section.
    """
    is_traced = [lane.state != "opaque" for lane in lanes]
    if [*map(own_name, member.steps)] != ["ColumnTransformer"]:
        return (Section(member.steps, tuple(range(len(lanes))), used, all(is_traced)),)
    whole, sections = member.steps[0], []
    # A ColumnTransformer with sparse output needs at least one sparse branch. That branch may be
    # in the other section, so the branches' results are made sparse.
    wrap: Any = SparseResult if whole.sparse_output_ else lambda step: step
    places = {name: range(len(lanes))[place] for name, place in whole.output_indices_.items()}
    for kind in (True, False):
        chosen = {
            name: positions
            for name, _, positions in branches(whole)
            if all(is_traced[at] for at in places[name]) == kind
        }
        some = copy(whole)
        some.transformers_ = [
            (name, wrap(step) if name in chosen else "drop", columns)
            for name, step, columns in whole.transformers_
        ]
        sources = sorted({index_of[at] for positions in chosen.values() for at in positions})
        outputs = tuple(at for name in chosen for at in places[name])
        sections += [Section((some,), outputs, tuple(sources), kind)] if outputs else []
    return tuple(sections)
