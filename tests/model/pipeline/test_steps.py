"""Pipelines, compared with their own `predict` on training rows, whose values lie on thresholds."""

import io
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skops.io
from catboost import CatBoostClassifier
from sklearn import config_context, ensemble
from sklearn import preprocessing as steps
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from silvic_ray import InputError, ModelError, Predictor, WrongScoreError
from silvic_ray.columns.derived import folding
from silvic_ray.columns.derived.own_steps import OwnSteps
from silvic_ray.model import load_forest
from tests.applicants import (
    FORESTS,
    NUMBERS,
    QUIET,
    TEXTS,
    applicants,
    assert_same_scores,
    random_pipeline,
    typical,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, Y = applicants()
NEW = applicants(unseen=True)[0]


def check(model, rows=NEW, **options):
    predictor = Predictor(model, verify_rate=1, **options)
    assert_same_scores(predictor.predict(rows), model.predict_proba(rows))
    return predictor


@pytest.fixture
def only_folded(monkeypatch):
    monkeypatch.delattr(OwnSteps, "values")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("seed", range(24))
def test_random_pipelines_are_folded(seed, dtype, only_folded):
    model = random_pipeline(seed).fit(*applicants(seed, dtype=dtype, classes=2 + seed % 5 // 4))
    predictor = check(model, applicants(seed, dtype=dtype, unseen=True)[0])
    other = applicants(seed, dtype=np.float32 if dtype is np.float64 else np.float64)[0]
    assert_same_scores(predictor.predict(other), model.predict_proba(other))


def test_every_device_and_kind_of_table(device, only_folded):
    model = typical("xgboost", sparse_threshold=1).fit(X, Y)
    predictor, want = check(model, device=device), model.predict_proba(NEW)
    coded = NEW.astype({"city": "category", "branch": "category"})
    for rows in (pl.from_pandas(NEW), pa.table(coded), coded[coded.columns[::-1]]):
        assert_same_scores(predictor.predict(rows), want)
    assert_same_scores(predictor.predict(NEW.to_numpy()), want)
    assert predictor.predict(NEW[:0]).shape == (0,)


class Ratio(TransformerMixin, BaseEstimator):
    """A typical hand-written transformer, which does not record the names of its input columns."""

    def fit(self, rows, labels=None):
        self.is_fitted_ = True
        return self

    def transform(self, rows):
        return rows.assign(debt=rows.debt / rows.age, plan=rows.plan.str.lower())


def beside_one_hot(step, columns):
    one_hot = steps.OneHotEncoder(handle_unknown="ignore")
    return [make_column_transformer((one_hot, TEXTS), (step, columns))]


def prepared():
    return typical("lightgbm", sparse_threshold=0)[0]


UNKNOWN_STEPS = {
    "ufunc": lambda: beside_one_hot(steps.FunctionTransformer(np.sqrt), ["income", "age"]),
    "power": lambda: beside_one_hot(steps.PowerTransformer(), NUMBERS),
    "bins": lambda: beside_one_hot(steps.KBinsDiscretizer(), ["age"]),
    "words": lambda: beside_one_hot(TfidfVectorizer(), "plan"),
    "both_ways": lambda: beside_one_hot(
        make_column_transformer((steps.TargetEncoder(), [0]), ("passthrough", [0])), ["age"]
    ),
    "token": lambda: beside_one_hot(SimpleImputer(missing_values=10), ["branch"]),
    "selection": lambda: [prepared(), SelectKBest(k=9)],
    "components": lambda: [prepared(), PCA(4)],
    "sparse_scaler": lambda: [
        typical("lightgbm", sparse_threshold=1)[0],
        steps.StandardScaler(with_mean=False),
    ],
}


@pytest.mark.parametrize("forest", ["lightgbm", "xgboost"])
@pytest.mark.parametrize("name", UNKNOWN_STEPS)
def test_any_other_step_runs_itself(name, forest):
    check(make_pipeline(*UNKNOWN_STEPS[name](), FORESTS[forest]()).fit(X, Y))


def test_a_users_own_first_step_needs_its_columns_listed():
    model = make_pipeline(Ratio(), typical("forest")).fit(X, Y)
    with pytest.raises(ModelError, match="list them all, in order, with --features"):
        Predictor(model)
    predictor = check(model, features=list(X))
    assert_same_scores(pickle.loads(pickle.dumps(predictor)).predict(X), model.predict_proba(X))


def test_a_step_gets_timestamps_as_they_are():
    rows = X.assign(day=pd.Timestamp("2026-01-01") + pd.to_timedelta(X.age, "D"))
    month = steps.FunctionTransformer(lambda frame: frame.day.dt.month.to_frame())
    check(make_pipeline(*beside_one_hot(month, ["day"]), FORESTS["forest"]()).fit(rows, Y), rows)


@pytest.mark.parametrize("forest", ["lightgbm", "xgboost", "histogram", "catboost"])
def test_a_forest_that_takes_categories_itself(forest, only_folded):
    rows, texts = X.astype(dict.fromkeys(TEXTS, "category")), "passthrough"
    last = FORESTS[forest]()
    if forest == "catboost":
        last = CatBoostClassifier(iterations=30, cat_features=TEXTS, **QUIET)
        rows, texts = X, SimpleImputer(strategy="constant", fill_value="none")
    elif forest == "xgboost":
        last.set_params(enable_categorical=True)
    branches = [("numbers", steps.StandardScaler(), NUMBERS), ("texts", texts, TEXTS)]
    columns = ColumnTransformer(branches, verbose_feature_names_out=False)
    model = make_pipeline(columns.set_output(transform="pandas"), last).fit(rows, Y)
    predictor = check(model, rows)
    if forest == "xgboost":
        with pytest.raises(InputError, match="row 0: column 'city' holds a category not seen"):
            predictor.predict(NEW)
    else:
        check(model, NEW if forest == "catboost" else NEW.astype(dict.fromkeys(TEXTS, "category")))


def test_frames_by_the_global_setting():
    with config_context(transform_output="pandas"):
        last = make_column_transformer((steps.PowerTransformer(), ["debt", "age"]))
        model = make_pipeline(SimpleImputer(), last, FORESTS["forest"]()).fit(X[NUMBERS], Y)
        want = model.predict_proba(X[NUMBERS])
    assert_same_scores(Predictor(model, verify_rate=1).predict(X), want)


def test_fitted_on_an_array_or_in_a_search(only_folded):
    model = make_pipeline(SimpleImputer(), steps.MinMaxScaler(), FORESTS["xgboost"]())
    check(model.fit(rows := X[NUMBERS].to_numpy(np.float32), Y), rows)
    search = GridSearchCV(typical("forest"), {"randomforestclassifier__max_depth": [2, 4]}, cv=2)
    check(search.fit(X, Y))


def test_none_as_a_category(only_folded):
    def with_none(frame):
        return frame.assign(city=frame.city.astype(object).where(frame.city.notna(), None))

    check(typical("forest").fit(with_none(X), Y), with_none(NEW))
    bare = ensemble.HistGradientBoostingClassifier(max_iter=9, categorical_features=TEXTS)
    check(bare.fit(with_none(X), Y), with_none(NEW))
    both = with_none(X)
    both.loc[:3, "city"] = np.nan
    with pytest.raises(ModelError, match="both None and NaN"):
        Predictor(typical("forest").fit(both, Y))


def test_a_dropped_column_is_not_needed():
    selected = make_column_transformer((SimpleImputer(), make_column_selector("income|age")))
    model = make_pipeline(selected, FORESTS["forest"]()).fit(X, Y)
    predictor = Predictor(skops.io.dumps(model))
    assert predictor.feature_names == ["income", "age"]
    assert_same_scores(predictor.predict(X[["age", "income"]]), model.predict_proba(X))


@pytest.mark.parametrize("own", [[], [steps.Binarizer(threshold=0.5)]], ids=["folded", "run"])
@pytest.mark.parametrize(
    ("column", "value"), [("plan", "gold"), ("plan", None), ("age", np.inf), ("age", np.nan)]
)
def test_a_row_that_the_pipeline_refuses_is_a_bad_row(column, value, own):
    columns = make_column_transformer(
        (make_pipeline(steps.OneHotEncoder(), *own), ["plan"]),
        (make_pipeline(steps.StandardScaler(), *own), ["age"]),
    )
    model = make_pipeline(columns, ensemble.GradientBoostingClassifier(n_estimators=9)).fit(X, Y)
    rows = X.astype({"age": float})
    rows.loc[17, column] = value
    with pytest.raises(ValueError):
        model.predict(rows)
    with pytest.raises(InputError, match=f"row 17: column '[^']*{column}"):
        Predictor(model).predict(rows)


def test_steps_that_fail_on_every_row_are_not_taken_for_bad_rows():
    model = make_pipeline(Ratio(), typical("forest")).fit(X, Y)
    with pytest.raises(InputError, match=r"the pipeline's steps .*AttributeError"):
        Predictor(model, features=list(X)).predict(X.assign(plan=1))


def test_the_verifier_runs_the_steps_themselves(monkeypatch):
    def swapped(source, feature, table, right=folding._looked_up):
        return right(source, feature, np.roll(table, 1))

    monkeypatch.setattr(folding, "_looked_up", swapped)
    with pytest.raises(WrongScoreError):
        Predictor(typical("lightgbm").fit(X, Y), verify_rate=0.1).predict(X)


def test_contributions_and_reasons_name_the_raw_columns():
    model = typical("lightgbm", sparse_threshold=0).fit(X, Y)
    derived = model[-1].predict(model[0].transform(NEW), pred_contrib=True)
    owners = [name.split("__")[1].split("_")[0] for name in model[0].get_feature_names_out()]
    want = pd.DataFrame(derived[:, :-1].T).groupby(np.array(owners)).sum().T[list(X)]
    predictor = Predictor(model, verify_rate=1)
    np.testing.assert_allclose(predictor.contributions(NEW)[:, :-1], want, atol=1e-5)
    first = want.idxmax(axis=1).where(want.max(axis=1) > 1e-5)
    assert predictor.reasons(NEW)["reason_1"].to_pandas().equals(first)


def test_mixed_columns_have_reasons_only_as_a_group():
    model = make_pipeline(*beside_one_hot(PCA(1), ["age", "branch"]), FORESTS["forest"]()).fit(X, Y)
    for method in (Predictor.reasons, Predictor.contributions):
        with pytest.raises(InputError, match="may mix the columns 'age', 'branch'"):
            method(Predictor(model), X)
    grouped = Predictor(model, reason_groups={"profile": ["age", "branch"]}, verify_rate=1)
    assert set(grouped.reasons(X)["reason_1"].to_pylist()) - {None} == {"profile", *TEXTS}


@pytest.mark.parametrize("forest", FORESTS)
def test_files_give_the_objects_fingerprint(forest):
    model, file = typical(forest, sparse_threshold=0).fit(X, Y), io.BytesIO()
    joblib.dump(model, file)
    saved = load_forest(skops.io.dumps(model)), load_forest(file.getvalue(), trust_model=True)
    assert {one.fingerprint for one in saved} == {load_forest(model).fingerprint}
    model[0].transformers_[0][1][1].mean_[0] += 1
    assert load_forest(model).fingerprint != saved[0].fingerprint


def test_an_untrusted_file_runs_no_step_that_can_read_files(tmp_path):
    (tmp_path / "note").write_text("some words")
    rows = X.assign(note=str(tmp_path / "note"))
    model = make_pipeline(*beside_one_hot(TfidfVectorizer(input="filename"), "note"))
    data = skops.io.dumps(make_pipeline(model, FORESTS["forest"]()).fit(rows, Y))
    with pytest.raises(ModelError, match=r"would run its .*TfidfVectorizer; give --trust-model"):
        load_forest(data)
    assert load_forest(data, trust_model=True).inputs.features[-1].name == "note"
