"""The other libraries' SHAP values, each on one thread.

A peer is a function of a model file, a float32 matrix and our contributions for its first rows. It
checks that it agrees with those, and gives its CPU seconds for each row.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import check_agreement, cpu_seconds_of
from benchmarks.peers import TRAINERS, load_trained
from benchmarks.workloads import Matrix
from benchmarks.xgboost_trees import as_xgboost
from silvic_ray import Predictor
from silvic_ray.model import Forest, load_forest

Peer = Callable[[Path, Matrix, Matrix], float]

CHECKED_ROWS = 256
_SPELL_S = 2.0
# WOODELF pays much for each tree, whatever the rows. So it gets all the rows, on some of the trees.
_WOODELF_TREES = 20
_WOODELF_CHECKED_TREES = 3


def _timed(name: str, explain: Callable[[Matrix], Any], rows: Matrix, ours: Matrix) -> float:
    """A slow peer gets only as many of the rows as it explains in a short spell."""
    rows = np.ascontiguousarray(rows)
    trial_s = cpu_seconds_of(lambda: check_agreement(name, explain(rows[: len(ours)]), ours))
    some = rows[: max(int(len(ours) * _SPELL_S / trial_s), len(ours))]
    return min(cpu_seconds_of(lambda: explain(some)) / len(some), trial_s / len(ours))


def _as_booster(forest: Forest) -> Any:
    import xgboost

    document = bytearray(json.dumps(as_xgboost(forest)).encode())
    return xgboost.Booster({"nthread": 1}, model_file=document)


def trainer(path: Path, rows: Matrix, ours: Matrix) -> float:
    import catboost
    import xgboost

    model, name = load_trained(path), TRAINERS[path.suffix]
    if name == "CatBoost":
        # It works out a table for each tree at every call, so it gets all the rows.
        pool, values = catboost.Pool(rows), []
        explain = model.get_feature_importance
        seconds = cpu_seconds_of(lambda: values.append(explain(pool, "ShapValues", thread_count=1)))
        check_agreement(name, values[0][: len(ours)], ours)
        return seconds / len(rows)
    if name == "XGBoost":
        return _timed(
            name, lambda x: model.predict(xgboost.DMatrix(x), pred_contribs=True), rows, ours
        )
    return _timed(name, lambda x: model.predict(x, pred_contrib=True, num_threads=1), rows, ours)


def onedal(path: Path, rows: Matrix, ours: Matrix) -> float:
    import daal4py

    daal4py.daalinit(1)
    forest = load_forest(path)
    if len(forest.set_words):
        raise NotImplementedError("it has no categorical splits")
    if not forest.required_covers().leaves.all():
        raise NotImplementedError("it disagrees on forests with nodes that have no cover")
    # oneDAL gets the trees as an XGBoost regressor, the kind for which its SHAP support is widest.
    model = daal4py.mb.convert_model(_as_booster(forest))
    return _timed("oneDAL", lambda x: model.predict(x, pred_contribs=True), rows, ours)


def converted_to_xgboost(path: Path, rows: Matrix, ours: Matrix) -> float:
    import xgboost

    booster = _as_booster(load_forest(path))

    def explain(some_rows: Matrix) -> Any:
        matrix = xgboost.DMatrix(some_rows, feature_types=booster.feature_types, nthread=1)
        return booster.predict(matrix, pred_contribs=True)

    return _timed("XGBoost", explain, rows, ours)


def woodelf(path: Path, rows: Matrix, ours: Matrix) -> float:
    """The time of evenly spaced trees, scaled up to all of them."""
    import pandas as pd
    from woodelf import WoodelfExplainer
    from woodelf.core.trees.decision_trees_ensemble import DecisionTreesEnsemble
    from woodelf.core.trees.parse_models import load_decision_tree_ensemble_model

    if len(load_forest(path).set_words):
        raise NotImplementedError("it has no categorical splits")
    frame = pd.DataFrame(rows).add_prefix("f")
    trees = load_decision_tree_ensemble_model(load_trained(path), list(frame)).trees

    def explain(some_trees: list[Any], some_rows: Any) -> Any:
        explainer = WoodelfExplainer(DecisionTreesEnsemble(some_trees))
        return explainer.shap_values(some_rows, verbose=False)

    first = Predictor(path, iterations=_WOODELF_CHECKED_TREES).contributions(rows[: len(ours)])
    theirs = explain(trees[:_WOODELF_CHECKED_TREES], frame[: len(ours)])
    check_agreement("WOODELF", theirs, first[:, :-1])
    step = max(len(trees) // _WOODELF_TREES, 1)
    timed = trees[step // 2 :: step]
    return cpu_seconds_of(lambda: explain(timed, frame)) * len(trees) / len(timed) / len(rows)


def time_peers(path: Path, rows: Matrix, ours: Matrix) -> dict[str, float]:
    """CPU seconds per row of each peer that is installed and takes the model."""
    peers: dict[str, Peer] = {
        "XGBoost": converted_to_xgboost,
        TRAINERS[path.suffix]: trainer,
        "oneDAL": onedal,
        "WOODELF": woodelf,
    }
    seconds = {}
    for name, peer in peers.items():
        try:
            seconds[name] = peer(path, rows, ours)
        except (NotImplementedError, ModuleNotFoundError) as error:
            print(f"{name} does not take {path.name}: {error}", file=sys.stderr)
    return seconds
