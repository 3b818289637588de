"""scikit-learn's trees, from fitted objects and skops files, and never from a pickle."""

import pickle
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn import ensemble, linear_model, pipeline, tree
from sklearn.preprocessing import StandardScaler

from silvic_ray import InputError, Predictor
from silvic_ray.columns.values import matrix_values
from silvic_ray.errors import ModelError
from silvic_ray.model import load_forest
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from tests.model.sums import float64_scores, reached_leaves

RNG = np.random.default_rng(0)
X = RNG.standard_normal((250, 4))
Y = X[:, 0] + X[:, 1] * X[:, 2]
GAPS = np.where(RNG.random(X.shape) < [0.2, 0.1, 0, 0], np.nan, X)
TWO, THREE = np.where(Y > 0.3, "yes", "no"), np.array([30, 10, 20])[np.digitize(Y, [-1, 1])]
FEW, ROUNDS = {"n_estimators": 5}, {"max_iter": 5, "min_samples_leaf": 4}
Boosted, Histogram = ensemble.GradientBoostingClassifier, ensemble.HistGradientBoostingClassifier

MODELS = {
    "tree": (tree.DecisionTreeRegressor(), GAPS, Y),
    "tree_of_one_leaf": (tree.DecisionTreeClassifier(min_samples_split=999), X, THREE),
    "forest": (ensemble.RandomForestRegressor(**FEW), GAPS, Y),
    "forest_targets": (ensemble.RandomForestRegressor(**FEW), X, np.column_stack([Y, -Y])),
    "forest_two": (ensemble.RandomForestClassifier(**FEW, class_weight="balanced"), GAPS, TWO),
    "forest_three": (ensemble.RandomForestClassifier(**FEW, max_leaf_nodes=9), GAPS, THREE),
    "extra": (ensemble.ExtraTreesRegressor(**FEW, ccp_alpha=0.01), GAPS, Y),
    "extra_booleans": (ensemble.ExtraTreesClassifier(**FEW), X, Y > 0),
    "boosted": (ensemble.GradientBoostingRegressor(**FEW), X, Y),
    "boosted_huber": (ensemble.GradientBoostingRegressor(**FEW, loss="huber"), X, Y),
    "boosted_zero": (ensemble.GradientBoostingRegressor(**FEW, init="zero"), X, Y),
    "boosted_two": (Boosted(**FEW), X, TWO),
    "boosted_exponential": (Boosted(**FEW, loss="exponential"), X, TWO),
    "boosted_three": (Boosted(**FEW), X, THREE),
    "histogram": (ensemble.HistGradientBoostingRegressor(**ROUNDS), GAPS, Y),
    "poisson": (ensemble.HistGradientBoostingRegressor(**ROUNDS, loss="poisson"), GAPS, Y**2),
    "histogram_two": (Histogram(**ROUNDS), GAPS, TWO),
    "histogram_three": (Histogram(**ROUNDS), GAPS, THREE),
}


def predictions(model, rows):
    if not hasattr(model, "classes_"):
        return model.predict(rows)
    return model.predict_proba(rows)[:, 1 if len(model.classes_) == 2 else slice(None)]


@pytest.mark.parametrize("name", MODELS)
def test_scores_are_scikit_learns(name):
    model, x, y = MODELS[name]
    forest = load_forest(model.set_params(random_state=0).fit(x, y))
    assert forest.classes == (tuple(model.classes_) if hasattr(model, "classes_") else None)
    assert load_forest(skops.io.dumps(model)).fingerprint == forest.fingerprint
    for dtype in (np.float32, np.float64):
        rows = probe_values(forest, 1000, dtype).T
        if forest.rules.refuses_infinite:
            rows = rows.clip(-1e30, 1e30)
        if forest.rules.refuses_missing:
            rows = np.nan_to_num(rows)
        values, bad = matrix_values(forest, rows)
        assert not bad
        got = forest.link(reference.raw_scores(forest, values)).squeeze()
        np.testing.assert_allclose(got, predictions(model, rows), 1e-6, 2e-6)


@pytest.mark.parametrize("name", MODELS)
def test_extras_are_scikit_learns(name):
    model, x, y = MODELS[name]
    weights = np.linspace(0.5, 2, len(x))
    forest = load_forest(model.set_params(random_state=0).fit(x, y, sample_weight=weights))
    leaves = reached_leaves(forest, matrix_values(forest, x)[0])
    scores, covers = float64_scores(forest, leaves), forest.covers()
    if forest.averaged:
        np.testing.assert_array_equal(forest.link(scores).squeeze(), predictions(model, x))
    else:
        np.testing.assert_array_equal(scores, model._raw_predict(x.astype(forest.rules.precision)))

    if hasattr(model, "apply"):
        want = model.apply(x).reshape(len(x), -1)
        np.testing.assert_array_equal(forest.library_leaves(leaves), want)
        trees = [one.tree_ for one in np.ravel(getattr(model, "estimators_", [model]))]
        is_leaf = np.concatenate([one.children_left == -1 for one in trees])
        saved = np.concatenate([one.weighted_n_node_samples for one in trees])
    else:
        trees = [one.nodes for one_round in model._predictors for one in one_round]
        for index, numbers in enumerate(forest.library_leaves(leaves).T):
            reached = forest.exact_leaf_values[forest.leaf_starts[index] + leaves[:, index], 0]
            np.testing.assert_array_equal(trees[index]["value"][numbers], reached)
        is_leaf, saved = np.concatenate(trees)["is_leaf"] == 1, np.concatenate(trees)["count"]
    np.testing.assert_array_equal(covers.splits, saved[~is_leaf])
    np.testing.assert_array_equal(covers.leaves, saved[is_leaf])


@pytest.mark.parametrize(
    ("name", "value"),
    [("boosted", np.nan), ("boosted", np.inf), ("forest", -np.inf), ("forest", 1e300)],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_rows_that_scikit_learn_refuses_are_refused(name, value):
    model, x, y = MODELS[name]
    rows = np.array([[0, 0, 0, 0], [0, 0, value, 0]])
    with pytest.raises(ValueError, match="contains"):
        model.fit(x, y).predict(rows)
    with pytest.raises(InputError, match="row 1: column 'x2' is"):
        Predictor(model).predict(rows)


def test_histogram_categories_by_name(tmp_path):
    def sample(fruits, sizes):
        fruit, size = pd.Categorical(RNG.choice(fruits, 300)), RNG.choice(sizes, 300)
        return pd.DataFrame({"x": RNG.standard_normal(300), "fruit": fruit, "size": size})

    frame = sample(["pear", "fig", "äpple", None], [40, 7, 900, np.nan])
    y = frame["x"] + frame["fruit"].cat.codes % 2 + (frame["size"] == 40)
    model = ensemble.HistGradientBoostingRegressor(**ROUNDS, categorical_features=["size", "fruit"])
    skops.io.dump(model.fit(frame, y), tmp_path / "model.skops")
    rows = sample(["pear", "fig", "äpple", "plum", None], [40, 7, 900, np.nan, -1, 7.5, 0])
    predictor = Predictor(tmp_path / "model.skops")
    got = predictor.predict(rows[["size", "x", "fruit"]])
    np.testing.assert_allclose(got, model.predict(rows), atol=1e-6)
    with pytest.raises(InputError, match="'fruit' needs text"):
        predictor.predict(np.zeros((1, 3)))


@pytest.mark.parametrize(
    ("model", "size_count"),
    [
        (tree.DecisionTreeRegressor(max_depth=6), 100),
        (ensemble.RandomForestClassifier(**FEW), 100),
        (ensemble.ExtraTreesRegressor(**FEW, max_depth=8), 400),
    ],
)
def test_categories_of_trees_and_forests(model, size_count):
    rng = np.random.default_rng(1)

    def sample(fruits, sizes):
        columns = {"x": rng.standard_normal(2000), "fruit": rng.choice(fruits, 2000)}
        return pd.DataFrame(columns | {"size": rng.choice([*range(5, sizes + 5), np.nan], 2000)})

    frame = sample(["pear", "fig", "äpple"], size_count)
    y = frame["x"] + (frame["fruit"] == "pear") + (frame["size"] % 3 == 1) > 0.5
    model.set_params(categorical_features=["size", "fruit"], random_state=0).fit(frame, y)
    rows = sample(["pear", "fig", "äpple", "plum"], size_count + 20)
    for given in (model, skops.io.dumps(model)):
        predictor = Predictor(given)
        assert (predictor.forest.category_set >= 0).any()
        np.testing.assert_allclose(predictor.predict(rows), predictions(model, rows), atol=1e-6)
        np.testing.assert_array_equal(predictor.leaves(rows).squeeze(), model.apply(rows))


def test_histogram_categories_by_position():
    x = np.column_stack([X[:, 0], RNG.choice([3, 50, 11, 200], len(X))])
    model = Histogram(**ROUNDS, categorical_features=[1]).fit(x, x[:, 0] + x[:, 1] % 2 > 0.5)
    x[:5, 1] = [-1, 0, 3.5, np.nan, 1000]
    np.testing.assert_allclose(Predictor(model).predict(x), predictions(model, x), atol=1e-6)


def test_iterations_average_the_first_trees():
    model = ensemble.RandomForestRegressor(**FEW, random_state=0).fit(X, Y)
    want = np.mean([one.predict(X) for one in model.estimators_[:2]], axis=0)
    np.testing.assert_allclose(Predictor(model, iterations=2).predict(X), want, atol=1e-6)


class OwnTree(tree.DecisionTreeRegressor):
    pass


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (linear_model.Ridge(), Y, "Ridge is not supported"),
        (
            pipeline.make_pipeline(StandardScaler(), linear_model.Lasso()),
            Y,
            "Lasso is not supported",
        ),
        (OwnTree(), Y, "OwnTree is not supported"),
        (tree.DecisionTreeClassifier(), np.column_stack([TWO, TWO]), "several targets"),
        (tree.DecisionTreeClassifier(), np.zeros(len(X)), "single class"),
        (ensemble.GradientBoostingRegressor(**FEW, init=linear_model.Ridge()), Y, "not constant"),
        (ensemble.RandomForestRegressor(), None, "not fitted"),
    ],
)
def test_refusals(model, y, message):
    with pytest.raises(ModelError, match=message):
        load_forest(model if y is None else model.fit(X, y))


def test_a_skops_file_with_other_types_is_refused():
    with pytest.raises(ModelError, match=r"not trusted.*OwnTree"):
        load_forest(skops.io.dumps(OwnTree().fit(X, Y)))


def test_a_classifier_saved_with_counts_in_its_leaves():
    """As scikit-learn 1.3 saved it."""
    model = ensemble.RandomForestClassifier(**FEW, max_depth=3, random_state=0).fit(X, THREE)
    want = model.predict_proba(X)
    for estimator in model.estimators_:
        estimator.tree_.value[:] *= estimator.tree_.weighted_n_node_samples[:, None, None]
    np.testing.assert_allclose(Predictor(skops.io.dumps(model)).predict(X), want, atol=1e-6)


def test_a_skops_file_of_another_version_says_so():
    model = ensemble.GradientBoostingRegressor(**FEW).fit(X, Y)
    model._loss = type("LeastSquaresError", (), {"__module__": "sklearn.ensemble._gb_losses"})()
    with pytest.raises(ModelError, match=r"LeastSquaresError.*another version of scikit-learn"):
        load_forest(skops.io.dumps(model))


def test_a_skops_file_names_the_extra_that_it_needs(monkeypatch):
    data = skops.io.dumps(tree.DecisionTreeRegressor().fit(X, Y))
    monkeypatch.setitem(sys.modules, "skops.io", None)
    with pytest.raises(ModelError, match="`skops` extra"):
        load_forest(data)


@pytest.mark.parametrize(
    "save",
    [
        lambda model, path: path.write_bytes(pickle.dumps(model)),
        lambda model, path: path.write_bytes(pickle.dumps(model, protocol=0)),
        joblib.dump,
        lambda model, path: joblib.dump(model, path, compress=3),
    ],
)
def test_a_pickle_is_never_loaded(save, tmp_path):
    class Witness:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    model = tree.DecisionTreeRegressor().fit(X, Y)
    model.witness = Witness()
    save(model, tmp_path / "model.skops")
    with pytest.raises(ModelError, match=r"joblib.*skops\.io\.dump"):
        load_forest(tmp_path / "model.skops")
    assert not (tmp_path / "unpickled").exists()
