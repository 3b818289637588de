"""Read scikit-learn's pipelines, searches, calibrated classifiers and tuned thresholds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from silvic_ray.errors import ModelError
from silvic_ray.model import fingerprint
from silvic_ray.model.features import InputRules, python_levels
from silvic_ray.model.forest import Forest
from silvic_ray.model.inputs import Inputs
from silvic_ray.model.joining import side_by_side
from silvic_ray.model.links import UNKNOWN, Link, Threshold
from silvic_ray.model.pipeline.calibration import Calibrators
from silvic_ray.model.pipeline.derivation import Member, Pipeline, pipeline_inputs
from silvic_ray.model.pipeline.state import refuse_untrusted
from silvic_ray.model.pipeline.tracing import flattened, own_name


class _Peeled(NamedTuple):
    steps: tuple[Any, ...]
    core: Any
    threshold: Any
    """The classifier that sets a threshold, if there is one."""


def read_composite(model: Any, read_core: Callable[[Any], Forest], is_trusted: bool) -> Forest:
    """Read `model`, whether or not it is wrapped. `read_core` reads a bare estimator or booster."""
    steps, core, threshold = _peeled(model)
    is_calibrated = own_name(core) == "CalibratedClassifierCV"
    inner = [_Peeled((), core, None)]
    if is_calibrated:
        calibrated = _fitted(core, "calibrated_classifiers_")
        inner = [_peeled(member.estimator) for member in calibrated]
    if not is_trusted:
        refuse_untrusted([steps, [own.steps for own in inner]])
        refuse_untrusted([member.calibrators for member in calibrated] if is_calibrated else [])
    forests = [read_core(own.core) for own in inner]
    if is_calibrated:
        forests = [forest.up_to_best_round() for forest in forests]

    # Members share their features if they read the same columns in the same way.
    is_alike = len({_reading(forest) for forest in forests}) == 1
    shares = is_alike and not any(own.steps for own in inner)
    if shares and not steps:
        forest = side_by_side(forests, shares_features=True)
    else:
        forest = side_by_side(forests, shares)
        feeding = [(inner[0], forest)] if shares else zip(inner, forests)
        members = [_member((*steps, *own.steps), one) for own, one in feeding]
        forest = _behind(forest, members, _fitted_on(members[0], model))
    if is_calibrated:
        forest = _calibrated(forest, forests, core, inner[0].core)
    return forest if threshold is None else _with_threshold(forest, threshold)


def with_column_names(forest: Forest, names: Sequence[str]) -> Forest:
    """Name the columns of a pipeline whose first step records none. Other forests are unchanged."""
    pipeline = forest.inputs.derivation
    if forest.inputs.features or not isinstance(pipeline, Pipeline):
        return forest
    return _behind(forest, pipeline.members, tuple(names))


def _fitted(model: Any, attribute: str) -> Any:
    if not hasattr(model, attribute):
        raise ModelError(f"its {type(model).__name__} is not fitted; train it first")
    return getattr(model, attribute)


def _peeled(model: Any) -> _Peeled:
    steps, threshold = [], None
    while name := own_name(model):
        if name.endswith("SearchCV"):
            model = _fitted(model, "best_estimator_")
        elif name == "Pipeline":
            *first, model = (step for _, step in model.steps)
            steps += first
        elif name in ("FixedThresholdClassifier", "TunedThresholdClassifierCV"):
            threshold, model = threshold or model, getattr(model, "estimator_", model.estimator)
        elif name == "FrozenEstimator":
            model = model.estimator
        else:
            break
    return _Peeled(tuple(steps), model, threshold)


def _reading(forest: Forest) -> object:
    if forest.derived_from:
        return fingerprint.INPUTS.digest(forest.derived_from)
    return tuple((f.name, f.levels, f.null_is_level) for f in forest.features), (
        forest.unpaired_levels
    )


def _member(steps: Sequence[Any], forest: Forest) -> Member:
    inputs, lists = forest.inputs, forest.unpaired_levels
    if lists:
        # The wrapper makes a categorical feature of each column of pandas' category type.
        if len(lists) != sum(feature.categorical for feature in inputs.features):
            raise ModelError(
                f"LightGBM stores {len(lists)} category lists without their columns' names, and "
                "they are not one for each categorical feature; encode the categories in a step"
            )
        levels = iter(lists)
        paired = (replace(f, levels=next(levels)) if f.categorical else f for f in inputs.features)
        inputs = replace(inputs, features=tuple(paired), unpaired_levels=())
    return Member(tuple(steps), inputs, np.nan if forest.format == "XGBoost" else 0.0)


def _fitted_on(member: Member, model: Any) -> tuple[str, ...] | int:
    """The names of the columns that the member was fitted on, or else how many there were.

    0 if its first step records neither.
    """
    first = next((step for step in member.steps if not isinstance(step, str | None)), None)
    if first is None:
        features = member.inputs.features
        names = getattr(model, "feature_names_in_", [feature.name for feature in features])
        return tuple(map(str, names)) if member.inputs.named else len(features)
    names = getattr(first, "feature_names_in_", None)
    return getattr(first, "n_features_in_", 0) if names is None else tuple(map(str, names))


def _behind(forest: Forest, members: Sequence[Member], names: tuple[str, ...] | int) -> Forest:
    members = [member._replace(steps=tuple(flattened(member.steps))) for member in members]
    if names:
        inputs = pipeline_inputs(members, names)
    else:
        waiting = Pipeline((), (), (), frozenset(), (), tuple(members), (), ())
        inputs = Inputs((), (), InputRules(), named=False, derivation=waiting)
    return replace(forest, derived_from=inputs, unpaired_levels=())


def _calibrated(forest: Forest, members: Sequence[Forest], model: Any, core: Any) -> Forest:
    classes = python_levels(model.classes_, "its class labels")
    if any(len(m.classes or ()) != len(classes) or m.link.function == UNKNOWN for m in members):
        raise ModelError(
            "one of the classifiers that it calibrates does not give a probability for every "
            "class; train with a built-in objective, and with every class in every fold"
        )
    has_decisions: bool | None = hasattr(core, "decision_function")
    if isinstance(core, dict) and forest.format == "LightGBM":
        has_decisions = None
    calibration = Calibrators.of(model, members, has_decisions)
    link = Link(f"calibrated, {model.method}", divisor=forest.link.divisor, calibration=calibration)
    link(forest.base[None, :])  # Raises now if it cannot run.
    return replace(forest, link=link, classes=classes)


def _with_threshold(forest: Forest, model: Any) -> Forest:
    if len(classes := forest.classes or ()) != 2:
        raise ModelError("it sets a threshold, but not between two classes")
    methods = model.response_method
    of_raw_score = (methods if isinstance(methods, str) else methods[0]) == "decision_function"
    if own_name(model) == "FixedThresholdClassifier":
        label, least = model.pos_label, model.threshold
        least = (0.0 if of_raw_score else 0.5) if least == "auto" else least
    else:
        least, label = _fitted(model, "best_threshold_"), model._curve_scorer._get_pos_label()
    positive = 1 if label is None else classes.index(label)
    return replace(forest, class_threshold=Threshold(positive, float(least), of_raw_score))
