"""`Predictor.contributions` and `Predictor.leaves` equal each training library's own."""

import json

import catboost
import lightgbm
import numpy as np
import pyarrow.parquet as pq
import pytest
import xgboost
from sklearn.base import clone

from silvic_ray import Predictor
from silvic_ray.columns.binding import bind
from silvic_ray.columns.values import table_values
from silvic_ray.verify.selftest import probe_values
from tests.model.formats import test_catboost, test_lightgbm, test_sklearn, test_xgboost
from tests.model.test_cases import CASES


def assert_close(got, want):
    assert got.dtype == np.float32
    allowed = 1e-5 * max(np.abs(want).max(), 1e-3)
    np.testing.assert_allclose(got, np.reshape(want, got.shape), rtol=0, atol=allowed)


@pytest.mark.parametrize("iterations", [None, 1])
@pytest.mark.parametrize("name", test_lightgbm.MODELS)
def test_lightgbm_models(name, iterations):
    booster = test_lightgbm.trained(name)
    predictor = Predictor(booster, iterations=iterations)
    rows = probe_values(predictor.forest, 200, special=0.2).T
    want = booster.predict(rows, pred_contrib=True, num_iteration=iterations)
    assert_close(predictor.contributions(rows), want)
    want = booster.predict(rows, pred_leaf=True, num_iteration=iterations)
    np.testing.assert_array_equal(predictor.leaves(rows), want)


@pytest.mark.parametrize("name", test_xgboost.MODELS)
def test_xgboost_models(name):
    booster = test_xgboost.trained(name)
    predictor = Predictor(booster)
    rows = test_xgboost.finite_probes(predictor.forest)[:200]
    matrix, got = test_xgboost.matrix(name, rows), predictor.contributions(rows)
    want = booster.predict(matrix, pred_leaf=True)
    np.testing.assert_array_equal(predictor.leaves(rows), want.reshape(len(rows), -1))
    if name.startswith("vector"):
        # This XGBoost has no SHAP values for vector leaves.
        assert_close(got.sum(axis=-1), booster.predict(matrix, output_margin=True))
    else:
        assert_close(got, booster.predict(matrix, pred_contribs=True))


@pytest.mark.parametrize("depth", [3, 7])
@pytest.mark.parametrize("name", ["RMSE", "targets", "nan_high", "ignored", "two", "three"])
def test_catboost_models(name, depth):
    kind, options, y = test_catboost.MODELS[name]
    model = kind(**test_catboost.QUICK | options | {"depth": depth}).fit(test_catboost.X, y)
    predictor = Predictor(model)
    assert depth == 3 or not predictor.forest.covers().splits.all()
    rows = probe_values(predictor.forest, 200).T
    want = model.get_feature_importance(catboost.Pool(rows), type="ShapValues", thread_count=1)
    assert_close(predictor.contributions(rows), want)
    np.testing.assert_array_equal(predictor.leaves(rows), model.calc_leaf_indexes(rows))


# The shap package refuses the first two. Its values for the third do not add up to the raw score.
NOT_IN_SHAP = {"boosted_three", "boosted_zero", "boosted_exponential"}


@pytest.mark.parametrize("name", sorted(test_sklearn.MODELS.keys() - NOT_IN_SHAP))
def test_scikit_learn_models(name):
    shap = pytest.importorskip("shap")
    model, x, y = test_sklearn.MODELS[name]
    model = clone(model).set_params(random_state=0).fit(x, y)
    predictor, explainer = Predictor(model), shap.TreeExplainer(model)
    values = explainer.shap_values(x, check_additivity=False).reshape(*x.shape, -1)
    bias = np.broadcast_to(explainer.expected_value, values[:, :1].shape)
    # The package gives both classes of a binary forest, and we give the second.
    want = np.hstack([values, bias]).swapaxes(1, 2)[:, -predictor.forest.output_count :]
    assert_close(predictor.contributions(x), want)
    if hasattr(model, "apply"):
        np.testing.assert_array_equal(predictor.leaves(x), model.apply(x).reshape(len(x), -1))


SCORED_CASES = [f for f in CASES if "refuse" not in json.loads((f / "case.json").read_text())]


@pytest.mark.parametrize("folder", SCORED_CASES, ids=[folder.name for folder in SCORED_CASES])
def test_case(folder):
    path = folder / json.loads((folder / "case.json").read_text())["model"]
    predictor, rows = (
        Predictor(path, verify_rate=0.05),
        pq.read_table(folder / "rows.parquet")[:300],
    )
    forest, got = predictor.forest, predictor.contributions(rows)
    raw = np.array(pq.read_table(folder / "expected.parquet")["raw"][:300].to_pylist())
    assert_close(got.sum(axis=-1), raw)

    # The libraries get the numbers and category codes that the columns stand for.
    binding = bind(forest, rows.schema, None, None)
    matrix = np.column_stack(table_values(binding, rows, binding.locate(rows.schema))[0])
    if forest.format == "LightGBM":
        booster = lightgbm.Booster(model_str=path.read_text())
        leaves = booster.predict(matrix, pred_leaf=True, num_iteration=forest.round_count)
        assert_close(
            got, booster.predict(matrix, pred_contrib=True, num_iteration=forest.round_count)
        )
    else:
        booster = xgboost.Booster(model_file=path)[: forest.round_count]
        data = xgboost.DMatrix(matrix.clip(-3e38, 3e38), feature_types=booster.feature_types)
        leaves = booster.predict(data, pred_leaf=True, validate_features=False)
        # Before 3.4, XGBoost ignores the weights of dart's trees in a file that 3.4 wrote.
        if forest.leaf_width == 1 and not folder.name.startswith("xgb34"):
            assert_close(got, booster.predict(data, pred_contribs=True, validate_features=False))
    np.testing.assert_array_equal(predictor.leaves(rows), leaves.reshape(len(rows), -1))
