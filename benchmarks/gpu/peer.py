"""nvForest, the GPU library to compare with, at its fastest settings."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import product
from typing import Any

from benchmarks.measure import race
from benchmarks.workloads import Workload
from silvic_ray.model import load_forest
from silvic_ray.model.forest import Forest

_LAYOUTS = ("depth_first", "breadth_first", "layered")
_CHUNK_SIZES = (1, 2, 4, 8, 16, 32)

Predict = Callable[[Any], Any]


def treelite_model(workload: Workload) -> Any:
    import treelite

    path = workload.model_file
    if workload.trainer == "lightgbm":
        return treelite.frontend.load_lightgbm_model(path)
    if workload.trainer == "xgboost":
        return treelite.frontend.load_xgboost_model(path)
    if workload.trainer == "sklearn":
        import skops.io

        model = skops.io.load(path, trusted=["sklearn.tree._tree.Tree"])
        return treelite.sklearn.import_model(model)
    return _rebuild(load_forest(path))


def _rebuild(forest: Forest) -> Any:
    """Treelite reads no CatBoost file, so it gets our trees: numeric splits, one sigmoid output."""
    from treelite import model_builder as build

    count = forest.tree_count
    builder = build.ModelBuilder(
        threshold_type="float32",
        leaf_output_type="float32",
        metadata=build.Metadata(len(forest.features), "kBinaryClf", False, 1, [1], (1, 1)),
        tree_annotation=build.TreeAnnotation(count, [0] * count, [0] * count),
        postprocessor=build.PostProcessorFunc("sigmoid", forest.link.scale),
        base_scores=forest.base.tolist(),
    )
    for tree in range(count):
        splits = range(*forest.split_starts[tree : tree + 2])
        builder.start_tree()
        for key, split in enumerate(splits):
            children = int(forest.left[split]), int(forest.right[split])
            left, right = (child if child >= 0 else len(splits) + ~child for child in children)
            builder.start_node(key)
            builder.numerical_test(
                int(forest.feature[split]),
                float(forest.threshold[split]),
                default_left=bool(forest.missing_left[split]),
                opname="<=",
                left_child_key=left,
                right_child_key=right,
            )
            builder.end_node()
        for leaf in range(len(splits) + 1):
            builder.start_node(len(splits) + leaf)
            builder.leaf(float(forest.leaf_values[forest.leaf_starts[tree] + leaf, 0]))
            builder.end_node()
        builder.end_tree()
    return builder.commit()


@cache
def import_nvforest() -> Any:
    import librmm
    import rapids_logger

    # libraft would load these two, but the packs leave it out.
    rapids_logger.load_library()
    librmm.load_library()
    return import_module("nvforest")


def load_nvforest(model: Any, layout: str) -> Any:
    load = import_nvforest().load_from_treelite_model
    return load(model, device="gpu", precision="single", layout=layout)


def and_wait(predict: Predict, rows: Any) -> None:
    import cupy

    predict(rows)
    cupy.cuda.get_current_stream().synchronize()


def tune_nvforest(model: Any, rows: Any) -> tuple[tuple[str, int], Predict]:
    """The fastest layout and chunk size on these rows, and the function that uses them."""
    loaded = {layout: load_nvforest(model, layout) for layout in _LAYOUTS}
    choices = {
        f"{layout} {chunk}": ((layout, chunk), partial(peer.predict_proba, chunk_size=chunk))
        for (layout, peer), chunk in product(loaded.items(), _CHUNK_SIZES)
    }
    actions = {name: partial(and_wait, predict, rows) for name, (_, predict) in choices.items()}
    times = race(actions, rounds=2, least_s=0.005)
    return choices[min(times, key=times.__getitem__)]
