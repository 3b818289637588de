"""`silvic-ray inspect`: describe a model, and the devices that could score it."""

from collections.abc import Sequence

import numpy as np

from silvic_ray import devices
from silvic_ray.columns.pairing import level_kinds
from silvic_ray.errors import ModelError
from silvic_ray.model.forest import Feature, Forest, Level
from silvic_ray.model.inputs import Inputs
from silvic_ray.model.pipeline.derivation import Pipeline
from silvic_ray.report import words

_MOST_LISTED = 5
_LONGEST_LEVEL = 30


def _list_levels(levels: Sequence[Level]) -> str:
    return words.listed(
        [words.short(repr(level), _LONGEST_LEVEL) for level in levels], _MOST_LISTED
    )


def _expected(forest: Forest, feature: Feature) -> tuple[str, str]:
    """The type of column that a feature takes, and what the model knows of its values."""
    if feature.takes == "any":
        return "any", "given to the pipeline's steps as it is"
    if feature.takes == "hashed":
        seen = f"{len(feature.known_codes):,} seen in training" if feature.known_codes else ""
        return "category (text or integer)", seen
    if feature.levels:
        kinds = " or ".join(sorted(level_kinds(feature.levels)))
        return f"category ({kinds})", _list_levels(feature.levels)
    if feature.categorical and forest.unpaired_levels:
        return "category", "values of a list below, or else integer codes"
    if feature.categorical:
        return "category (integer code)", _list_levels(feature.known_codes or ())
    if feature.trained_range:
        return "number", "trained on {} to {}".format(*map(words.number, feature.trained_range))
    return "number", ""


def _steps(inputs: Inputs) -> str:
    if not isinstance(pipeline := inputs.derivation, Pipeline):
        return ""
    names = ", ".join(type(step).__name__ for step in pipeline.members[0].steps)
    if not names:
        return ""
    sections = [section for member in pipeline.sections for section in member]
    not_folded = {i for section in sections if not section.is_traced for i in section.sources}
    if not not_folded:
        return f"{names}; all folded into reading"
    columns = [words.printable(inputs.features[i].name) for i in sorted(not_folded)]
    return f"{names}; they run on {words.listed(columns, _MOST_LISTED)}"


def _missing(inputs: Inputs) -> str:
    if inputs.rules.refuses_missing:
        return "not allowed"
    value = inputs.rules.missing_value
    return "null or NaN" if value is None else f"null or NaN or {value:g}"


def _takes(kind: str, forest: Forest) -> str:
    try:
        devices.backend(kind).check(forest)
    except ModelError as error:
        return f"no: {error}"
    return "yes"


def describe_model(forest: Forest) -> str:
    inputs = forest.inputs
    used = set(inputs.used)
    size = (
        f"{words.count(forest.tree_count, 'tree')} in {words.count(forest.round_count, 'round')}; "
        f"{len(forest.leaf_values):,} leaves, at most {np.diff(forest.leaf_starts).max():,} "
        f"a tree; depth at most {forest.leaf_depths.max()}"
    )
    unnamed = "" if inputs.named else "; they have no names, so list their columns with --features"
    facts = {
        "format": forest.format,
        "objective": f"{words.printable(forest.objective)} (link: {forest.link.function})",
        "size": size,
        "outputs": f"{forest.output_count:,}",
        "base score": words.listed(
            [words.number(base) for base in forest.base.tolist()], _MOST_LISTED
        ),
        "classes": _list_levels(forest.classes or ()),
        "features": f"{len(inputs.features):,} ({len(used):,} used), "
        f"compared as {forest.rules.precision}{unnamed}",
        "derived": f"{len(forest.used_features):,} features" if inputs.derivation else "",
        "steps": _steps(inputs),
        "offset": words.printable(forest.offset_column or ""),
        "missing": _missing(inputs),
        "fingerprint": forest.fingerprint,
    }
    features = [
        (
            words.printable(feature.name),
            "yes" if index in used else "no",
            *_expected(forest, feature),
        )
        for index, feature in enumerate(inputs.features)
    ]
    tables: list[Sequence[Sequence[str]]] = [
        [(label, text) for label, text in facts.items() if text],
        [("DEVICE", "TAKES THIS MODEL"), *((k, _takes(k, forest)) for k in devices.KINDS)],
        [("FEATURE", "USED", "TYPE", "VALUES"), *features],
    ]
    if forest.unpaired_levels:
        lists = [
            (str(n), _list_levels(levels)) for n, levels in enumerate(forest.unpaired_levels, 1)
        ]
        tables.append([("LIST", "CATEGORIES, STORED IN COLUMN ORDER WITHOUT NAMES"), *lists])
    return "\n\n".join(map(words.table, tables))
