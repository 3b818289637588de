"""Write a forest of one output as an XGBoost regressor, so that XGBoost runs the same trees."""

from typing import Any

import numpy as np

from silvic_ray.devices.codebook import round_down
from silvic_ray.model.forest import Forest

_NO_PARENT = 2**31 - 1


def as_xgboost(forest: Forest) -> dict[str, Any]:
    """The contents of a JSON model file."""
    count = forest.tree_count
    # XGBoost goes left below a threshold, and we go left at it too.
    limits = np.nextafter(round_down(forest.threshold.clip(-3e38, 3e38)), np.float32(np.inf))
    covers = np.concatenate(forest.required_covers())
    model = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(count)},
        "iteration_indptr": list(range(count + 1)),
        "tree_info": [0] * count,
        "trees": [_tree(forest, tree, limits, covers) for tree in range(count)],
    }
    learner = {
        "attributes": {},
        "feature_names": [],
        "feature_types": ["c" if feature.categorical else "q" for feature in forest.features],
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": {
            "base_score": f"[{forest.base[0]:E}]",
            "boost_from_average": "0",
            "num_class": "0",
            "num_feature": str(len(forest.features)),
            "num_target": "1",
        },
        "objective": {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}},
    }
    return {"learner": learner, "version": [3, 2, 0]}


def _tree(forest: Forest, tree: int, limits: Any, covers: Any) -> dict[str, Any]:
    """Nodes are numbered breadth first, because XGBoost expects siblings side by side."""
    first, first_leaf = forest.split_starts[tree], forest.leaf_starts[tree]
    nodes = [(0 if forest.split_starts[tree + 1] > first else ~0, _NO_PARENT)]
    rows: list[tuple[Any, ...]] = []
    sets: dict[int, list[int]] = {}
    for number, (node, _) in enumerate(nodes):
        if node < 0:
            leaf = first_leaf + ~node
            cover = covers[len(forest.feature) + leaf]
            rows.append((-1, -1, 0, float(forest.leaf_values[leaf, 0]), 0, cover))
            continue
        split = first + node
        children, missing_left = (
            [forest.left[split], forest.right[split]],
            forest.missing_left[split],
        )
        if forest.category_set[split] >= 0:
            # XGBoost sends a set's categories right.
            sets[number] = forest.categories(forest.category_set[split]).tolist()
            children, missing_left = children[::-1], not missing_left
        limit = 0.0 if number in sets else float(limits[split])
        test = int(forest.feature[split]), limit, int(missing_left)
        rows.append((len(nodes), len(nodes) + 1, *test, covers[split]))
        nodes += [(child, number) for child in children]
    names = "left_children right_children split_indices split_conditions default_left sum_hessian"
    sizes = [len(categories) for categories in sets.values()]
    return dict(zip(names.split(), zip(*rows))) | {
        "id": tree,
        "parents": [parent for _, parent in nodes],
        "base_weights": [0.0] * len(nodes),
        "loss_changes": [0.0] * len(nodes),
        "split_type": [int(number in sets) for number in range(len(nodes))],
        "categories": [category for categories in sets.values() for category in categories],
        "categories_nodes": list(sets),
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(forest.features)),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
    }
