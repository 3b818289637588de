"""The other CPU libraries, each on one thread and on the input that it likes best.

A peer is a function of a model file that gives `prepare`. `prepare(rows)` converts a matrix,
outside the timing, and gives the call to time. Where it can, that call returns raw scores,
which spares the peer the link that silvic-ray's time includes.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Action
from benchmarks.workloads import CACHE, Matrix
from silvic_ray.model import load_forest
from silvic_ray.model.forest import Forest

Prepare = Callable[[Matrix], Action]

TRAINERS = {".txt": "LightGBM", ".ubj": "XGBoost", ".json": "CatBoost", ".skops": "scikit-learn"}
_MOST_LEAVES_TO_COMPILE = 150_000


def load_trained(path: Path) -> Any:
    """The training library's own object."""
    if path.suffix == ".txt":
        import lightgbm

        return lightgbm.Booster(model_file=path)
    if path.suffix == ".ubj":
        import xgboost

        return xgboost.Booster({"nthread": 1}, model_file=path)
    if path.suffix == ".json":
        import catboost

        return catboost.CatBoostClassifier().load_model(path, format="json")
    import skops.io

    return skops.io.load(path, trusted=["sklearn.tree._tree.Tree"]).set_params(n_jobs=1)


def _on(convert: Callable[[Matrix], Any], predict: Callable[[Any], Any]) -> Prepare:
    def prepare(rows: Matrix) -> Action:
        converted = convert(rows)
        return lambda: predict(converted)

    return prepare


def trainer(path: Path) -> Prepare:
    model = load_trained(path)
    if path.suffix == ".json":
        return _on(np.asfortranarray, lambda x: model.predict(x, "RawFormulaVal", thread_count=1))
    predict = {
        ".txt": lambda x: model.predict(x, raw_score=True, num_threads=1),
        ".ubj": lambda x: model.inplace_predict(x, predict_type="margin"),
        ".skops": lambda x: model.predict_proba(x),
    }
    return _on(np.ascontiguousarray, predict[path.suffix])


def lignum(path: Path) -> Prepare:
    """Its interpreter or its compiled trees, whichever its own tuner finds faster."""
    import lignum

    model = lignum.load(str(path))
    compiles = (
        path.suffix != ".json" and len(load_forest(path).leaf_values) <= _MOST_LEAVES_TO_COMPILE
    )
    if compiles:
        model.compile(work_dir=str(CACHE / "lignum"))

    def convert(rows: Matrix) -> Matrix:
        nonlocal compiles
        rows = np.ascontiguousarray(rows, np.float64)
        if compiles and len(rows) >= 1000:
            model.autotune(rows[:1024], n_jobs=1, budget=0.3)
            compiles = False
        return rows

    return _on(convert, lambda x: model.predict(x, raw_score=True, n_jobs=1))


def onedal(path: Path) -> Prepare:
    import daal4py

    daal4py.daalinit(1)
    if len(load_forest(path).set_words):
        raise NotImplementedError("it has no categorical splits")
    model = daal4py.mb.convert_model(load_trained(path))
    predict = model.predict_proba if model.is_classifier_ else model.predict
    return _on(lambda rows: np.ascontiguousarray(rows, np.float32), predict)


def _float32_at_or_below(threshold: float) -> Any:
    near = np.float32(np.clip(threshold, -3e38, 3e38))
    return near if near <= threshold else np.nextafter(near, np.float32(-np.inf))


def ydf(path: Path) -> Prepare:
    """The same trees rebuilt in YDF, which then picks its fastest engine. A model per output."""
    import ydf
    from ydf.dataset.dataset import create_vertical_dataset

    ydf.verbose(0)
    forest = load_forest(path)
    sizes = np.zeros(len(forest.features), int)
    is_set = forest.category_set >= 0
    words = np.diff(forest.set_starts)[forest.category_set[is_set]]
    np.maximum.at(sizes, forest.feature[is_set], 32 * words)

    def columns(rows: Matrix) -> dict[str, Any]:
        def column(values: Matrix, size: int) -> Any:
            if not size:
                return values.astype(np.float32)
            names = np.char.add("c", np.nan_to_num(values).astype(int).astype(str))
            return np.where(np.isnan(values), "", names)

        return {f"f{i}": column(rows[:, i], size) for i, size in enumerate(sizes)}

    seed_rows = np.arange(max(sizes.max(), 64.0))[:, None] % np.where(sizes, sizes, 64)
    learner = ydf.GradientBoostedTreesLearner(
        label="y",
        task=ydf.Task.REGRESSION,
        num_trees=1,
        validation_ratio=0.0,
        min_vocab_frequency=1,
        max_vocab_count=-1,
    )
    models = [learner.train(columns(seed_rows) | {"y": seed_rows[:, 0]}) for _ in forest.base]
    spec = models[0].data_spec()
    for output, model in enumerate(models):
        model.remove_tree(0)
        model.set_initial_predictions([float(forest.base[output])])
        for tree in np.flatnonzero(forest.tree_output == output):
            model.add_tree(_ydf_tree(forest, tree, spec))

    def convert(rows: Matrix) -> Any:
        return create_vertical_dataset(columns(rows), data_spec=spec, required_columns=[])

    return _on(convert, lambda x: np.transpose([m.predict(x, num_threads=1) for m in models]))


def _ydf_tree(forest: Forest, tree: int, spec: Any) -> Any:
    nodes = sys.modules["ydf"].tree
    first = forest.split_starts[tree]
    position = {column.name: index for index, column in enumerate(spec.columns)}

    def build(node: int) -> Any:
        if node < 0:
            value = float(forest.leaf_values[first + tree + ~node, 0])
            return nodes.Leaf(nodes.RegressionValue(1.0, value))
        split = first + node
        column, missing_left = position[f"f{forest.feature[split]}"], forest.missing_left[split]
        left, right = build(forest.left[split]), build(forest.right[split])
        if forest.category_set[split] >= 0:
            items = spec.columns[column].categorical.items
            mask = [items[f"c{c}"].index for c in forest.categories(forest.category_set[split])]
            test = nodes.CategoricalIsInCondition(bool(missing_left), 0.0, column, mask)
            return nodes.NonLeaf(None, test, left, right)
        above = np.nextafter(_float32_at_or_below(forest.threshold[split]), np.float32(np.inf))
        test = nodes.NumericalHigherThanCondition(not missing_left, 0.0, column, float(above))
        return nodes.NonLeaf(None, test, right, left)

    return nodes.Tree(build(0 if forest.split_starts[tree + 1] > first else ~0))


def load_peers(path: Path) -> dict[str, Prepare]:
    """Every peer that can take the model, the trainer first."""
    peers = {TRAINERS[path.suffix]: trainer(path)}
    # The others have no reader for it, and rebuilding millions of nodes in Python takes hours.
    if path.suffix == ".skops":
        return peers
    for name, load in (("YDF", ydf), ("oneDAL", onedal), ("lignum", lignum)):
        try:
            peers[name] = load(path)
        except (NotImplementedError, ModuleNotFoundError) as error:
            print(f"{name} does not take {path.name}: {error}", file=sys.stderr)
    return peers
