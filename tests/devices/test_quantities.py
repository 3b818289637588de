"""Leaves and contributions, on every device that lists them, and on the host for the others."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from silvic_ray import Predictor, WrongScoreError, devices
from silvic_ray.devices.cpu import CpuDevice, explainer
from silvic_ray.errors import ModelError
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from silvic_ray.verify.tolerance import contribution_tolerance, sum_tolerance
from tests.forests import COVER_SHAPES, SHAPES, assert_same_bits, assert_within, random_forest
from tests.rigs import cuda
from tests.verify.test_shapley import brute_force

BOTH = pytest.mark.parametrize("quantity", ["leaves", "contributions"])


def kernel_of(device, quantity, forest):
    backend = devices.backend(device)
    if quantity not in backend.QUANTITIES:
        pytest.skip(f"{device} has no kernel for {quantity}")
    return getattr(backend.load(forest), quantity)


def assert_identical(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32), strict=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_leaves_are_the_references(device, shape):
    forest = random_forest(list(SHAPES).index(shape), **SHAPES[shape])
    leaves = kernel_of(device, "leaves", forest)
    for dtype in (np.float32, np.float64):
        values = probe_values(forest, 300, dtype)
        np.testing.assert_array_equal(leaves(values), reference.leaves(forest, values), strict=True)


@pytest.mark.parametrize("scale", [None, [0.3]])
@pytest.mark.parametrize("shape", [{"trees": 70}, {"outputs": 3}, {"outputs": 4, "leaf_width": 2}])
def test_float64_scores_are_the_references(device, shape, scale):
    forest = random_forest(categorical=1, **shape)
    exact = {"float64_base": forest.exact_base + 1e-9, "float64_scale": scale}
    forest = replace(forest, float64_leaf_values=forest.exact_leaf_values * (1 + 1e-9), **exact)
    scores, values = kernel_of(device, "float64_scores", forest), probe_values(forest, 4200)
    for some in (values, list(values[:, :33]), values[:, :0]):
        assert_identical(scores(some), reference.float64_scores(forest, some))


@pytest.mark.parametrize("shape", SHAPES | COVER_SHAPES)
def test_contributions_are_the_references_and_add_up(device, shape):
    forest = random_forest(len(shape), **(SHAPES | COVER_SHAPES)[shape])
    contributions = kernel_of(device, "contributions", forest)
    for dtype in (np.float32, np.float64):
        values = probe_values(forest, 35, dtype)
        got = contributions(values)
        assert got.dtype == np.float32
        assert_within(got, reference.contributions(forest, values), contribution_tolerance(forest))
        raw_scores = reference.raw_scores(forest, values)
        assert_within(got.sum(axis=2, dtype=np.float64), raw_scores, sum_tolerance(forest))


@pytest.mark.parametrize(
    "shape", [{"categorical": 2, "zero_missing": 0.5}, {"uncovered": 0.6, "outputs": 2}], ids=str
)
def test_contributions_are_shapley_values(device, shape):
    forest = random_forest(5, trees=6, leaves=(1, 14), features=5, **shape)
    values = probe_values(forest, 40)
    got = kernel_of(device, "contributions", forest)(values)
    assert_within(got, brute_force(forest, values), contribution_tolerance(forest))


def symmetric_forest(depth, is_spoiled=False, **shape):
    """Full trees with one test for each depth, except perhaps at the last split of all."""
    forest = random_forest(depth, trees=4, leaves=2**depth, **shape)
    splits = np.arange(2**depth - 1)
    level, children = np.frexp(splits + 1)[1] - 1, 2 * splits + [[1], [2]]
    children = np.where(children < len(splits), children, ~(children - len(splits)))
    copied = (forest.split_starts[:-1, None] + level).ravel()
    copied[-1] = 0 if is_spoiled else copied[-1]
    names = ("feature", "threshold", "missing_left", "zero_is_missing", "category_set")
    leaf_covers = forest.covers().leaves.reshape(4, -1)
    covers = [leaf_covers.reshape(4, 2**d, -1).sum(axis=2) for d in range(depth)]
    left, right = np.tile(children, 4)
    return replace(
        forest,
        left=left,
        right=right,
        split_covers=np.hstack(covers).ravel(),
        leaf_covers=leaf_covers.ravel(),
        **{name: getattr(forest, name)[copied] for name in names},
    )


@pytest.mark.parametrize(
    ("depth", "shape", "is_looked_up"),
    [
        (1, {}, True),
        (3, {"is_spoiled": True}, False),
        (5, {"categorical": 2, "categories": 700, "zero_missing": 0.5}, True),
        (6, {"uncovered": 0.6, "outputs": 4, "leaf_width": 2}, True),
        (10, {}, True),
        (11, {}, False),
    ],
    ids=str,
)
def test_symmetric_trees(device, depth, shape, is_looked_up, monkeypatch):
    def spy(*arguments, look_up=explainer.look_up, **named):
        calls.append(look_up(*arguments, **named))

    forest, calls = symmetric_forest(depth, **shape), []
    monkeypatch.setattr(explainer, "look_up", spy)
    kernel, values = kernel_of(device, "contributions", forest), probe_values(forest, 40)
    got = kernel(values)
    assert_within(got, reference.contributions(forest, values), contribution_tolerance(forest))
    assert_same_bits(kernel(np.tile(values, 15))[-40:], got)
    assert bool(calls) == (is_looked_up and device == "cpu")


@BOTH
def test_a_row_does_not_depend_on_its_batch_layout_or_thread(device, quantity):
    forest = random_forest(trees=20, categorical=1, outputs=2)
    kernel, values = kernel_of(device, quantity, forest), probe_values(forest, 4500)
    want = kernel(values)
    parts = [slice(0, 0), slice(7, 8), slice(3, 34), slice(1, 514), slice(99, 1124)]
    with ThreadPoolExecutor(3) as pool:
        for rows, got in zip(parts, pool.map(kernel, [values[:, rows] for rows in parts])):
            assert_identical(got, want[rows])
    assert_identical(kernel(values[:, ::-9]), want[::-9])
    assert_identical(kernel(list(values[:, -70:])), want[-70:])
    assert_identical(kernel(np.asfortranarray(values[:, :70])), want[:70])


def test_tables_that_are_too_large_to_keep_give_the_same_bits(monkeypatch):
    forest = random_forest(trees=30, outputs=2)
    values = probe_values(forest, 600)
    want = CpuDevice(forest).contributions(values)
    monkeypatch.setattr(explainer, "_KEPT_TABLE_BYTES", 0)
    monkeypatch.setattr(explainer, "_RANGE_TABLE_BYTES", 3000)
    assert_same_bits(CpuDevice(forest).contributions(values), want)


def test_a_predictor_gives_both_whichever_kernels_its_device_has(device):
    forest = random_forest(categorical=1, outputs=3)
    forest = replace(forest, leaf_numbers=np.arange(len(forest.leaf_values))[::-1])
    values, predictor = probe_values(forest, 40), Predictor(forest, device, verify_rate=1)
    leaves = forest.leaf_numbers[forest.leaf_starts[:-1] + reference.leaves(forest, values)]
    got, want = predictor.contributions(values.T), reference.contributions(forest, values)
    assert_within(got, want, contribution_tolerance(forest))
    np.testing.assert_array_equal(predictor.leaves(values.T), leaves.astype(np.int32), strict=True)
    assert predictor.leaves(values.T[:0]).shape == (0, 12)
    assert predictor.contributions(values.T[:0]).shape == (0, 3, 7)


@BOTH
@pytest.mark.parametrize("verify_rate", [0, 1])
def test_cupy_rows_give_cupy_results_on_cuda(quantity, verify_rate, monkeypatch):
    forest = random_forest()
    forest = replace(forest, leaf_numbers=np.arange(len(forest.leaf_values))[::-1])
    predictor = Predictor(forest, cuda.install(monkeypatch), verify_rate=verify_rate)
    cupy, rows = sys.modules["cupy"], probe_values(forest, 50).T
    on_gpu = cupy.asarray(rows)
    cupy.cuda.get_current_stream().synchronize()
    got = getattr(predictor, quantity)(on_gpu)
    assert isinstance(got, cupy.ndarray)
    assert_identical(got.get(), getattr(predictor, quantity)(rows))


@BOTH
def test_a_wrong_kernel_fails_its_self_test_at_first_use(device, quantity, monkeypatch):
    def last_is_wrong(self, values):
        result = right(self, values)
        result[-1] += 1
        return result

    forest, backend = random_forest(), devices.backend(device)
    owner = type(backend.load(forest)) if quantity in backend.QUANTITIES else CpuDevice
    right = getattr(owner, quantity)
    monkeypatch.setattr(owner, quantity, last_is_wrong)
    predictor, name = Predictor(forest, device), "cpu" if owner is CpuDevice else device
    for _ in range(2):
        with pytest.raises(WrongScoreError, match=f"{name} .* self-test in kernel '{quantity}'"):
            getattr(predictor, quantity)(np.zeros((1, 6)))


def test_a_row_that_does_not_add_up_is_named(monkeypatch):
    def one_is_wrong(self, values, right=CpuDevice.contributions):
        result = right(self, values)
        result[values[0] == 12345, 0, 2] += 1
        return result

    rows = np.zeros((9000, 6))
    rows[8500, 0] = 12345
    monkeypatch.setattr(CpuDevice, "contributions", one_is_wrong)
    with pytest.raises(WrongScoreError, match=r"row 8500, on device cpu .* contributions come to"):
        Predictor(random_forest(), threads=2).contributions(rows)


def test_a_model_with_no_covers_has_leaves_but_no_contributions(device):
    predictor = Predictor(random_forest().without_extras(), device)
    assert predictor.leaves(np.zeros((2, 6))).shape == (2, 12)
    with pytest.raises(ModelError, match="this test model stores no usable covers"):
        predictor.contributions(np.zeros((2, 6)))
