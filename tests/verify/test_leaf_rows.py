"""The rows made for the self-test reach exactly the leaves that some row can reach."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from silvic_ray.model import load_forest
from silvic_ray.model.forest import ZERO_BAND
from silvic_ray.verify import reference
from silvic_ray.verify.leaf_rows import leaf_rows
from tests.forests import ODD_THRESHOLDS, SHAPES, random_forest

NO_LIMIT = 10**6


def reached(forest, values):
    """The numbers, in the whole forest, of the leaves that these rows reach."""
    leaves = reference.walk(forest, values, keep_leaves=True)[1] + forest.leaf_starts[:-1]
    return set(np.unique(leaves).tolist())


def reached_by_leaf_rows(forest):
    """The leaves that the float32 rows reach, and that all rows do. One-leaf trees always count."""
    singles, doubles = leaf_rows(forest, NO_LIMIT, NO_LIMIT)
    assert (singles.dtype, doubles.dtype) == (np.float32, np.float64)
    lone = set(forest.leaf_starts[:-1][np.diff(forest.split_starts) == 0].tolist())
    by_singles = lone | reached(forest, singles)
    return by_singles, by_singles | reached(forest, doubles)


def telling_values(forest, feature, dtype):
    """NaN, and each value on or beside a point where some split's answer can change."""
    mine = forest.feature == feature
    words = np.diff(forest.set_starts)[forest.category_set[mine & (forest.category_set >= 0)]]
    points = [ZERO_BAND, -ZERO_BAND, forest.rules.lowest_category, np.inf, -np.inf]
    points += [*forest.threshold[mine], *range(32 * words.max(initial=0) + 1)]
    with np.errstate(over="ignore"):
        on = np.array(points).astype(dtype)
        beside = [np.nextafter(on, dtype(end)) for end in (-np.inf, np.inf)]
    return np.unique(np.concatenate([on, *beside, [np.nan]]).astype(np.float64))


def reachable(forest, dtype):
    """Carry each feature's telling values down every path; a leaf needs one of each."""
    values = [telling_values(forest, f, dtype) for f in range(len(forest.features))]
    found = set()
    for tree, first in enumerate(forest.split_starts[:-1]):
        stack = [(0 if forest.split_starts[tree + 1] > first else ~0, {})]
        while stack:
            node, narrowed = stack.pop()
            if node < 0:
                found.add(int(first + tree + ~node))
                continue
            split = first + node
            feature = forest.feature[split]
            x = narrowed.get(feature, values[feature])
            if forest.category_set[split] < 0:
                left = x <= forest.threshold[split]
            else:
                members = forest.categories(forest.category_set[split])
                left = (x >= forest.rules.lowest_category) & np.isin(np.trunc(x), members)
            missing = np.isnan(x) | forest.zero_is_missing[split] & (np.abs(x) <= ZERO_BAND)
            left = np.where(missing, forest.missing_left[split], left)
            for child, kept in ((forest.left[split], x[left]), (forest.right[split], x[~left])):
                if len(kept):
                    stack.append((child, narrowed | {feature: kept}))
    return found


def tiny_forest(seed):
    """Two features, on which close thresholds, zero as missing and category sets all mix."""
    rng = np.random.default_rng(seed)
    forest = random_forest(seed, trees=4, leaves=(1, 24), features=2, categorical=seed % 3)
    count = len(forest.feature)
    close = [1.0, 1 + 1e-12, 1 + 2e-12, np.nextafter(1.0, 0), 2.5, 32.0, -0.5, 1e-36, -1e-36, 1e39]
    sparse = forest.set_words & rng.integers(1 << 32, size=len(forest.set_words), dtype=np.uint32)
    return replace(
        forest,
        threshold=rng.choice(close[:4] if seed % 5 < 2 else close + ODD_THRESHOLDS, count),
        zero_is_missing=rng.random(count) < rng.choice([0, 0.5, 1]),
        category_set=np.where(rng.random(count) < 0.7, forest.category_set, -1),
        set_words=[sparse, ~sparse, sparse & 7, ~(sparse & 7)][seed // 6 % 4],
    )


def test_tiny_forests_against_every_combination_of_values():
    only_float64 = unreachable = 0
    for seed in range(120):
        forest, want = tiny_forest(seed), []
        for dtype in (np.float32, np.float64):
            rows = product(*(telling_values(forest, feature, dtype) for feature in range(2)))
            want.append(reached(forest, np.array(list(rows)).T))
        assert reached_by_leaf_rows(forest) == tuple(want), seed
        only_float64 += len(want[1] - want[0])
        unreachable += len(forest.leaf_values) - len(want[1])
    assert only_float64 > 20 and unreachable > 20


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape(shape):
    forest = random_forest(list(SHAPES).index(shape), **SHAPES[shape])
    want = reachable(forest, np.float32), reachable(forest, np.float64)
    assert reached_by_leaf_rows(forest) == want


@pytest.mark.parametrize("trainer", ["lightgbm", "lightgbm_zero", "xgboost", "sklearn"])
def test_trained_models_need_few_rows_for_every_leaf(trainer):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3000, 12))
    x[:, 0], x[:, 1] = rng.integers(50, size=3000), rng.integers(-2, 3, 3000)
    y = x[:, 1:].sum(axis=1) + x[:, 0] % 3
    x[rng.random(x.shape) < 0.05] = np.nan
    if trainer == "xgboost":
        model = pytest.importorskip("xgboost").XGBRegressor(n_estimators=60, n_jobs=1).fit(x, y)
    elif trainer == "sklearn":
        model = pytest.importorskip("sklearn.ensemble").RandomForestRegressor(20, random_state=0)
        model.fit(x, y)
    else:
        lightgbm = pytest.importorskip("lightgbm")
        options = {"verbose": -1, "num_threads": 1, "zero_as_missing": trainer == "lightgbm_zero"}
        model = lightgbm.train(options, lightgbm.Dataset(x, y, categorical_feature=[0]), 60)
    forest = load_forest(model)
    # A training row ended in each leaf, so all can be reached.
    assert len(reached_by_leaf_rows(forest)[1]) == len(forest.leaf_values)
    rows = np.hstack(leaf_rows(forest, NO_LIMIT, NO_LIMIT))
    assert rows.shape[1] < len(forest.leaf_values) / 4


def test_limits_give_a_repeatable_sample_from_every_tree():
    forest = random_forest(trees=10, leaves=2000, features=200)
    by_rows, by_leaves = leaf_rows(forest, 50, NO_LIMIT)[0], leaf_rows(forest, NO_LIMIT, 500)[0]
    assert by_rows.shape[1] == 50
    np.testing.assert_array_equal(by_rows, leaf_rows(forest, 50, NO_LIMIT)[0])
    leaves = sorted(reached(forest, by_leaves))
    assert 500 <= len(leaves) < 600
    assert np.diff(np.searchsorted(leaves, forest.leaf_starts)).min() >= 40
