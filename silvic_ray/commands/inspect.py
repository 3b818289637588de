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


def _some(levels: Sequence[Level]) -> str:
    return words.listed([words.short(repr(level), 30) for level in levels], 5)


def _expected(forest: Forest, feature: Feature) -> tuple[str, str]:
    """The type of column that a feature takes, and what the model knows of its values."""
    if feature.takes == "any":
        return "any", "given to the pipeline's steps as it is"
    if feature.takes == "hashed":
        seen = f"{len(feature.known_codes):,} seen in training" if feature.known_codes else ""
        return "category (text or integer)", seen
    if feature.levels:
        kinds = " or ".join(sorted(level_kinds(feature.levels)))
        return f"category ({kinds})", _some(feature.levels)
    if feature.categorical and forest.unpaired_levels:
        return "category", "values of a list below, or else integer codes"
    if feature.categorical:
        return "category (integer code)", _some(feature.known_codes or ())
    if feature.trained_range:
        return "number", "trained on {} to {}".format(*map(words.number, feature.trained_range))
    return "number", ""


def _steps(inputs: Inputs) -> str:
    if not isinstance(pipeline := inputs.derivation, Pipeline):
        return ""
    names = ", ".join(type(step).__name__ for step in pipeline.members[0].steps)
    slow = {i for own in pipeline.sections for s in own if not s.is_traced for i in s.sources}
    columns = words.listed([words.printable(inputs.features[i].name) for i in sorted(slow)], 5)
    return names and f"{names}; " + (
        f"they run on {columns}" if slow else "all folded into reading"
    )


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
    missing = inputs.rules.missing_value
    unnamed = "" if inputs.named else "; they have no names, so list their columns with --features"
    facts = {
        "format": forest.format,
        "objective": f"{words.printable(forest.objective)} (link: {forest.link.function})",
        "size": size,
        "outputs": f"{forest.output_count:,}",
        "base score": words.listed([words.number(base) for base in forest.base.tolist()], 5),
        "classes": _some(forest.classes or ()),
        "features": f"{len(inputs.features):,} ({len(used):,} used), "
        f"compared as {forest.rules.precision}{unnamed}",
        "derived": f"{len(forest.used_features):,} features" if inputs.derivation else "",
        "steps": _steps(inputs),
        "offset": words.printable(forest.offset_column or ""),
        "missing": "not allowed"
        if inputs.rules.refuses_missing
        else "null or NaN" + (f" or {missing:g}" if missing is not None else ""),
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
        [fact for fact in facts.items() if fact[1]],
        [("DEVICE", "TAKES THIS MODEL"), *((k, _takes(k, forest)) for k in devices.KINDS)],
        [("FEATURE", "USED", "TYPE", "VALUES"), *features],
    ]
    if forest.unpaired_levels:
        lists = [(str(n), _some(levels)) for n, levels in enumerate(forest.unpaired_levels, 1)]
        tables.append([("LIST", "CATEGORIES, STORED IN COLUMN ORDER WITHOUT NAMES"), *lists])
    return "\n\n".join(map(words.table, tables))
