"""Read XGBoost's JSON and UBJ documents (1.2 to 3.4). Raw scores equal its margins exactly."""

import ctypes
import json
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.errors import ModelError
from silvic_ray.model.checks import check_limits, refuse_any
from silvic_ray.model.features import Feature, InputRules, Level
from silvic_ray.model.forest import Forest, starts_of
from silvic_ray.model.formats import ubjson
from silvic_ray.model.formats.nodes import NodeMap, map_nodes
from silvic_ray.model.links import LEAST_EXPECTILE_GAP, Link

_LINKS = {
    **dict.fromkeys(["reg:squarederror", "reg:linear", "reg:squaredlogerror"], "identity"),
    **dict.fromkeys(["reg:pseudohubererror", "reg:absoluteerror", "reg:quantileerror"], "identity"),
    **dict.fromkeys(["rank:pairwise", "rank:ndcg", "rank:map", "binary:logitraw"], "identity"),
    **dict.fromkeys(["binary:logistic", "reg:logistic"], "sigmoid"),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], "exp"),
    **dict.fromkeys(["survival:cox", "survival:aft"], "exp"),
    "reg:expectileerror": "identity",
    "multi:softprob": "softmax",
    "multi:softmax": "argmax",
    "binary:hinge": "step",
}
_CATEGORY_LIMIT = 1 << 24
# XGBoost saves unsigned categories as signed numbers. This maps their `type` to their bit width.
_UNSIGNED_BITS = {12: 16, 14: 32, 16: 64}

Document = dict[str, Any]
Version = tuple[int, ...]


def from_object(model: Any) -> Forest:
    """Read a Booster or a scikit-learn wrapper.

    A wrapper's `predict` stops at the best round, but a Booster's uses every round.
    """
    is_wrapper = hasattr(model, "get_booster")
    booster = model.get_booster() if is_wrapper else model
    forest = read(ubjson.decode(bytes(booster.save_raw("ubj"))))
    return forest.with_missing(model.missing) if is_wrapper else replace(forest, best_rounds=None)


def read(document: Document) -> Forest:
    learner, version = document["learner"], tuple(map(int, document["version"]))
    booster, parameters = learner["gradient_booster"], learner["learner_model_param"]
    if booster["name"] not in ("gbtree", "dart"):
        raise ModelError(f"the booster {booster['name']!r} is not supported; gbtree and dart are")
    model = booster.get("gbtree", booster).get("model")
    if model is None:
        raise ModelError("it is XGBoost's configuration, with no trees; use save_model()")
    objective = learner["objective"]["name"]
    if objective not in _LINKS:
        raise ModelError(
            f"the XGBoost objective {objective!r} is not known, and even raw scores depend on "
            "how an objective converts the saved base score; upgrade silvic-ray"
        )
    outputs = max(int(parameters["num_class"]), int(parameters.get("num_target", 1)), 1)
    trees = model["trees"]
    check_limits(features=int(parameters["num_feature"]), outputs=outputs, trees=len(trees))
    attributes = learner.get("attributes", {})
    # Before 2.0, the scikit-learn wrappers saved their settings here.
    wrapper = json.loads(attributes.get("scikit_learn", "{}"))

    counts = [len(tree["left_children"]) for tree in trees]
    left = _all_trees(trees, "left_children", counts)
    right = _all_trees(trees, "right_children", counts)
    node_map = map_nodes(counts, left, right)
    conditions = _all_trees(trees, "split_conditions", counts, np.float32)
    splits = _splits(trees, counts, node_map, conditions[node_map.splits])
    leaf_values = _leaf_values(trees, counts, node_map, conditions, right)
    # Where dart saves its tree weights depends on the version. From 3.3 a dart booster is named
    # "gbtree", so only the weights show that it is dart.
    weights = booster.get("weight_drop", model.get("weight_drop", ()))
    if len(weights):
        leaf_values *= node_map.repeat_per_leaf(np.array(weights, np.float32))[:, None]

    classes = _classes(objective, outputs, wrapper)
    best = attributes.get("best_iteration")
    split_by_set = splits["feature"][splits["category_set"] >= 0]
    return Forest(
        format="XGBoost",
        objective=objective,
        features=_features(learner, model, version, split_by_set),
        named=bool(learner.get("feature_names")),
        base=_base(parameters["base_score"], objective, version, outputs),
        tree_output=np.asarray(model["tree_info"]),
        round_starts=_round_starts(model, attributes, wrapper, outputs // leaf_values.shape[1]),
        best_rounds=None if best is None else int(best) + 1,
        leaf_values=leaf_values,
        link=_link(objective, version, outputs),
        classes=classes,
        rules=InputRules(precision="float32", refuses_unseen=True),
        leaf_numbers=node_map.leaf_nodes,
        **splits,
        **_covers(trees, counts, node_map),
    ).with_missing(wrapper.get("missing"))


def _link(objective: str, version: Version, outputs: int) -> Link:
    if objective == "reg:quantileerror" and version >= (3, 4):
        return Link("sorted")
    if objective == "reg:expectileerror" and outputs > 1:
        return Link("expectiles")
    return Link(_LINKS[objective])


def _classes(objective: str, outputs: int, wrapper: Document) -> tuple[Level, ...] | None:
    is_binary = objective in ("binary:logistic", "binary:hinge") and outputs == 1
    if is_binary or objective.startswith("multi:"):
        return tuple(wrapper.get("classes_") or range(max(outputs, 2)))
    return None


def _all_trees(
    trees: list[Document], key: str, counts: Any, dtype: type = np.int64
) -> NDArray[Any]:
    """The values of `key` in all trees, concatenated. Tree `t` must have `counts[t]` of them."""
    parts = [tree.get(key, ()) for tree in trees]
    wrong = np.array([len(part) for part in parts]) != counts
    refuse_any(wrong, np.arange(len(trees)), f"the wrong number of {key} values")
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts).astype(dtype)
    return np.fromiter(chain.from_iterable(parts), dtype)


def _splits(
    trees: list[Document], counts: list[int], node_map: NodeMap, condition: NDArray[np.float32]
) -> dict[str, Any]:
    sets = _category_sets(trees, counts, node_map)
    categorical = sets["category_set"] >= 0
    # XGBoost tests `x < condition`, which is `x <= threshold` for the next float32 down. Nothing
    # is below -inf, so that condition becomes `x <= inf` with the children swapped.
    always_right = condition == -np.inf
    threshold = np.where(always_right, np.inf, np.nextafter(condition, np.float32(-np.inf)))
    # XGBoost sends the categories in a set right, and a `Forest` sends them left.
    swap = categorical | always_right
    return node_map.forest_arguments(
        feature=_all_trees(trees, "split_indices", counts)[node_map.splits],
        threshold=np.where(categorical, 0, threshold),
        left=np.where(swap, node_map.right, node_map.left),
        right=np.where(swap, node_map.left, node_map.right),
        missing_left=_all_trees(trees, "default_left", counts, np.bool_)[node_map.splits] ^ swap,
        **sets,
    )


def _category_sets(trees: list[Document], counts: list[int], node_map: NodeMap) -> dict[str, Any]:
    # For each set, a tree saves the node that tests it, and the start and size of the set's slice
    # of `categories`.
    set_counts = [len(tree.get("categories_nodes", ())) for tree in trees]
    nodes = _all_trees(trees, "categories_nodes", set_counts)
    starts_in_tree = _all_trees(trees, "categories_segments", set_counts)
    sizes = _all_trees(trees, "categories_sizes", set_counts)
    code_counts = [len(tree.get("categories", ())) for tree in trees]
    codes = _all_trees(trees, "categories", code_counts)
    code_starts = starts_of(sizes)
    saved_starts = starts_in_tree + np.repeat(starts_of(code_counts)[:-1], set_counts)
    if not (
        ((nodes >= 0) & (nodes < np.repeat(counts, set_counts)) & (sizes >= 0)).all()
        and code_starts[-1] == len(codes)
        and (saved_starts == code_starts[:-1]).all()
        and ((codes >= 0) & (codes < _CATEGORY_LIMIT)).all()
    ):
        raise ModelError("a category set is out of range, so the model is damaged; save it again")

    node_set = np.full(sum(counts), -1, np.int32)
    node_set[nodes + np.repeat(starts_of(counts)[:-1], set_counts)] = np.arange(len(nodes))
    category_set = node_set[node_map.splits]
    if "split_type" in trees[0]:
        kinds = _all_trees(trees, "split_type", counts)[node_map.splits]
        categorical = kinds != 0
        refuse_any(categorical & (kinds != 1), node_map.split_starts, "an unknown kind of split")
        refuse_any(categorical & (category_set < 0), node_map.split_starts, "a split with no set")
        category_set[~categorical] = -1

    return {"category_set": category_set, **_bit_sets(codes, sizes)}


def _bit_sets(codes: NDArray[np.int64], sizes: NDArray[np.int64]) -> dict[str, Any]:
    """The sets as `Forest` stores them. `codes` has the `sizes[s]` codes of each set in turn."""
    set_of_code = np.repeat(np.arange(len(sizes)), sizes)
    word_in_set, bit = np.divmod(codes, 32)
    word_counts = np.zeros(len(sizes), np.int64)
    np.maximum.at(word_counts, set_of_code, word_in_set + 1)
    set_starts = starts_of(word_counts)
    check_limits(category_bits=32 * int(set_starts[-1]))
    words = np.zeros(set_starts[-1], np.uint32)
    np.bitwise_or.at(words, set_starts[set_of_code] + word_in_set, (1 << bit).astype(np.uint32))
    return {"set_starts": set_starts, "set_words": words}


def _leaf_values(
    trees: list[Document],
    counts: list[int],
    node_map: NodeMap,
    conditions: NDArray[np.float32],
    right: NDArray[np.int64],
) -> NDArray[np.float32]:
    widths = {max(int(tree["tree_param"]["size_leaf_vector"]), 1) for tree in trees}
    if len(widths) > 1:
        raise ModelError("it mixes vector and scalar leaves; train with one multi_strategy")
    width = widths.pop()
    if width == 1:
        # A leaf's value is saved in place of a condition.
        return conditions[node_map.leaves, None]
    check_limits(outputs=width)
    if "leaf_weights" in trees[0]:
        # Each leaf has a row of weights. The row's index is saved in place of a right child.
        key, row_counts = "leaf_weights", np.diff(node_map.split_starts) + 1
        rows = right[node_map.leaves]
        outside = (rows < 0) | (rows >= node_map.repeat_per_leaf(row_counts))
        refuse_any(outside, starts_of(row_counts), "a leaf index out of range")
        rows += node_map.repeat_per_leaf(starts_of(row_counts)[:-1])
    else:
        # Every node has a row of weights.
        key, row_counts = "base_weights", np.array(counts)
        rows = node_map.leaves
    return _all_trees(trees, key, row_counts * width, np.float32).reshape(-1, width)[rows]


def _covers(trees: list[Document], counts: list[int], node_map: NodeMap) -> dict[str, Any]:
    """Sums of hessians, which XGBoost's SHAP uses. Scoring does not, so they may be absent."""
    try:
        covers = _all_trees(trees, "sum_hessian", counts, np.float32)
    except (ValueError, TypeError, OverflowError):
        return {}
    return {"split_covers": covers[node_map.splits], "leaf_covers": covers[node_map.leaves]}


def _round_starts(
    model: Document, attributes: Document, wrapper: Document, groups: int
) -> NDArray[np.int64]:
    """`Forest.round_starts`. `groups` is the number of outputs divided by the leaf width."""
    if "iteration_indptr" in model:
        return np.asarray(model["iteration_indptr"])
    # Before 1.6 the number of parallel trees was not saved, but other fields often imply it.
    if "num_parallel_tree" in model["gbtree_model_param"]:
        parallel = int(model["gbtree_model_param"]["num_parallel_tree"])
    elif groups > 1:
        # A round starts with all its trees for output 0.
        parallel = int(np.argmax(np.asarray(model["tree_info"]) != 0))
    elif "best_ntree_limit" in attributes:
        parallel = int(attributes["best_ntree_limit"]) // (int(attributes["best_iteration"]) + 1)
    else:
        parallel = wrapper.get("num_parallel_tree") or 1
    return np.arange(0, len(model["trees"]) + 1, parallel * groups)


def _base(text: str, objective: str, version: Version, outputs: int) -> NDArray[np.float32]:
    """Convert the saved base score from a prediction to a raw score, in float32 as XGBoost does."""
    base = np.array(text.strip("[]").split(","), np.float32)
    if _LINKS[objective] == "sigmoid" or (objective == "binary:logitraw" and version < (1, 3)):
        if version >= (3, 2):
            base = base.clip(np.float32(1e-6), 1 - np.float32(1e-6))
        base = -_from_libm("logf", 1 / base - 1)
    elif _LINKS[objective] == "exp":
        base = _from_libm("logf", base)
    elif objective == "reg:expectileerror":
        least = np.float32(LEAST_EXPECTILE_GAP)
        gaps = np.maximum(np.diff(base) - least, least)
        base[1:] = gaps + _from_libm("logf", -_from_libm("expm1f", -gaps))
    return np.broadcast_to(base, outputs)


def _from_libm(name: str, values: NDArray[Any]) -> NDArray[np.float32]:
    """Apply a C function, as XGBoost does. NumPy's version can differ in the last bit."""
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL(None)))
    return np.array([function(value) for value in values.tolist()], np.float32)


def _features(
    learner: Document, model: Document, version: Version, split_by_set: NDArray[np.int64]
) -> tuple[Feature, ...]:
    """`split_by_set` are the features that some split tests against a set of categories."""
    count = int(learner["learner_model_param"]["num_feature"])
    names = learner.get("feature_names") or [f"f{i}" for i in range(count)]
    encoders = model.get("cats", {}).get("enc") or [None] * count
    if not len(names) == len(encoders) == count:
        raise ModelError("it disagrees with itself on the number of features; save it again")
    categorical = set(split_by_set.tolist())
    categorical.update(i for i, mark in enumerate(learner.get("feature_types", ())) if mark == "c")
    return tuple(
        Feature(name, i in categorical, _levels(name, encoder, version) if encoder else None)
        for i, (name, encoder) in enumerate(zip(names, encoders))
    )


def _levels(name: str, encoder: Document, version: Version) -> tuple[Level, ...] | None:
    values = np.asarray(encoder["values"]).tolist()
    if "offsets" not in encoder:  # The categories are numbers, not text.
        if bits := _UNSIGNED_BITS.get(encoder["type"]):
            values = [value % (1 << bits) for value in values]
        return tuple(values) or None
    text = bytes(value & 0xFF for value in values)
    # If a category's name has n characters, XGBoost before 3.4 saves only its first n bytes. The
    # shortened names may still be valid UTF-8, so decoding them would not show the loss.
    if version < (3, 4) and not text.isascii():
        raise ModelError(
            f"feature {name!r} has categories that are not ASCII, which XGBoost before 3.4 cuts "
            "short when it stores them; train with 3.4 or later, or with ASCII categories"
        )
    return tuple(text[start:stop].decode() for start, stop in pairwise(encoder["offsets"])) or None
