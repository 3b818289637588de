"""With precision `library`, raw scores have the training library's own bits."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone

from silvic_ray import InputError, Predictor
from silvic_ray.verify.selftest import probe_values
from tests.model.formats import test_catboost, test_lightgbm, test_sklearn, test_xgboost


def assert_equal(got, want):
    np.testing.assert_array_equal(got, np.reshape(want, got.shape), strict=True)


@pytest.mark.parametrize("iterations", [None, 2])
@pytest.mark.parametrize("name", test_lightgbm.MODELS)
def test_lightgbm_models(name, iterations):
    booster = test_lightgbm.trained(name)
    iterations = iterations and min(iterations, booster.current_iteration())
    predictor = Predictor(booster, precision="library", iterations=iterations)
    rows = probe_values(predictor.forest, 500).T
    want = booster.predict(rows, raw_score=True, num_iteration=iterations)
    assert_equal(predictor.predict(rows, raw=True), want)
    want = booster.predict(rows, num_iteration=iterations)
    np.testing.assert_array_max_ulp(predictor.predict(rows), want, 4)


@pytest.mark.parametrize("scale", [1, 0.37])
@pytest.mark.parametrize("name", ["RMSE", "targets", "nan_high", "two", "three"])
def test_catboost_models(name, scale):
    kind, options, y = test_catboost.MODELS[name]
    model = kind(**test_catboost.QUICK | options | {"iterations": 150}).fit(test_catboost.X, y)
    model.set_scale_and_bias(scale, model.get_scale_and_bias()[1])
    for iterations in (150, 9):
        predictor = Predictor(model, precision="library", iterations=iterations)
        rows = probe_values(predictor.forest, 500).T
        want = model.predict(rows, "RawFormulaVal", ntree_end=iterations, thread_count=1)
        assert_equal(predictor.predict(rows, raw=True), want)


@pytest.mark.parametrize("name", test_sklearn.MODELS)
def test_scikit_learn(name):
    model, x, y = test_sklearn.MODELS[name]
    model = clone(model).set_params(random_state=0).fit(x, y)
    predictor = Predictor(model, precision="library")
    if not predictor.forest.averaged:
        want = model._raw_predict(np.asarray(x, predictor.forest.rules.precision))
        assert_equal(predictor.predict(x, raw=True), want)
    elif predictor.classes is None:
        assert_equal(predictor.predict(x), model.predict(x))
    else:
        got = predictor.predict(x).reshape(len(x), -1)
        assert_equal(got, model.predict_proba(x)[:, -got.shape[1] :])


def test_xgboost_adds_in_float32_already():
    booster = test_xgboost.trained(next(iter(test_xgboost.MODELS)))
    predictor = Predictor(booster, precision="library")
    rows = test_xgboost.finite_probes(predictor.forest)
    assert_equal(predictor.predict(rows), Predictor(booster).predict(rows))


def test_a_pickled_predictor_keeps_its_precision():
    predictor = Predictor(
        test_lightgbm.trained(next(iter(test_lightgbm.MODELS))), precision="library"
    )
    rows = probe_values(predictor.forest, 50).T
    assert_equal(pickle.loads(pickle.dumps(predictor)).predict(rows), predictor.predict(rows))


def test_an_unknown_precision():
    with pytest.raises(InputError, match="`precision` is 'float64', but it must be float32 or lib"):
        Predictor(test_lightgbm.trained(next(iter(test_lightgbm.MODELS))), precision="float64")
