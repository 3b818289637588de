"""What the device suite leaves out: large formats, tiles, threads and rows on the GPU."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from silvic_ray import Predictor
from silvic_ray.devices import cuda
from silvic_ray.devices.cuda import device as cuda_device
from silvic_ray.devices.cuda import transfer
from silvic_ray.model.links import Link
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from tests.forests import SHAPES, assert_same_bits, random_forest
from tests.rigs import cuda as rig
from tests.rigs._cuda_forests import HARD_FORESTS, hard_forest


def check(device, forest, values):
    want = reference.raw_scores(forest, values)
    for kernel in device.kernels().values():
        assert_same_bits(kernel(values), want)


@pytest.mark.parametrize("name", [*SHAPES, *HARD_FORESTS])
def test_every_route_gives_the_references_bits(every_route, name):
    forest = random_forest(**SHAPES[name]) if name in SHAPES else hard_forest(name)
    device = cuda.load(forest)
    check(device, forest, probe_values(forest, 1100, np.float32))
    check(device, forest, probe_values(forest, 70, np.float64))


def test_rows_past_the_spare_memory_go_in_parts(every_route, monkeypatch):
    monkeypatch.setattr(cuda_device, "_SPARE_BYTES", 4000)
    forest = random_forest(outputs=2)
    device, values = cuda.load(forest), probe_values(forest, 1100)
    for kernel in device.kernels().values():
        scores = kernel(every_route.asarray(values)).get()
        assert_same_bits(scores, reference.raw_scores(forest, values))


def test_subnormal_leaves_thresholds_and_values(every_route):
    forest, rng = random_forest(), np.random.default_rng(0)
    tiny = float(np.finfo(np.float32).smallest_subnormal)
    forest = replace(
        forest,
        base=[3 * tiny],
        threshold=rng.integers(-8, 9, forest.threshold.shape) * tiny / 2,
        leaf_values=rng.integers(-99, 99, forest.leaf_values.shape) * tiny,
    )
    device, narrow = cuda.load(forest), probe_values(forest, 300, np.float32)
    check(device, forest, narrow)
    check(device, forest, [narrow[0].astype(np.float64), *narrow[1:]])


def test_a_negative_zero_outlasts_padding_trees(every_route):
    forest = random_forest(trees=3)
    forest = replace(forest, base=[-0.0], leaf_values=np.full_like(forest.leaf_values, -0.0))
    check(cuda.load(forest), forest, probe_values(forest, 40))


@pytest.mark.parametrize("largest", [np.nextafter(np.float32(2**121), 0), 2.0**121, 3e38])
def test_leaves_of_every_exponent(every_route, largest):
    """A leaf's exponent is what tells it from a split."""
    forest = random_forest(trees=1, leaves=300)
    sizes = np.minimum(2.0 ** np.arange(-150, 150), largest)
    values = np.random.default_rng(0).permutation(sizes) * np.resize([1, -1], 300)
    forest = replace(forest, base=[-0.0], leaf_values=values[:, None])
    check(cuda.load(forest), forest, probe_values(forest, 20_000))


def test_many_tiles_in_every_layout(cupy, monkeypatch):
    monkeypatch.setattr(transfer, "_TILE_ROWS", 50)
    forest = random_forest(trees=3, leaves=5, features=20, outputs=3)
    device, wide = cuda.load(forest), probe_values(forest, 1001)
    narrow = probe_values(forest, 1001, np.float32)
    mixed = [(narrow, wide)[i % 2][i] for i in range(len(wide))]
    for values in (narrow, mixed, np.asfortranarray(wide), np.asfortranarray(narrow)[::-1, ::-3]):
        check(device, forest, values)


def test_unread_features_may_hold_anything(cupy):
    forest = random_forest(trees=2, leaves=3, features=30)
    values = probe_values(forest, 40)
    unread = np.broadcast_to(np.float64(np.inf), 40)
    sparse = [v if i in forest.used_features else unread for i, v in enumerate(values)]
    assert_same_bits(cuda.load(forest).raw_scores(sparse), reference.raw_scores(forest, values))


def test_more_threads_than_pairs_of_buffers(cupy, monkeypatch):
    monkeypatch.setattr(transfer, "_MAX_PAIRS", 2)
    monkeypatch.setattr(transfer, "_TILE_ROWS", 200)
    allocate, sizes = cupy.cuda.alloc_pinned_memory, []
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", lambda n: sizes.append(n) or allocate(n))
    forest, together = random_forest(), threading.Barrier(6, timeout=90)
    device = cuda.load(forest)

    def score(seed):
        values = probe_values(forest, 2000, seed=seed)
        together.wait()
        check(device, forest, values)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(score, range(12)))
    assert len(sizes) <= 2 * 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_on_the_gpu_with_any_strides(cupy, dtype):
    forest = random_forest(trees=4, features=30, categorical=3, outputs=2)
    device, values = cuda.load(forest), probe_values(forest, 1100, dtype)
    for matrix in (cupy.asarray(values), cupy.asarray(values.T.copy()).T):
        for view in (np.s_[:], np.s_[::-1, 900:7:-3], np.s_[:, :0]):
            scores = device.raw_scores(matrix[view])
            assert isinstance(scores, cupy.ndarray)
            assert_same_bits(scores.get(), reference.raw_scores(forest, values[view]))


def test_rows_on_the_gpu_follow_the_current_stream(cupy):
    forest = random_forest()
    device, values = cuda.load(forest), probe_values(forest, 300)
    with cupy.cuda.Stream(non_blocking=True):
        scores = device.raw_scores(cupy.asarray(values)).get()
    assert_same_bits(scores, reference.raw_scores(forest, values))


def test_a_predictor_on_another_gpu_than_the_current_one(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    forest = replace(random_forest(), link=Link("sigmoid", scale=0.01))
    rows = probe_values(forest, 200, np.float32).T
    with cupy.cuda.Device(1):
        predictor, on_gpu = Predictor(forest, "cuda"), cupy.asarray(rows)
    scores = predictor.predict(on_gpu)
    assert (scores.device.id, cupy.cuda.Device().id) == (1, 0)
    want = forest.link(reference.raw_scores(forest, rows.T))[:, 0].astype(np.float32)
    np.testing.assert_array_max_ulp(scores.get(), want, 1)


def test_a_new_process_finds_the_device():
    code = "from silvic_ray.devices import cuda; print(cuda.describe())"
    variables = os.environ | rig.environment()
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=variables, capture_output=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
