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
from silvic_ray.model.pipeline.building import pipeline_inputs
from silvic_ray.model.pipeline.calibration import Calibrators
from silvic_ray.model.pipeline.derivation import Member, Pipeline
from silvic_ray.model.pipeline.state import refuse_untrusted
from silvic_ray.model.pipeline.tracing import flattened, sklearn_name


class _Unwrapped(NamedTuple):
    steps: tuple[Any, ...]
    """The steps of all the pipelines around `core`, in order."""
    core: Any
    """A bare estimator or booster, or a calibrated classifier."""
    threshold: Any
    """The classifier that sets a threshold, if there is one."""


def read_composite(model: Any, read_core: Callable[[Any], Forest], is_trusted: bool) -> Forest:
    """Read `model`, whether or not it is wrapped. `read_core` reads a bare estimator or booster."""
    steps, core, threshold = _unwrapped(model)
    is_calibrated = sklearn_name(core) == "CalibratedClassifierCV"
    if is_calibrated:
        classifiers = _fitted(core, "calibrated_classifiers_")
        estimators = [_unwrapped(classifier.estimator) for classifier in classifiers]
    else:
        estimators = [_Unwrapped(steps=(), core=core, threshold=None)]
    if not is_trusted:
        refuse_untrusted([steps, [estimator.steps for estimator in estimators]])
        if is_calibrated:
            refuse_untrusted([classifier.calibrators for classifier in classifiers])
    forests = [read_core(estimator.core) for estimator in estimators]
    if is_calibrated:
        forests = [forest.up_to_best_round() for forest in forests]

    forest = _joined(forests, estimators, steps, model)
    if is_calibrated:
        forest = _calibrated(forest, forests, core, estimators[0].core)
    return forest if threshold is None else _with_threshold(forest, threshold)


def _joined(
    forests: Sequence[Forest], estimators: Sequence[_Unwrapped], steps: Sequence[Any], model: Any
) -> Forest:
    """The estimators' forests as one. `steps` come before each estimator's own steps."""
    # Forests share their features if they read the same columns in the same way.
    have_same_inputs = len({_inputs_key(forest) for forest in forests}) == 1
    shares_features = have_same_inputs and not any(estimator.steps for estimator in estimators)
    joined = side_by_side(forests, shares_features)
    if shares_features and not steps:
        return joined
    if shares_features:
        members = [_member(steps, joined)]
    else:
        members = [
            _member((*steps, *estimator.steps), forest)
            for estimator, forest in zip(estimators, forests)
        ]
    return _with_pipeline(joined, members, _fitted_on(members[0], model))


def with_column_names(forest: Forest, names: Sequence[str]) -> Forest:
    """Name the columns of a pipeline whose first step records none. Other forests are unchanged."""
    pipeline = forest.inputs.derivation
    if forest.inputs.features or not isinstance(pipeline, Pipeline):
        return forest
    return _with_pipeline(forest, pipeline.members, tuple(names))


def _fitted(model: Any, attribute: str) -> Any:
    if not hasattr(model, attribute):
        raise ModelError(f"its {type(model).__name__} is not fitted; train it first")
    return getattr(model, attribute)


def _unwrapped(model: Any) -> _Unwrapped:
    steps, threshold = [], None
    while name := sklearn_name(model):
        if name.endswith("SearchCV"):
            model = _fitted(model, "best_estimator_")
        elif name == "Pipeline":
            *earlier, model = (step for _, step in model.steps)
            steps += earlier
        elif name in ("FixedThresholdClassifier", "TunedThresholdClassifierCV"):
            threshold = threshold or model  # The outermost one decides.
            model = getattr(model, "estimator_", model.estimator)
        elif name == "FrozenEstimator":
            model = model.estimator
        else:
            break
    return _Unwrapped(tuple(steps), model, threshold)


def _inputs_key(forest: Forest) -> object:
    if forest.derived_from:
        return fingerprint.INPUTS.digest(forest.derived_from)
    features = tuple((f.name, f.levels, f.null_is_level) for f in forest.features)
    return features, forest.unpaired_levels


def _member(steps: Sequence[Any], forest: Forest) -> Member:
    inputs, lists = forest.inputs, forest.unpaired_levels
    if lists:
        # LightGBM's wrapper makes each pandas category column a categorical feature, and stores a
        # list for it. So the lists pair with the categorical features in order.
        if len(lists) != sum(feature.categorical for feature in inputs.features):
            raise ModelError(
                f"LightGBM stores {len(lists)} category lists without their columns' names, and "
                "they are not one for each categorical feature; encode the categories in a step"
            )
        levels = iter(lists)
        paired = (replace(f, levels=next(levels)) if f.categorical else f for f in inputs.features)
        inputs = replace(inputs, features=tuple(paired), unpaired_levels=())
    return Member(tuple(steps), inputs, absent=np.nan if forest.format == "XGBoost" else 0.0)


def _fitted_on(member: Member, model: Any) -> tuple[str, ...] | int:
    """The names of the columns that the member was fitted on, or else how many there were.

    The result is 0 if the member's first step records neither.
    """
    first = next((step for step in member.steps if not isinstance(step, str | None)), None)
    if first is None:
        features = member.inputs.features
        names = getattr(model, "feature_names_in_", [feature.name for feature in features])
        return tuple(map(str, names)) if member.inputs.named else len(features)
    names = getattr(first, "feature_names_in_", None)
    return getattr(first, "n_features_in_", 0) if names is None else tuple(map(str, names))


def _with_pipeline(
    forest: Forest, members: Sequence[Member], names: tuple[str, ...] | int
) -> Forest:
    members = [member._replace(steps=tuple(flattened(member.steps))) for member in members]
    if names:
        inputs = pipeline_inputs(members, names)
    else:
        # The steps cannot be traced until `with_column_names` gives their columns.
        untraced = Pipeline(
            names=(),
            positions=(),
            forms=(),
            read_by_user_code=frozenset(),
            input_groups=(),
            members=tuple(members),
            strands=(),
            sections=(),
        )
        inputs = Inputs((), (), InputRules(), named=False, derivation=untraced)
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
        has_decisions = None  # A skops file does not show whether the wrapper had that method.
    calibration = Calibrators.of(model, members, has_decisions)
    link = Link(f"calibrated, {model.method}", divisor=forest.link.divisor, calibration=calibration)
    link(forest.base[None, :])  # Raises now if it cannot run.
    return replace(forest, link=link, classes=classes)


def _with_threshold(forest: Forest, model: Any) -> Forest:
    classes = forest.classes or ()
    if len(classes) != 2:
        raise ModelError("it sets a threshold, but not between two classes")
    methods = model.response_method
    first_method = methods if isinstance(methods, str) else methods[0]
    of_raw_score = first_method == "decision_function"
    if sklearn_name(model) == "FixedThresholdClassifier":
        least, label = model.threshold, model.pos_label
        if least == "auto":
            least = 0.0 if of_raw_score else 0.5
    else:
        least, label = _fitted(model, "best_threshold_"), model._curve_scorer._get_pos_label()
    positive = 1 if label is None else classes.index(label)
    return replace(forest, class_threshold=Threshold(positive, float(least), of_raw_score))
