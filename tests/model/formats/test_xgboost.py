"""Raw scores are XGBoost's margins, bit for bit, from JSON, UBJ and objects."""

import json
import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xgboost

from silvic_ray import InputError, Predictor
from silvic_ray.columns.values import matrix_values
from silvic_ray.errors import ModelError
from silvic_ray.model import load_forest
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from tests.forests import assert_same_bits
from tests.model.sums import assert_split_covers_add_up, mean_scores, reached_leaves

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.standard_normal((400, 3)), RNG.integers(40, size=400)])
Y = X[:, 0] + X[:, 1] * X[:, 2] + np.sin(X[:, 3])
X[RNG.random(X.shape) < 0.1] = np.nan
POSITIVE, BINARY, CLASS = np.exp(Y / 4), (Y > 0.5) * 1, np.digitize(Y, [-1, 1])
PAIR = np.column_stack([Y, POSITIVE])

LEAF_LINE = r"(\d+):leaf=.*,cover=(.*)"
SOFTPROB = {"objective": "multi:softprob", "num_class": 3}
VECTOR = {"multi_strategy": "multi_output_tree"}
ON_POSITIVE = ["reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:gamma"]
ON_POSITIVE += ["reg:absoluteerror", "reg:tweedie", "count:poisson", "survival:cox", "survival:aft"]
ON_BINARY = ["binary:logistic", "binary:logitraw", "binary:hinge", "reg:logistic"]
ON_BINARY += ["rank:pairwise", "rank:ndcg", "rank:map"]
MODELS = {
    **{name: ({"objective": name}, POSITIVE) for name in ON_POSITIVE},
    **{name: ({"objective": name}, BINARY) for name in ON_BINARY},
    "softprob": (SOFTPROB, CLASS),
    "softmax": (SOFTPROB | {"objective": "multi:softmax"}, CLASS),
    "quantiles": ({"objective": "reg:quantileerror", "quantile_alpha": [0.4, 0.5, 0.6]}, Y),
    "extreme_base": ({"objective": "binary:logistic", "base_score": 1e-8}, BINARY),
    "dart": ({"booster": "dart", "rate_drop": 0.4}, Y),
    "pruned": ({"tree_method": "exact", "gamma": 5}, Y),
    "one_leaf": ({"gamma": 1e9}, Y),
    "parallel": (SOFTPROB | {"num_parallel_tree": 3, "subsample": 0.6}, CLASS),
    "targets": ({}, PAIR),
    "vector_targets": (VECTOR, PAIR),
    "vector_classes": (VECTOR | SOFTPROB, CLASS),
    "sets": ({}, Y),
    "sets_of_one": ({"max_cat_to_onehot": 100}, Y),
}


def matrix(name, x, **options):
    kinds = list("qqqc") if name.startswith("sets") else None
    return xgboost.DMatrix(x, feature_types=kinds, enable_categorical=True, nthread=1, **options)


@cache
def trained(name):
    options, y = MODELS[name]
    bounds = {"label_lower_bound": y, "label_upper_bound": y} if name == "survival:aft" else {}
    return xgboost.train(
        {"nthread": 1, "max_depth": 4} | options, matrix(name, X, label=y, **bounds), 6
    )


def finite_probes(forest, dtype=np.float32):
    """Probe rows clipped to finite values, because a DMatrix refuses infinities."""
    return probe_values(forest, 1000, dtype).T.clip(-1e30, 1e30)


@pytest.mark.parametrize(("syntax", "dtype"), [("json", np.float32), ("ubj", np.float64)])
@pytest.mark.parametrize("name", MODELS)
def test_raw_scores_are_xgboosts_margins(name, syntax, dtype):
    booster = trained(name)
    forest = load_forest(booster.save_raw(syntax))
    rows = finite_probes(forest)
    # The thresholds' float32 neighbours, and float64 values halfway to the next ones.
    rows = np.vstack([rows, (rows.astype(dtype) + np.nextafter(rows, np.inf)) / 2])
    raw = reference.raw_scores(forest, matrix_values(forest, rows)[0])
    assert_same_bits(raw.squeeze(), booster.predict(matrix(name, rows), output_margin=True))
    want = booster.predict(matrix(name, rows))
    np.testing.assert_allclose(forest.link(raw).squeeze(), want, 1e-5, 1e-6)


@pytest.mark.parametrize(("syntax", "iterations"), [("json", 6), ("ubj", 2)])
@pytest.mark.parametrize("name", MODELS)
def test_leaf_numbers_and_covers_are_xgboosts(name, syntax, iterations):
    booster = trained(name)[:iterations]
    forest = load_forest(trained(name).save_raw(syntax), iterations=iterations)
    assert forest.float64_base is forest.float64_leaf_values is None
    rows = finite_probes(forest)
    leaves = forest.library_leaves(reached_leaves(forest, matrix_values(forest, rows)[0]))
    want = booster.predict(matrix(name, rows), pred_leaf=True)
    np.testing.assert_array_equal(leaves, want.reshape(len(rows), -1))

    assert_split_covers_add_up(forest, 1e-5)
    if name.startswith("vector"):
        # XGBoost has no SHAP values for vector leaves. Squared error has a hessian of 1.
        assert name != "vector_targets" or forest.covers().splits[0] == PAIR.size
        return
    covers = forest.covers()
    for tree, text in enumerate(booster.get_dump(with_stats=True)):
        dumped = np.array(sorted((int(n), float(c)) for n, c in re.findall(LEAF_LINE, text)))
        own = slice(*forest.leaf_starts[tree : tree + 2])
        ours = np.zeros((len(dumped), forest.tree_count), np.int32)
        ours[:, tree] = np.arange(len(dumped))
        np.testing.assert_array_equal(forest.library_leaves(ours)[:, tree], dumped[:, 0])
        np.testing.assert_array_equal(covers.leaves[own], dumped[:, 1].astype(np.float32))
    shap = booster.predict(matrix(name, rows[:1]), pred_contribs=True)
    np.testing.assert_allclose(mean_scores(forest), shap[..., -1].ravel(), 1e-5, 1e-5)


def test_infinities_and_wide_integers():
    rng = np.random.default_rng(0)
    x = rng.integers(2**60, 2**60 + 2**42, (300, 2))
    model = xgboost.XGBRegressor(n_estimators=5, n_jobs=1).fit(x, rng.standard_normal(300))
    # Just above halfway between two float32 values, where rounding twice goes down.
    wide = (x >> 37 << 37) + 2**36 + 1
    for rows in (wide, np.array([[np.inf, -np.inf], [-1e300, 1e300]])):
        assert_same_bits(Predictor(model).predict(rows), model.predict(rows))


@pytest.mark.parametrize("name", ["parallel", "vector_classes", "dart"])
def test_iterations(name):
    booster = trained(name)
    want = booster.predict(matrix(name, X), output_margin=True, iteration_range=(0, 2))
    assert_same_bits(Predictor(booster, iterations=2).predict(X, raw=True), want)


def test_early_stopping_follows_each_objects_own_predict(tmp_path):
    model = xgboost.XGBClassifier(early_stopping_rounds=3, learning_rate=1, n_jobs=1)
    model.fit(X[:300], CLASS[:300], eval_set=[(X[300:], CLASS[300:])], verbose=False)
    model.save_model(tmp_path / "model.json")
    booster = model.get_booster()
    best, whole = (
        model.predict(X, output_margin=True),
        booster.inplace_predict(X, predict_type="margin"),
    )
    assert (best != whole).any()
    assert_same_bits(Predictor(model).predict(X, raw=True), best)
    assert_same_bits(Predictor(tmp_path / "model.json").predict(X, raw=True), best)
    assert_same_bits(Predictor(booster).predict(X, raw=True), whole)
    overridden = Predictor(tmp_path / "model.json", iterations=booster.num_boosted_rounds())
    assert_same_bits(overridden.predict(X, raw=True), whole)


@pytest.mark.parametrize("missing", [-999, 0.1])
def test_missing_value(missing):
    rows = np.nan_to_num(X, nan=missing)
    model = xgboost.XGBRegressor(n_estimators=5, missing=missing, n_jobs=1).fit(rows, Y)
    saved, want = model.get_booster().save_raw(), model.predict(rows)
    assert_same_bits(Predictor(model).predict(rows), want)
    assert_same_bits(Predictor(saved, missing=missing).predict(rows), want)
    assert (Predictor(saved).predict(rows) != want).any()


def level_model(levels):
    codes = np.nan_to_num(X[:, 3] % len(levels), nan=-1).astype(int)
    frame = pd.DataFrame({"x": X[:, 0], "kind": pd.Categorical.from_codes(codes, levels)})
    model = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1)
    return model.fit(frame, Y), frame


@pytest.mark.parametrize("syntax", ["json", "ubj"])
@pytest.mark.parametrize(
    "levels",
    [
        pd.Index(["pear", "apple", "NA", "fig", "b c"]),
        pd.Index([50, -3, 2**60 + 1, 2**60, 7]),
        pd.Index([255, 3, 1, 100, 7], dtype="uint8"),
    ],
    ids=lambda levels: str(levels.dtype),
)
def test_stored_levels(levels, syntax):
    model, frame = level_model(levels)
    predictor = Predictor(model.get_booster().save_raw(syntax))
    recoded = frame.assign(kind=frame["kind"].cat.reorder_categories(levels[::-1]))
    assert_same_bits(predictor.predict(recoded), model.predict(frame))
    unseen = pd.DataFrame({"x": [0.0], "kind": [2 if levels.dtype.kind in "iu" else "plum"]})
    with pytest.raises(InputError, match="row 0: column 'kind' holds a category not seen"):
        predictor.predict(unseen)


def test_levels_that_cannot_be_scored_exactly_are_refused():
    model, _ = level_model(["a", "b", "c"])
    with pytest.raises(ModelError, match="also a category code of 'kind'"):
        load_forest(model, missing=0)
    document = json.loads(level_model(["aé", "b", "c"])[0].get_booster().save_raw("json"))
    with pytest.raises(ModelError, match=r"'kind'.*not ASCII"):
        load_forest(json.dumps(document | {"version": [3, 2, 0]}).encode())


def test_an_old_document():
    """Version 1.3 had boolean defaults, a scalar base, and no list of rounds or split types."""
    booster = trained("parallel")
    document = json.loads(booster.save_raw("json")) | {"version": [1, 3, 3]}
    learner = document["learner"]
    model = learner["gradient_booster"]["model"]
    learner["learner_model_param"]["base_score"] = "5E-1"
    del model["iteration_indptr"], model["gbtree_model_param"]["num_parallel_tree"], model["cats"]
    for tree in model["trees"]:
        tree["default_left"] = [bool(flag) for flag in tree["default_left"]]
        tree["loss_changes"][0] = float("nan")
        for key in [key for key in tree if key.startswith(("categories", "split_type"))]:
            del tree[key]
    data = matrix("parallel", X, base_margin=np.full((len(X), 3), 0.5))
    want = booster.predict(data, output_margin=True, iteration_range=(0, 2))
    assert_same_bits(Predictor(json.dumps(document).encode(), iterations=2).predict(X, True), want)


def test_refusals():
    booster = trained("dart")
    linear = xgboost.train({"booster": "gblinear", "nthread": 1}, xgboost.DMatrix(X, Y), 1)
    for model, message in [
        (linear, "gblinear"),
        (xgboost.XGBRegressor(), "not fitted"),
        (booster.save_config().encode(), "configuration"),
        (f"[{','.join(booster.get_dump(dump_format='json'))}]".encode(), "dump_model"),
        (booster.save_raw("json").replace(b"squarederror", b"othererror"), "othererror"),
    ]:
        with pytest.raises(ModelError, match=message):
            load_forest(model)
