"""LightGBM's linear trees."""

import re

import lightgbm
import numpy as np
import pytest

from silvic_ray import ModelError, Predictor
from tests.applicants import applicants

ROWS = applicants()[0].astype({"city": "category", "plan": "category"})


def trained(objective="regression", classes=3, **options):
    settings = {"linear_tree": True, "objective": objective, "verbose": -1, "num_threads": 1}
    data = lightgbm.Dataset(ROWS, applicants(classes=classes)[1])
    return lightgbm.train(settings | options, data, 12)


@pytest.mark.parametrize("iterations", [None, 5])
@pytest.mark.parametrize("options", [{}, {"objective": "multiclass", "num_class": 3}])
def test_scores_are_the_librarys(options, iterations):
    booster = trained(**options)
    predictor = Predictor(booster, precision="library", iterations=iterations, verify_rate=1)
    assert len(predictor.forest.linear.features)
    want = booster.predict(ROWS, raw_score=True, num_iteration=iterations)
    np.testing.assert_array_equal(predictor.predict(ROWS, raw=True), want)


def test_every_device_gives_the_references_bits(device):
    booster = trained()
    got = Predictor(booster, device, verify_rate=1).predict(ROWS)
    np.testing.assert_allclose(got, booster.predict(ROWS), atol=1e-6)


def test_contributions_and_a_damaged_term_are_refused():
    booster = trained()
    with pytest.raises(ModelError, match="linear trees"):
        Predictor(booster).contributions(ROWS)
    with pytest.raises(ModelError, match="a linear feature index out of range"):
        Predictor(booster.model_to_string().replace("leaf_features=0", "leaf_features=9").encode())


def test_a_huge_leaf_count_in_an_ordinary_tree_is_refused_before_it_takes_memory():
    text = trained().model_to_string().replace("is_linear=1", "is_linear=0", 1)
    text = re.sub(r"num_leaves=\d+", "num_leaves=2000000000", text, count=1)
    with pytest.raises(ModelError, match="num_features"):
        Predictor(text.encode())
