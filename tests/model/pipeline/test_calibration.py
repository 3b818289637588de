"""Calibrated classifiers and tuned thresholds, held against their own predictions."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import skops.io
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline

import silvic_ray
from silvic_ray import InputError, ModelError, Predictor
from tests.applicants import FORESTS, NUMBERS, applicants, assert_same_scores, typical

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, Y = applicants()
NEW = applicants(1, unseen=True)[0]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize("forest", FORESTS)
def test_members_side_by_side(forest, method, classes):
    labels = applicants(classes=classes)[1]
    model = CalibratedClassifierCV(FORESTS[forest](), method=method, cv=2).fit(X[NUMBERS], labels)
    predictor, rows = Predictor(skops.io.dumps(model), verify_rate=1), NEW[NUMBERS]
    assert_same_scores(predictor.predict(rows), model.predict_proba(rows))
    assert predictor.predict(rows[:0]).shape == predictor.predict(rows)[:0].shape


@pytest.mark.parametrize("shape", ["inside", "outside", "one", "frozen"])
def test_with_a_pipeline(shape, device):
    whole = typical("lightgbm", sparse_threshold=0)
    model = {
        "inside": lambda: make_pipeline(whole[0], CalibratedClassifierCV(whole[1], cv=3)),
        "outside": lambda: CalibratedClassifierCV(whole, cv=3),
        "one": lambda: CalibratedClassifierCV(whole, cv=2, ensemble=False),
        "frozen": lambda: CalibratedClassifierCV(FrozenEstimator(whole.fit(X, Y)), cv=2),
    }[shape]().fit(X, Y)
    predictor = Predictor(model, device, verify_rate=1)
    assert_same_scores(predictor.predict(NEW), model.predict_proba(NEW))

    contributions = predictor.contributions(NEW[:40]).reshape(40, -1, len(X.columns) + 1)
    largest = contributions.mean(axis=1)[:, :-1].max(axis=1)
    reasons = predictor.reasons(NEW[:40])["reason_1_value"].to_numpy()
    np.testing.assert_allclose(reasons[largest > 1e-4], largest[largest > 1e-4], atol=1e-5)


def test_isotonic_gets_the_librarys_precision():
    model = CalibratedClassifierCV(typical("lightgbm"), method="isotonic", cv=2).fit(X, Y)
    np.testing.assert_array_equal(Predictor(model).predict(X), model.predict_proba(X)[:, 1])
    assert Predictor(model, precision="float32").predict(X).dtype == np.float32
    with pytest.raises(InputError, match="calibrated for all its rounds"):
        Predictor(model, iterations=2)


def test_calibrators_from_another_version_are_refused(monkeypatch):
    model = CalibratedClassifierCV(FORESTS["forest"](), cv=2).fit(X[NUMBERS], Y)
    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.5.2")
        data = pickle.dumps(model)
    with pytest.raises(ModelError, match=r"calibrated with scikit-learn 1\.5\.2"):
        Predictor(data, trust_model=True)


THRESHOLDS = {
    "tuned": lambda inner: TunedThresholdClassifierCV(inner, scoring="f1_macro", cv=2),
    "fixed": lambda inner: FixedThresholdClassifier(inner, threshold=0.7),
    "first_class": lambda inner: FixedThresholdClassifier(inner, threshold=0.7, pos_label="no"),
    "raw": lambda inner: FixedThresholdClassifier(
        inner, threshold=0.3, pos_label="no", response_method="decision_function"
    ),
    "calibrated": lambda inner: FixedThresholdClassifier(
        CalibratedClassifierCV(inner, cv=2), threshold=0.3
    ),
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_a_threshold_chooses_the_class(name, tmp_path):
    model = THRESHOLDS[name](typical("histogram", sparse_threshold=0))
    skops.io.dump(model.fit(X, np.array(["no", "yes"])[Y]), tmp_path / "model.skops")
    NEW.to_parquet(tmp_path / "in.parquet")
    places = {"model": "model.skops", "input": "in.parquet", "output": "out"}
    silvic_ray.score(**{k: tmp_path / v for k, v in places.items()}, outputs="score,class")
    got = pd.read_parquet(tmp_path / "out")
    assert got["class"].tolist() == model.predict(NEW).tolist()
    assert_same_scores(got["score"].to_numpy(), model.predict_proba(NEW))
