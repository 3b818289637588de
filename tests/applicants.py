"""A seeded table of loan applicants, and the models that people wrap around forests."""

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn import ensemble
from sklearn import preprocessing as steps
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

NUMBERS, TEXTS = ["income", "age", "debt"], ["city", "plan"]
QUIET = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
FORESTS = {
    "lightgbm": lambda: LGBMClassifier(n_estimators=12, min_child_samples=4, verbose=-1, n_jobs=1),
    "xgboost": lambda: XGBClassifier(n_estimators=12, max_depth=5, n_jobs=1),
    "catboost": lambda: CatBoostClassifier(iterations=12, depth=4, **QUIET),
    "forest": lambda: ensemble.RandomForestClassifier(6, max_depth=7, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=8, min_samples_leaf=4),
}


def applicants(seed=0, rows=400, dtype=np.float64, unseen=False, classes=2):
    """The rows and their labels. With `unseen`, the same rows have some new categories."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "income": rng.lognormal(10, 1, rows).round(-2).astype(dtype),
            "city": rng.choice([f"city {i}" for i in range(14)] + ["Köln"], rows),
            "age": rng.integers(18, 80, rows).astype(np.int8 if dtype == np.float32 else np.int64),
            "plan": rng.choice(["basic", "plus", "team"], rows, p=[0.6, 0.39, 0.01]),
            "debt": rng.normal(3, 2, rows).round(1).astype(dtype),
            "branch": rng.integers(1, 6, rows) * 10,
        }
    )
    risk = frame.debt / 2 - np.log(frame.income) + frame.age / 30 + (frame.plan == "plus")
    risk += frame.city.str.len() % 2 + frame.branch % 20 / 10 + rng.normal(size=rows)
    for name in ("income", "debt", "city"):
        is_missing = rng.random(rows) < 0.1
        frame[name], risk = frame[name].mask(is_missing), risk + is_missing
    if unseen:
        frame.loc[::7, "city"], frame.loc[::11, "plan"], frame.loc[::13, "branch"] = "new", "x", 7
    return frame, pd.qcut(risk, classes, labels=False)


def typical(forest, **options):
    numbers = make_pipeline(SimpleImputer(strategy="median"), steps.StandardScaler())
    texts = steps.OneHotEncoder(handle_unknown="ignore")
    branches = [("numbers", numbers, NUMBERS), ("texts", texts, [*TEXTS, "branch"])]
    return make_pipeline(ColumnTransformer(branches, **options), FORESTS[forest]())


def random_pipeline(seed):
    """A random pipeline in which every step can be folded."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def scaler():
        return pick(
            steps.StandardScaler(with_mean=pick(True, False)),
            steps.MinMaxScaler(clip=pick(True, False)),
            steps.RobustScaler(),
            steps.MaxAbsScaler(),
            "passthrough",
        )

    def encoder():
        return pick(
            steps.OneHotEncoder(handle_unknown="ignore", drop=pick(None, "first")),
            steps.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=20),
            steps.OrdinalEncoder(
                handle_unknown="use_encoded_value", unknown_value=pick(-1, np.nan)
            ),
            steps.TargetEncoder(),
        )

    fill = SimpleImputer(strategy=pick("mean", "median"), add_indicator=pick(True, False))
    fill_text = SimpleImputer(strategy=pick("constant", "most_frequent"))
    numbers = make_pipeline(*rng.permutation([pick(fill, "passthrough"), scaler()]).tolist())
    branches = [
        ("numbers", pick(numbers, make_pipeline(scaler(), scaler())), pick(NUMBERS, NUMBERS[:2])),
        ("texts", make_pipeline(pick(fill_text, "passthrough"), encoder()), TEXTS),
        ("codes", pick(encoder(), "drop", "passthrough"), ["branch"]),
    ]
    forest = pick(*FORESTS)
    is_sparse = forest in ("lightgbm", "xgboost") and pick(True, False)
    columns = ColumnTransformer(
        branches, remainder=pick("drop", "passthrough"), sparse_threshold=float(is_sparse)
    )
    after = "passthrough" if is_sparse else pick(scaler(), "passthrough")
    return make_pipeline(columns, after, FORESTS[forest]())


def assert_same_scores(got, want):
    """Close enough that no row can have taken another branch."""
    want = want[:, 1] if want.ndim == 2 and got.ndim == 1 else want
    np.testing.assert_allclose(got, want, rtol=2e-6, atol=2e-6)
