"""CatBoost's categorical features: one-hot, target statistics and their combinations."""

import json

import catboost
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from silvic_ray import InputError, ModelError, Predictor
from silvic_ray.columns.hashing import hashes
from silvic_ray.verify.cityhash import category_hash
from tests.applicants import QUIET, applicants

CATEGORIES = ["city", "plan", "branch", "is_young"]
MODELS = {
    "default": {"loss_function": "Logloss"},
    "one_hot": {"loss_function": "Logloss", "one_hot_max_size": 20},
    "mixed": {"loss_function": "Logloss", "one_hot_max_size": 3, "nan_mode": "Max"},
    "classes": {"loss_function": "MultiClass"},
    "depthwise": {"loss_function": "RMSE", "grow_policy": "Depthwise"},
    "every_statistic": {
        "loss_function": "RMSE",
        "simple_ctr": ["Buckets:TargetBorderCount=2", "BinarizedTargetMeanValue", "Counter"],
        "combinations_ctr": ["Borders:TargetBorderCount=2:Prior=0.3", "Counter:Prior=2"],
    },
}


def table(**options):
    rows, labels = applicants(rows=600, **options)
    return rows.assign(city=rows.city.fillna("nan"), is_young=rows.age < 30), labels


def trained(name):
    rows, labels = table(classes=2 if MODELS[name]["loss_function"] == "Logloss" else 3)
    options = MODELS[name] | QUIET | {"iterations": 200, "depth": 4, "cat_features": CATEGORIES}
    return catboost.CatBoost(options).fit(rows, labels)


@pytest.mark.parametrize("name", MODELS)
def test_raw_scores_leaves_and_contributions_are_the_librarys(name):
    model, rows = trained(name), pd.concat([table()[0], table(seed=1, unseen=True)[0]])
    predictor = Predictor(model, precision="library", verify_rate=0.2)
    want = model.predict(rows, "RawFormulaVal")
    np.testing.assert_array_equal(predictor.predict(rows, raw=True), want)
    pool = catboost.Pool(some := rows[::40], cat_features=CATEGORIES)
    np.testing.assert_array_equal(predictor.leaves(some), model.calc_leaf_indexes(pool))
    want = model.get_feature_importance(pool, type="ShapValues")
    # CatBoost's own values for depthwise trees do not add up to its raw score.
    allowed = 0.1 if name == "depthwise" else 2e-5
    np.testing.assert_allclose(predictor.contributions(some), want, atol=allowed)


def test_every_device_file_and_kind_of_column(device, tmp_path):
    model, rows = trained("mixed"), table(seed=1, unseen=True)[0]
    want = Predictor(model).predict(rows)
    parts = [
        p.kind for one in Predictor(model).forest.inputs.derivation.projections for p in one[0]
    ]
    assert {"hash", "equal", "above", "above_or_missing"} == set(parts)
    for kind in ("cbm", "json"):
        model.save_model(str(tmp_path / kind), format=kind)
        predictor = Predictor(tmp_path / kind, device, verify_rate=0.1)
        coded = rows.astype({"city": "category", "branch": "category"})
        for other in (coded, pl.from_pandas(rows), rows.astype({"branch": str}), rows.to_numpy()):
            np.testing.assert_array_equal(predictor.predict(other), want)


def test_both_hashes_are_catboosts_at_every_length(tmp_path):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abc é"), length)) for length in range(200)]
    pool = catboost.Pool(pd.DataFrame({"text": texts}), rng.random(200), cat_features=[0])
    model = catboost.CatBoostRegressor(iterations=1, **QUIET).fit(pool)
    model.save_model(str(tmp_path / "model"), format="json", pool=pool)
    saved = json.loads((tmp_path / "model").read_text())["features_info"]["cat_features_hash"]
    by_text = {item["value"]: (item["hash"] + 2**31) % 2**32 - 2**31 for item in saved}
    want = [by_text[text] for text in texts]
    assert [category_hash(text.encode()) for text in texts] == want
    assert hashes(pa.array(texts)[1:]).tolist() == want[1:]


def test_what_catboost_refuses_is_refused():
    predictor, rows = Predictor(trained("default")), table()[0]
    with pytest.raises(InputError, match="row 3: column 'city' is missing"):
        predictor.predict(rows.assign(city=rows.city.mask(rows.index == 3)))
    with pytest.raises(InputError, match="'branch' is double, but a category of CatBoost's"):
        predictor.predict(rows.astype({"branch": float}))


@pytest.mark.parametrize("key", ["ctr_type", "combination_element", "split_type"])
def test_an_unknown_kind_is_refused(key, tmp_path):
    trained("default").save_model(str(tmp_path / "model"), format="json")
    text = (tmp_path / "model").read_text().replace(f'"{key}":"', f'"{key}":"New')
    with pytest.raises(ModelError, match=r"not known \(New"):
        Predictor(text.encode())
