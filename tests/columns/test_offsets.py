"""Offsets, by each library's own rule."""

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.ensemble import GradientBoostingRegressor

from silvic_ray import InputError, Predictor
from tests.applicants import FORESTS, NUMBERS, QUIET, applicants

X, CLAIMS = applicants(classes=3)
X = X[NUMBERS]
OFFSETS = np.log(np.random.default_rng(0).uniform(0.01, 1, len(X)).round(1).clip(0.01))


@pytest.mark.parametrize("rows", [5, 400])
def test_xgboost_starts_from_the_offset(device, rows):
    model = xgboost.XGBRegressor(n_estimators=20, objective="count:poisson", missing=0, n_jobs=1)
    model.fit(X, CLAIMS, base_margin=OFFSETS)
    predictor, some, offsets = Predictor(model, device, verify_rate=1), X[:rows], OFFSETS[:rows]
    want = model.predict(some, output_margin=True, base_margin=offsets)
    np.testing.assert_array_equal(predictor.predict(some, raw=True, offset=offsets), want)
    matrix = xgboost.DMatrix(some, base_margin=offsets, missing=0)
    want = model.get_booster().predict(matrix, pred_contribs=True)
    got = predictor.contributions(some.assign(offset=offsets), offset="offset")
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_large_offset_does_not_fail_the_checks():
    predictor = Predictor(FORESTS["xgboost"]().fit(X, CLAIMS > 0), verify_rate=1)
    assert predictor.contributions(X, offset=1e5 * OFFSETS)[:, -1].min() < -1e5


def test_several_outputs_take_an_offset_each():
    model, offsets = FORESTS["xgboost"]().fit(X, CLAIMS), OFFSETS[:, None] * [1, 2, 3]
    want = model.predict(X, output_margin=True, base_margin=offsets)
    predictor = Predictor(model, verify_rate=1)
    np.testing.assert_array_equal(predictor.predict(X, raw=True, offset=offsets), want)
    with pytest.raises(InputError, match="an offset of this model is a list of 3 numbers"):
        predictor.predict(X, offset=OFFSETS)


def test_the_others_add_it_last():
    model = lightgbm.LGBMRegressor(objective="poisson", n_estimators=9, verbose=-1, n_jobs=1)
    want = model.fit(X, CLAIMS, init_score=OFFSETS).predict(X, raw_score=True) + OFFSETS
    predictor = Predictor(model, precision="library", offset="offset", verify_rate=1)
    np.testing.assert_array_equal(predictor.predict(X.assign(offset=OFFSETS)), np.exp(want))

    pool = catboost.Pool(X, CLAIMS, baseline=OFFSETS)
    model = catboost.CatBoostRegressor(iterations=9, loss_function="Poisson", **QUIET).fit(pool)
    got = Predictor(model, precision="library", verify_rate=1).predict(X, True, offset=OFFSETS)
    np.testing.assert_array_equal(got, model.predict(pool, "RawFormulaVal"))


def test_scikit_learn_rounds_its_features_to_float32_but_not_the_offset():
    rows = X.fillna(0)
    model = GradientBoostingRegressor(n_estimators=5).fit(rows, CLAIMS)
    got = Predictor(model, precision="library", verify_rate=1).predict(rows, offset=OFFSETS)
    np.testing.assert_array_equal(got, model.predict(rows) + OFFSETS)


@pytest.mark.parametrize(
    ("forest", "offset", "words"),
    [
        ("lightgbm", np.where(X.index == 4, np.nan, 0), "row 4: .* is missing or infinite"),
        ("lightgbm", np.where(X.index == 4, -np.inf, 0), "row 4: .* is missing or infinite"),
        ("lightgbm", OFFSETS[1:], "399 offsets for 400 rows"),
        ("lightgbm", "exposure", "'exposure' for --offset is absent"),
        ("forest", OFFSETS, "an average of trees, so it takes no offset"),
    ],
)
def test_refusals(forest, offset, words):
    with pytest.raises(InputError, match=words):
        Predictor(FORESTS[forest]().fit(X, CLAIMS > 0)).predict(X, offset=offset)
