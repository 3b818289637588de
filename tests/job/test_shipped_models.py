"""Whole jobs with pipelines, CatBoost's categories, offsets and vectors, and their audits."""

from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from catboost import CatBoostClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.pipeline import make_pipeline

import silvic_ray
from silvic_ray import InputError
from silvic_ray.model.formats import lightgbm as reader
from tests.applicants import FORESTS, NUMBERS, QUIET, TEXTS, applicants, assert_same_scores, typical
from tests.commandline import command
from tests.forests import random_forest
from tests.model.pipeline.test_steps import Ratio

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, Y = applicants()
NEW = applicants(1, unseen=True)[0]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def score(rows, kind="parquet", **options):
    getattr(rows.reset_index(names="id"), f"to_{kind}")(f"in.{kind}", index=False)
    report = silvic_ray.score(model="model", input=f"in.{kind}", output="out", keep="id", **options)
    return report, pd.read_parquet("out").set_index("id")


def assert_audit_passes(capsys, *flags):
    code, out, errors = command(capsys, "verify", "out", "--against-library", *flags)
    assert code == 0, errors
    assert "agrees with the reference" in out


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_pipeline_speaks_of_the_raw_columns(kind, capsys):
    model = typical("xgboost").set_params(columntransformer__texts__handle_unknown="error")
    skops.io.dump(model.fit(X, Y), "model")
    rows = X.assign(plan=X.plan.mask(X.index == 9, "gold"))
    report, got = score(rows, kind, outputs="score,reasons", max_bad_rows=1)
    assert_same_scores(got.score.to_numpy(), model.predict_proba(X.drop(9)))
    assert set(got.reason_1.dropna()) <= set(X)
    features = {feature["name"]: feature for feature in report["features"]}
    assert list(features) == list(X)
    assert features["city"]["missing_rate"] == pytest.approx(X.city.drop(9).isna().mean(), 1e-3)
    assert (
        X.income.min() <= min(edges := features["income"]["edges"]) < max(edges) <= X.income.max()
    )
    assert_audit_passes(capsys)
    assert "all folded into reading" in command(capsys, "inspect", "model")[1]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_users_own_step_in_a_calibrated_pickle(kind, capsys):
    inner = make_pipeline(Ratio(), typical("lightgbm"))
    joblib.dump(model := CalibratedClassifierCV(inner, method="isotonic", cv=2).fit(X, Y), "model")
    _, got = score(NEW, kind, trust_model=True, features=list(X), outputs="score,class")
    np.testing.assert_array_equal(got.score, model.predict_proba(NEW)[:, 1])
    assert_audit_passes(capsys, "--trust-model")


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_catboosts_categories(kind, capsys):
    model = CatBoostClassifier(iterations=40, cat_features=[*TEXTS, "branch"], **QUIET)
    model.fit(X.fillna({"city": "nan"}), Y).save_model("model")
    rows = NEW.fillna({"city": "nan"})
    report, got = score(rows, kind, outputs="score,contributions")
    assert_same_scores(got.score.to_numpy(), model.predict_proba(rows))
    (city,) = (feature for feature in report["features"] if feature["name"] == "city")
    assert city["unseen_rate"] == pytest.approx((rows.city == "new").mean(), 1e-3)
    assert_audit_passes(capsys)
    if kind == "csv":
        with pytest.raises(InputError, match="spaces or quotes may or may not be part"):
            score(rows.assign(city=" " + rows.city), kind, overwrite=True)


@pytest.mark.parametrize("option", ["offset", "features"])
def test_a_csv_column_is_no_list(option):
    Path("in.csv").write_text("x0,x1,lists\n1,2,3\n")
    forest = random_forest(features=2, outputs=3)
    with pytest.raises(InputError, match=r"in\.csv: .* 'lists' is text"):
        silvic_ray.score(model=forest, input="in.csv", output="out", **{option: "lists"})


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_missing_offset_is_a_bad_row(kind, capsys):
    offsets = np.log(X.age / 80)
    model = xgboost.XGBRegressor(n_estimators=9, objective="count:poisson", n_jobs=1)
    model.fit(X[NUMBERS], Y, base_margin=offsets)
    Path("model").write_bytes(model.get_booster().save_raw("ubj"))
    rows, options = X.assign(exposure=offsets.mask(X.index == 5)), {"outputs": "raw_score,reasons"}
    report, got = score(rows, kind, offset="exposure", max_bad_rows=1, **options)
    want = model.predict(X[NUMBERS], output_margin=True, base_margin=offsets)
    assert report["rows_rejected"] == 1
    np.testing.assert_array_equal(got.raw_score, np.delete(want, 5))
    assert_audit_passes(capsys)
    with pytest.raises(InputError, match="--overwrite"):
        silvic_ray.score(model="model", input=f"in.{kind}", output="out", keep="id", **options)


def test_a_column_of_vectors(capsys):
    model = FORESTS["lightgbm"]().fit(matrix := X[NUMBERS].to_numpy(), Y)
    model.booster_.save_model("model")
    report, got = score(pd.DataFrame({"v": [*matrix, [1.0]]}), features="v", max_bad_rows=1)
    assert_same_scores(got.score.to_numpy(), model.predict_proba(matrix))
    assert report["rows_rejected"] == 1
    assert_audit_passes(capsys)


def test_an_unknown_objective_gives_raw_scores_only():
    booster = FORESTS["lightgbm"]().fit(X[NUMBERS], Y).booster_
    Path("model").write_text(
        booster.model_to_string().replace("objective=binary", "objective=newer")
    )
    with pytest.raises(InputError, match=r"objective 'newer' is not known.*ask for `raw_score`"):
        score(X)
    _, got = score(X, outputs="raw_score")
    assert_same_scores(got.raw_score.to_numpy(), booster.predict(X[NUMBERS], raw_score=True))


@pytest.mark.parametrize("forest", FORESTS)
def test_any_wrapper_is_audited_against_its_library(forest, capsys):
    skops.io.dump(FORESTS[forest]().fit(X[NUMBERS], Y), "model")
    score(NEW)
    assert_audit_passes(capsys)


def test_a_misread_model_fails_only_against_its_library(monkeypatch, capsys):
    def misread(trees, right=reader._tree_arrays):
        arrays = right(trees)
        return arrays | {"missing_left": ~arrays["missing_left"]}

    monkeypatch.setattr(reader, "_tree_arrays", misread)
    FORESTS["lightgbm"]().fit(X[NUMBERS], Y).booster_.save_model("model")
    score(X)
    assert command(capsys, "verify", "out")[0] == 0
    code, _, errors = command(capsys, "verify", "out", "--against-library")
    assert code == 3 and "LightGBM gives" in errors
