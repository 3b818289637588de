"""Models as people ship them: pipelines, CatBoost's categories, offsets and the library's bits.

`Predictor.predict` runs on one thread, on an Arrow table of the lake's types. A library gets the
same rows as a pandas frame, made outside the timing.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import joblib
import numpy as np
import pyarrow as pa

from benchmarks.lake import LAKE, Lake, fresh_lake
from benchmarks.measure import Result, check_agreement, race
from benchmarks.workloads import CACHE, WORKLOADS
from silvic_ray import Predictor

_ROWS, _PEER_ROWS, _TRAINING_ROWS = 100_000, 50_000, 30_000
_SMALL_LAKE = Lake("lake-300x31x24", 24, 300, 31)


def _table(lake: Lake, count: int, seed: int) -> pa.Table:
    """Decimals become floats, as neither scikit-learn nor CatBoost takes them."""
    table = lake.input_table(count, seed)
    floats = [f.with_type(pa.float64()) if pa.types.is_decimal(f.type) else f for f in table.schema]
    return table.cast(pa.schema(floats))


def _texts(lake: Lake) -> list[str]:
    return [name for name in lake.columns if name.startswith(("tier", "region"))]


def _frame(lake: Lake, table: pa.Table) -> Any:
    return table.to_pandas().astype({n: float for n in lake.columns if n.startswith("flag")})


def _fitted(name: str, lake: Lake, model: Any, prepare: Callable[[Any], Any] = lambda x: x) -> Any:
    if not (path := CACHE / f"{name}, {lake.name}.joblib").exists():
        table = _table(lake, _TRAINING_ROWS, seed=0)
        CACHE.mkdir(parents=True, exist_ok=True)
        joblib.dump(model.fit(prepare(_frame(lake, table)), lake.labels(lake.matrix(table))), path)
    return joblib.load(path)


def _result(
    case: str, actions: Mapping[str, Callable[[], Any]], rival: str | None = None
) -> Result:
    """One action is named "ours". The others may score fewer rows, starting from the first."""
    scores = {name: np.asarray(action()) for name, action in actions.items()}
    ours = scores["ours"]
    for name, theirs in scores.items():
        check_agreement(name, theirs.reshape(len(theirs), -1)[:, -1], ours[: len(theirs)])
    seconds = {name: spent / len(scores[name]) for name, spent in race(actions).items()}
    return Result(case, seconds.pop("ours"), seconds, rival=rival)


def _pipeline(lake: Lake, encoding: str, trainer: str, seed: int) -> Result:
    from lightgbm import LGBMClassifier
    from sklearn import preprocessing
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from xgboost import XGBClassifier

    encoder = {
        "one-hot": preprocessing.OneHotEncoder(handle_unknown="ignore"),
        "target": preprocessing.TargetEncoder(),
    }[encoding]
    forest = {
        "LightGBM": LGBMClassifier(n_estimators=lake.trees, num_leaves=lake.size or 31, verbose=-1),
        "XGBoost": XGBClassifier(n_estimators=lake.trees),
    }[trainer].set_params(n_jobs=1)
    numbers = make_pipeline(SimpleImputer(strategy="median"), preprocessing.StandardScaler())
    columns = make_column_transformer((encoder, _texts(lake)), remainder=numbers)
    name = f"{encoding} pipeline, {trainer}"
    model, table = _fitted(name, lake, make_pipeline(columns, forest)), _table(lake, _ROWS, seed)
    frame = _frame(lake, table[:_PEER_ROWS])
    ready = model[0].transform(frame)
    if hasattr(ready, "toarray"):
        ready = ready.toarray(order="F")
        ready[(ready == 0) & (trainer == "XGBoost")] = np.nan
    actions = {
        "ours": partial(Predictor(model, threads=1).predict, table[:_PEER_ROWS]),
        "its predict": partial(model.predict_proba, frame),
        "its bare forest": partial(
            Predictor(model[1], threads=1).predict, np.asfortranarray(ready)
        ),
    }
    return _result(f"{name}, {lake.name}", actions, rival="its predict")


def _categories(lake: Lake, seed: int) -> Result:
    import catboost
    import lignum

    def filled(frame: Any) -> Any:
        return frame.fillna(dict.fromkeys(_texts(lake), "none"))

    options = {"cat_features": _texts(lake), "verbose": 0, "allow_writing_files": False}
    model = _fitted("CatBoost", lake, catboost.CatBoostClassifier(lake.trees, **options), filled)
    model.save_model(path := str(CACHE / f"CatBoost, {lake.name}.json"), format="json")
    frame = filled(_frame(lake, _table(lake, _ROWS, seed)))
    table, other = pa.table(frame), lignum.load(path)
    actions = {
        "ours": partial(Predictor(model, threads=1).predict, table),
        "CatBoost": partial(model.predict_proba, frame, thread_count=1),
        "lignum": partial(other.predict, table, n_jobs=1),
    }
    return _result(f"CatBoost with categories, {lake.name}", actions)


def _precision(workload: Any, seed: int) -> Result:
    table = workload.input_table(_ROWS, seed)
    predictor = partial(Predictor, workload.model_file, threads=1, features=workload.columns)
    actions = {
        "ours": partial(predictor(precision="library").predict, table),
        "float32": partial(predictor().predict, table),
    }
    return _result(f"library precision, {workload.name}", actions)


def _linear_trees(lake: Lake, seed: int) -> Result:
    from lightgbm import LGBMClassifier

    forest = LGBMClassifier(n_estimators=lake.trees, linear_tree=True, verbose=-1, n_jobs=1)
    model = _fitted("linear trees", lake, forest, lambda frame: frame.drop(columns=_texts(lake)))
    frame = _frame(lake, _table(lake, _PEER_ROWS, seed)).drop(columns=_texts(lake))
    actions = {
        "ours": partial(Predictor(model, threads=1).predict, pa.table(frame)),
        "LightGBM": partial(model.predict_proba, frame),
    }
    return _result(f"linear trees, {lake.name}", actions)


def _offset_and_vector(seed: int) -> Result:
    import xgboost

    workload = WORKLOADS["xgboost-depth-6"]
    rows, booster = workload.rows(_ROWS, seed), xgboost.Booster({"nthread": 1})
    booster.load_model(workload.model_file)
    rows, offsets = np.ascontiguousarray(rows), np.random.default_rng(seed).normal(size=_ROWS)
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    predictor = Predictor(workload.model_file, threads=1, features="row", offset="offset")
    actions = {
        "ours": partial(predictor.predict, pa.table({"row": vectors, "offset": offsets})),
        "XGBoost": partial(booster.inplace_predict, rows, base_margin=offsets),
    }
    return _result(f"an offset and a column of vectors, {workload.name}", actions)


def run(only: str, seed: int) -> Iterator[Result]:
    lakes, rows_seed = (_SMALL_LAKE, LAKE, fresh_lake(seed)), seed + 1
    steps = (("one-hot", "LightGBM"), ("one-hot", "XGBoost"), ("target", "LightGBM"))
    kinds = [WORKLOADS[name] for name in ("small", "medium", "deep", "catboost")]
    cases: dict[str, list[Callable[[], Result]]] = {
        "pipeline": [partial(_pipeline, lake, *s, rows_seed) for lake in lakes for s in steps],
        "categories": [partial(_categories, lake, rows_seed) for lake in lakes],
        "precision": [partial(_precision, workload, rows_seed) for workload in (*kinds, LAKE)],
        "linear": [partial(_linear_trees, _SMALL_LAKE, rows_seed)],
        "offset": [partial(_offset_and_vector, rows_seed)],
    }
    return (case() for name, own in cases.items() if only in name for case in own)
