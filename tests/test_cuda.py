"""What the device suite leaves out: large formats, tiles, rows on the GPU, and failures."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from silvic_ray import Predictor, reference
from silvic_ray.devices import cuda, cuda_shape, cuda_staging, cuda_trees
from silvic_ray.errors import DeviceError, InputError, ModelError, RunError
from silvic_ray.model.links import Link
from silvic_ray.selftest import probe_values
from tests.forests import assert_same_bits, random_forest
from tests.rigs import cuda as rig
from tests.rigs._cuda_forests import CARDS, HARD_FORESTS, hard_forest


@pytest.fixture
def cupy(monkeypatch):
    rig.install(monkeypatch)
    import cupy

    return cupy


@pytest.fixture
def stand_in(monkeypatch):
    """For faults that a real GPU cannot be asked to have."""
    return rig.install_stand_in(monkeypatch)


def check(device, forest, values):
    assert_same_bits(device.raw_scores(values), reference.raw_scores(forest, values))


@pytest.mark.parametrize("name", HARD_FORESTS)
def test_hard_forests(cupy, name):
    forest = hard_forest(name)
    device = cuda.CudaDevice(forest, CARDS["T4"])
    for dtype in (np.float32, np.float64):
        check(device, forest, probe_values(forest, 700, dtype))


def test_blocks_loop_when_scratch_is_short(cupy, monkeypatch):
    forest = hard_forest("wide_rows")
    device = cuda.CudaDevice(forest, CARDS["T4"])
    monkeypatch.setattr(cuda_shape, "_MAX_SCRATCH_BYTES", 2 * device.shape.scratch_bytes)
    assert device.shape.blocks(5 * device.shape.block_rows) == 2
    check(device, forest, probe_values(forest, 5 * device.shape.block_rows - 3, np.float32))


def test_subnormal_leaves_thresholds_and_values(cupy):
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


def test_many_tiles_in_every_layout(cupy, monkeypatch):
    monkeypatch.setattr(cuda_staging, "_TILE_ROWS", 50)
    forest = random_forest(trees=3, leaves=5, features=20, outputs=3)
    device, wide = cuda.load(forest), probe_values(forest, 1001)
    narrow = probe_values(forest, 1001, np.float32)
    mixed = [(narrow, wide)[i % 2][i] for i in range(len(wide))]
    for values in (narrow, mixed, np.asfortranarray(wide), np.asfortranarray(narrow)[::-1, ::-3]):
        check(device, forest, values)


def test_unread_features_are_not_touched(cupy):
    forest = random_forest(trees=2, leaves=3, features=30)
    values = probe_values(forest, 40)
    sparse = [v if i == 0 or i in forest.used_features else None for i, v in enumerate(values)]
    assert_same_bits(cuda.load(forest).raw_scores(sparse), reference.raw_scores(forest, values))


def test_more_threads_than_lanes(cupy, monkeypatch):
    monkeypatch.setattr(cuda_staging, "_MAX_LANES", 2)
    monkeypatch.setattr(cuda_staging, "_TILE_ROWS", 200)
    allocate, sizes = cupy.cuda.alloc_pinned_memory, []
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", lambda n: sizes.append(n) or allocate(n))
    forest, together = random_forest(), threading.Barrier(6)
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


def test_predictor_links_on_the_gpu(cupy):
    forest = replace(random_forest(outputs=3), link=Link("softmax", scale=0.01))
    rows = probe_values(forest, 200, np.float32).T
    scores = Predictor(forest, "cuda").predict(cupy.asarray(rows))
    assert isinstance(scores, cupy.ndarray)
    np.testing.assert_array_max_ulp(scores.get(), Predictor(forest).predict(rows), 1)


def test_a_new_process_finds_the_device():
    code = "from silvic_ray.devices import cuda; print(cuda.describe())"
    variables = os.environ | rig.environment()
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()


def fail(error):
    def raiser(*arguments):
        raise error

    return raiser


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    cuda.check(random_forest())
    with pytest.raises(DeviceError, match=r"'cuda' needs CuPy, which is not installed.*\[cuda12\]"):
        cuda.describe()


def test_no_nvrtc_gpu_or_driver(stand_in, monkeypatch):
    def refused(message):
        with pytest.raises(DeviceError, match=f"'cuda' {message}"):
            cuda.describe()

    runtime = stand_in.cuda.runtime
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(stand_in.cuda.nvrtc, "getVersion", fail(RuntimeError("not found")))
    refused("needs NVRTC")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    refused("found no GPU")
    monkeypatch.setattr(runtime, "getDeviceCount", fail(runtime.CUDARuntimeError(35)))
    refused("needs a newer NVIDIA driver")
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: 0)
    refused("needs an NVIDIA driver")


def test_too_little_memory(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in.cuda, "free_bytes", 100_000)
    with pytest.raises(DeviceError, match=r"'cuda' has too little free memory .*allocating"):
        cuda.load(random_forest())


def test_a_fault_is_a_run_error_and_spoils_no_later_call(stand_in, monkeypatch):
    forest = random_forest()
    device = cuda.load(forest)
    with monkeypatch.context() as patch:
        patch.setattr(stand_in.cuda.Event, "synchronize", fail(stand_in.cuda.CUDARuntimeError(700)))
        with pytest.raises(RunError, match=r"'cuda' failed while scoring .*700"):
            device.raw_scores(probe_values(forest, 900, np.float32))
    check(device, forest, probe_values(forest, 500))


def test_rows_on_another_gpu(stand_in, monkeypatch):
    forest = random_forest()
    monkeypatch.setattr(stand_in.ndarray, "device", stand_in.cuda.Device(1))
    with pytest.raises(InputError, match="rows are on GPU 1, but the model is on GPU 0"):
        cuda.load(forest).raw_scores(stand_in.asarray(probe_values(forest, 5)))


def test_a_tree_past_the_kernels_offsets_is_refused(monkeypatch):
    monkeypatch.setattr(cuda_trees, "MAX_CHUNK_BYTES", 1000)
    with pytest.raises(ModelError, match=r"100 leaves .* too large for device 'cuda'"):
        cuda.check(random_forest(leaves=100))


@pytest.mark.parametrize("barrier", ["// No thread is still walking", "// The chunk is whole"])
def test_the_rig_notices_a_missing_barrier(barrier):
    """In a process of its own, because a kernel that reads poison may crash."""
    code = f"""
from silvic_ray.devices import cuda
from tests.test_cuda import check, hard_forest, probe_values
broken = cuda.source().replace("BARRIER();  {barrier}", "//")
cuda.source = lambda: broken
forest = hard_forest("many_chunks")
device = cuda.load(forest)
print("loaded", flush=True)
check(device, forest, probe_values(forest, 700))
"""
    variables = os.environ | {"PYTHONPATH": f"{rig.SITE}{os.pathsep}{rig.SITE.parents[2]}"}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert done.stdout == b"loaded\n", done.stderr
    assert done.returncode != 0
