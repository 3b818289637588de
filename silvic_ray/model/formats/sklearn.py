"""Read fitted scikit-learn trees and ensembles (1.4 and later)."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.errors import ModelError
from silvic_ray.model.checks import refuse_any
from silvic_ray.model.features import Feature, InputRules, python_levels
from silvic_ray.model.forest import Forest, starts_of
from silvic_ray.model.formats.nodes import map_nodes
from silvic_ray.model.links import UNKNOWN, Link

_LINKS = {
    "IdentityLink": Link(),
    "LogLink": Link("exp"),
    "LogitLink": Link("sigmoid"),
    "HalfLogitLink": Link("sigmoid", scale=2.0),
    "MultinomialLogit": Link("softmax"),
}
_NUMERIC_SPLIT, _BITSET_SPLIT, _HASH_SPLIT = range(3)


def from_object(model: Any) -> Forest:
    name = type(model).__name__
    reader = _READERS.get(name.removesuffix("Regressor").removesuffix("Classifier"))
    # A user's subclass may override `predict`, so only scikit-learn's own classes are read.
    if reader is None or not type(model).__module__.startswith("sklearn."):
        raise ModelError(
            f"{name} is not supported; give scikit-learn's own {', '.join(_READERS)} regressor "
            "or classifier, alone or in a pipeline, a search or a calibrated classifier. An "
            "estimator inside it would give other scores"
        )
    if not hasattr(model, "n_features_in_"):
        raise ModelError("it is not fitted; train it first")
    classes = None
    if name.endswith("Classifier"):
        if getattr(model, "n_outputs_", 1) > 1:
            raise ModelError("a classifier of several targets is not supported; train one for each")
        classes = python_levels(model.classes_, "its class labels")
        if len(classes) < 2:
            raise ModelError("it was trained on a single class; train it on two or more")
    named = hasattr(model, "feature_names_in_")
    names = model.feature_names_in_ if named else (f"x{i}" for i in range(model.n_features_in_))
    return Forest(
        format="scikit-learn",
        objective=name,
        named=named,
        classes=classes,
        **reader(model, tuple(Feature(str(name)) for name in names)),
    )


def _tree_arrays(
    estimators: Any, features: tuple[Feature, ...], convert: Callable[[Any], Any]
) -> dict[str, Any]:
    """`Forest` arguments for the estimators' trees.

    `convert` turns a tree's leaf values from shape (leaves, targets, classes) to (leaves, outputs).
    """
    # A tree from a skops file is already a dict of its state.
    trees = [e.tree_ if isinstance(e.tree_, dict) else e.tree_.__getstate__() for e in estimators]
    node_map = map_nodes(
        [len(tree["nodes"]) for tree in trees],
        np.concatenate([tree["nodes"]["left_child"] for tree in trees]),
        np.concatenate([tree["nodes"]["right_child"] for tree in trees]),
    )

    # Work on one tree at a time, so that its arrays fit in the processor's cache. With many
    # classes, the values of all trees' nodes together would also take gigabytes.
    parts: defaultdict[str, list[Any]] = defaultdict(list)
    for tree in trees:
        nodes = tree["nodes"]
        is_leaf = nodes["left_child"] == -1
        splits, values = nodes[~is_leaf], convert(tree["values"][is_leaf])
        rounded = values.astype(np.float32)
        # A classifier's leaves are often all 0 or 1, and then need no float64 copy.
        parts["leaf_values"].append(rounded if np.array_equal(rounded, values) else values)
        parts["feature"].append(splits["feature"].copy())
        parts["threshold"].append(splits["threshold"].copy())
        parts["missing_left"].append(splits["missing_go_to_left"].copy())
        parts["split_covers"].append(splits["weighted_n_node_samples"].copy())
        parts["leaf_covers"].append(nodes["weighted_n_node_samples"][is_leaf])
        if "split_kind" in nodes.dtype.names:
            parts["kinds"].append(splits["split_kind"].copy())
            is_categorical = splits["split_kind"] != _NUMERIC_SPLIT
            parts["bitsets"].append(splits["left_cat_bitset"][is_categorical])
    # Popping frees each list as soon as it is joined.
    arrays = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    kinds, bitsets = arrays.pop("kinds", None), arrays.pop("bitsets", ())
    if len(bitsets):
        arrays |= _category_sets(features, arrays["feature"], kinds, bitsets)
        arrays["threshold"][kinds != _NUMERIC_SPLIT] = 0
    return node_map.forest_arguments(
        float64_leaf_values=arrays["leaf_values"], leaf_numbers=node_map.leaf_nodes, **arrays
    )


def _category_sets(
    features: tuple[Feature, ...], split_features: Any, kinds: Any, bitsets: Any
) -> dict[str, Any]:
    """`bitsets` has a row for each split that is not numeric: its set, or its hash's seed."""
    categorical = np.flatnonzero(kinds != _NUMERIC_SPLIT)
    sets = []
    for index, kind, words in zip(split_features[categorical], kinds[categorical], bitsets):
        levels = features[index].levels
        if levels is None or kind not in (_BITSET_SPLIT, _HASH_SPLIT):
            raise ModelError(f"it splits on {features[index].name!r} in a way that is not known")
        word_count = math.ceil(len(levels) / 32)
        sets.append(words[:word_count] if kind == _BITSET_SPLIT else _hashed(words[0], word_count))
    category_set = np.full(len(kinds), -1, np.int32)
    category_set[categorical] = np.arange(len(sets))
    return {
        "category_set": category_set,
        "set_starts": starts_of([len(words) for words in sets]),
        "set_words": np.concatenate(sets),
    }


def _hashed(seed: np.uint32, word_count: int) -> NDArray[np.uint32]:
    """The set of a random split: the codes whose lowbias32 hash, with this seed, is odd."""
    mixed = np.arange(32 * word_count, dtype=np.uint32) ^ seed
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return np.packbits(mixed & 1, bitorder="little").view(np.uint32)


def _round_arrays(trees: int, per_round: int) -> dict[str, Any]:
    return {
        "tree_output": np.arange(trees) % per_round,
        "round_starts": np.arange(0, trees + 1, per_round),
    }


def _averaged_trees(model: Any, features: tuple[Feature, ...]) -> dict[str, Any]:
    estimators = getattr(model, "estimators_", [model])

    def convert(values: Any) -> Any:
        rows = values.reshape(len(values), -1)
        class_count = values.shape[2]
        if class_count > 1:
            totals = rows.sum(axis=1, keepdims=True)
            # A classifier saved before 1.4 has each class's weighted count, not its fraction.
            if not np.allclose(totals, 1):
                rows = rows / np.where(totals == 0, 1, totals)
        # A binary classifier has one output: the probability of its second class.
        return rows[:, 1:] if class_count == 2 else rows

    encoder = getattr(model, "_categorical_encoder", None)
    if encoder is not None:
        features = _with_levels(features, model.is_categorical_, encoder)
    trees = _tree_arrays(estimators, features, convert)
    allows_missing = estimators[0]._support_missing_values(np.zeros((1, len(features))))
    return {
        "features": features,
        "base": np.zeros(trees["leaf_values"].shape[1]),
        "link": Link(divisor=len(estimators)),
        "averaged": True,
        "rules": InputRules(
            "float32",
            refuses_missing=not allows_missing,
            refuses_infinite=True,
            arrays_hold_codes=encoder is None,
        ),
        **_round_arrays(len(estimators), 1),
        **trees,
    }


def _link(model: Any) -> Link:
    return _LINKS.get(type(model._loss.link).__name__, Link(UNKNOWN))


def _base(model: Any, feature_count: int) -> Any:
    """The raw scores before the first tree.

    The model's own `_raw_predict_init` is not used, because it fails on trees that another version
    of scikit-learn saved.
    """
    from sklearn.ensemble._gb import _init_raw_predictions

    if model.init_ == "zero":
        return np.zeros(model.estimators_.shape[1])
    row = np.zeros((1, feature_count), np.float32)
    return _init_raw_predictions(row, model.init_, model._loss, hasattr(model, "classes_"))[0]


def _gradient_boosting(model: Any, features: tuple[Feature, ...]) -> dict[str, Any]:
    init_name = type(model.init_).__name__
    is_dummy = init_name in ("DummyRegressor", "DummyClassifier")
    is_constant = model.init_ == "zero" or (is_dummy and model.init_.strategy != "stratified")
    if not is_constant:
        raise ModelError(f"its init estimator, {init_name}, is not constant; train with init=None")
    base = _base(model, len(features))
    return {
        "features": features,
        "base": base,
        "float64_base": base,
        "link": _link(model),
        "rules": InputRules("float32", refuses_missing=True, refuses_infinite=True),
        **_round_arrays(model.estimators_.size, model.estimators_.shape[1]),
        **_tree_arrays(
            model.estimators_.ravel(), features, lambda values: model.learning_rate * values[:, 0]
        ),
    }


def _input_positions(model: Any, feature_count: int) -> NDArray[np.int64]:
    """For each column that the trees read, its position among the model's input features."""
    if model._preprocessor is None:
        return np.arange(feature_count)
    # The preprocessor moves categorical columns to the front.
    return np.argsort(~model.is_categorical_, kind="stable")


def _with_levels(
    features: tuple[Feature, ...], is_categorical: Any, encoder: Any
) -> tuple[Feature, ...]:
    result = list(features)
    for index, categories in zip(np.flatnonzero(is_categorical), encoder.categories_):
        feature = features[index]
        what = f"the categories of {feature.name!r}"
        # To scikit-learn, NaN means missing, but None is a category, which is listed last. Both
        # become null in Arrow, so we cannot score a feature that was trained with both.
        labels = categories[categories == categories].tolist()  # Only NaN differs from itself.
        has_nan, has_none = len(labels) < len(categories), None in labels
        if has_none and has_nan:
            raise ModelError(f"{what} include both None and NaN; train with one of them")
        result[index] = replace(
            feature,
            categorical=True,
            levels=python_levels(labels[:-1] if has_none else labels, what),
            null_is_level=True if has_none else None,
        )
    return tuple(result)


def _histogram_boosting(model: Any, features: tuple[Feature, ...]) -> dict[str, Any]:
    trees = [tree for one_round in model._predictors for tree in one_round]
    nodes = np.concatenate([tree.nodes for tree in trees])
    left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
    node_map = map_nodes([len(tree.nodes) for tree in trees], left, nodes["right"])
    splits = nodes[node_map.splits]
    if model._preprocessor is not None:
        encoder = model._preprocessor.named_transformers_["encoder"]
        features = _with_levels(features, model.is_categorical_, encoder)
    positions = _input_positions(model, len(features))
    column = splits["feature_idx"]
    outside = (column < 0) | (column >= len(positions))
    refuse_any(outside, node_map.split_starts, "a feature index out of range")

    sets = np.concatenate([tree.raw_left_cat_bitsets for tree in trees])
    set_starts = starts_of([len(tree.raw_left_cat_bitsets) for tree in trees])
    first_set = np.repeat(set_starts[:-1], np.diff(node_map.split_starts))
    base = model._baseline_prediction.flatten()
    leaf_values = nodes["value"][node_map.leaves, None]
    return {
        "features": features,
        "base": base,
        "float64_base": base,
        "link": _link(model),
        "rules": InputRules(arrays_hold_codes=False),
        **_round_arrays(len(trees), model.n_trees_per_iteration_),
        **node_map.forest_arguments(
            feature=positions[column],
            threshold=np.where(splits["is_categorical"], 0, splits["num_threshold"]),
            missing_left=splits["missing_go_to_left"],
            category_set=np.where(splits["is_categorical"], first_set + splits["bitset_idx"], -1),
            set_starts=np.arange(len(sets) + 1) * sets.shape[1],
            set_words=sets.ravel(),
            leaf_values=leaf_values,
            float64_leaf_values=leaf_values,
            leaf_numbers=node_map.leaf_nodes,
            split_covers=splits["count"],
            leaf_covers=nodes["count"][node_map.leaves],
        ),
    }


_READERS: dict[str, Callable[[Any, tuple[Feature, ...]], dict[str, Any]]] = {
    **dict.fromkeys(["RandomForest", "ExtraTrees", "DecisionTree", "ExtraTree"], _averaged_trees),
    "GradientBoosting": _gradient_boosting,
    "HistGradientBoosting": _histogram_boosting,
}
