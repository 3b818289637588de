"""Build a `Pipeline` from fitted steps: find its inputs, its strands and its sections."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from silvic_ray.model.features import Feature, InputRules
from silvic_ray.model.inputs import Inputs
from silvic_ray.model.pipeline.derivation import Member, Pipeline, Section
from silvic_ray.model.pipeline.running import Form, SparseResult
from silvic_ray.model.pipeline.strands import Strand, opaque
from silvic_ray.model.pipeline.tracing import Tracer, branches, sklearn_name


def pipeline_inputs(members: Sequence[Member], names: tuple[str, ...] | int) -> Inputs:
    """The pipeline's inputs, found by tracing the members' steps.

    `names` are the names of the training columns, or their count if the training data was an array.
    """
    is_array = isinstance(names, int)
    labels = [f"x{i}" for i in range(names)] if isinstance(names, int) else names
    groups = [group for member in members for group in _groups(member.steps, len(labels))]
    used_positions = sorted({position for group in groups for position in group})
    # An array's columns are matched by position, so even the unused ones count as inputs.
    positions = range(len(labels)) if is_array else used_positions
    index_of = {position: index for index, position in enumerate(positions)}
    used = tuple(index_of[position] for position in used_positions)
    input_groups = tuple(tuple(index_of[position] for position in group) for group in groups)

    tracer = Tracer()
    start = [Strand((index_of[p],)) if p in index_of else opaque([]) for p in range(len(labels))]
    traced = [_trace(tracer, member, start) for member in members]
    features = _features([labels[p] for p in positions], tracer, members, traced)
    strands_by_member = tuple(
        tuple(
            _checked(strand, fed, features) for strand, fed in zip(strands, member.inputs.features)
        )
        for member, strands in zip(members, traced)
    )
    pipeline = Pipeline(
        names=names,
        positions=tuple(positions),
        forms=tuple(_form(f, i in tracer.null_is_none) for i, f in enumerate(features)),
        read_by_user_code=frozenset(tracer.read_by_user_code),
        input_groups=(used,) if is_array else input_groups,
        members=tuple(members),
        strands=strands_by_member,
        sections=tuple(
            _sections(member, strands, used, index_of)
            for member, strands in zip(members, strands_by_member)
        ),
    )
    return Inputs(features, used, InputRules(), named=not is_array, derivation=pipeline)


def _groups(steps: Sequence[Any], count: int) -> list[list[int]]:
    """The positions of the columns that the first step reads, in one list for each branch."""
    if steps and sklearn_name(steps[0]) == "ColumnTransformer":
        return [positions for _, _, positions in branches(steps[0])]
    return [list(range(count))]


def _trace(tracer: Tracer, member: Member, start: list[Strand]) -> list[Strand]:
    """The strands of the member's inputs.

    If the forest stores levels for an input, looking them up is traced as one more encoder.
    """
    strands = tracer.trace(member.steps, start, len(member.inputs.features))
    return [
        strand
        if fed.levels is None
        else tracer.encoded(strand, fed.levels, bool(fed.null_is_level))
        for strand, fed in zip(strands, member.inputs.features)
    ]


def _features(
    names: Sequence[str], tracer: Tracer, members: Sequence[Member], traced: Sequence[list[Strand]]
) -> tuple[Feature, ...]:
    """The pipeline's inputs, each in the form that the steps and the forests need."""
    hashed: dict[int, Feature] = {}
    numbers: set[int] = set()
    for member, strands in zip(members, traced):
        for strand, fed in zip(strands, member.inputs.features):
            if strand.state not in ("raw", "scaled"):
                continue
            if fed.takes == "hashed":
                hashed[strand.sources[0]] = fed
            else:
                numbers.update(strand.sources)

    def feature(index: int, name: str) -> Feature:
        if levels := tracer.levels.get(index):
            return Feature(name, categorical=True, levels=tuple(levels), null_is_level=True)
        if index in hashed:
            return replace(hashed[index], name=name)
        # An encoded input has no levels if, say, all its training values were missing. Its type is
        # then unknown.
        is_unknown = index in tracer.unknown or index in tracer.levels
        return Feature(name, takes="any" if is_unknown and index not in numbers else None)

    return tuple(
        replace(
            feature(index, name), reaches_code=True if index in tracer.read_by_user_code else None
        )
        for index, name in enumerate(names)
    )


def _checked(strand: Strand, fed: Feature, features: Sequence[Feature]) -> Strand:
    """The strand, or an opaque one if its source column is not read in the form that it needs.

    Each column is read in only one form, such as numbers, levels or hashes. `features` gives each
    column's form. `fed` is the feature of the member's forest that the strand ends in.
    """
    if strand.state == "opaque":
        return strand
    source = features[strand.sources[0]]
    if strand.state in ("encoded", "flag") and source.levels:
        return strand._replace(state="encoded")
    is_number = source.is_number and fed.is_number and strand.state != "encoded"
    is_hash = source.takes == fed.takes == "hashed" and strand.state == "raw"
    return strand if is_number or is_hash else opaque([strand])


def _form(feature: Feature, null_is_none: bool) -> Form:
    if null_is_none:
        return "objects_with_none"
    if feature.takes == "any":
        return "as_it_is"
    levels = feature.levels or ()
    # float64 holds every integer below 2**53 exactly.
    fits_floats = all(not isinstance(level, str) and abs(level) < 2**53 for level in levels)
    return "float64" if fits_floats and not feature.takes else "objects"


def _sections(
    member: Member, strands: Sequence[Strand], used: tuple[int, ...], index_of: Mapping[int, int]
) -> tuple[Section, ...]:
    """Divide the member's steps into sections.

    If its only step is a ColumnTransformer, the fully traced branches make one section and the
    other branches another. Otherwise all the steps make one section.
    """
    strand_is_traced = [strand.state != "opaque" for strand in strands]
    if [sklearn_name(step) for step in member.steps] != ["ColumnTransformer"]:
        return (Section(member.steps, tuple(range(len(strands))), used, all(strand_is_traced)),)
    (transformer,) = member.steps
    outputs_of = {
        name: range(len(strands))[place] for name, place in transformer.output_indices_.items()
    }
    sections = []
    for is_traced in (True, False):
        chosen = {
            name: positions
            for name, _, positions in branches(transformer)
            if all(strand_is_traced[output] for output in outputs_of[name]) == is_traced
        }
        outputs = tuple(output for name in chosen for output in outputs_of[name])
        if outputs:
            sources = sorted({index_of[p] for positions in chosen.values() for p in positions})
            step = _only_branches(transformer, chosen)
            sections.append(Section((step,), outputs, tuple(sources), is_traced))
    return tuple(sections)


def _only_branches(transformer: Any, names: Collection[str]) -> Any:
    """A copy of a ColumnTransformer that keeps only the branches in `names`."""
    narrowed = copy(transformer)
    narrowed.transformers_ = []
    for name, step, columns in transformer.transformers_:
        if name not in names:
            step = "drop"
        elif transformer.sparse_output_:
            # Sparse output needs at least one sparse branch, and we may have dropped them all.
            step = SparseResult(step)
        narrowed.transformers_.append((name, step, columns))
    return narrowed
