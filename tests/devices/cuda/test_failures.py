"""What a user sees when the CUDA device cannot work. None of this needs a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from silvic_ray.devices import cuda
from silvic_ray.devices.cuda import runtime, trees
from silvic_ray.errors import DeviceError, InputError, ModelError, RunError
from silvic_ray.verify.selftest import probe_values
from tests.devices.cuda.test_scoring import check
from tests.forests import random_forest
from tests.rigs import cuda as rig
from tests.rigs._cuda_forests import hard_forest


def fail(error):
    def raiser(*arguments):
        raise error

    return raiser


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    cuda.check(random_forest())
    with pytest.raises(DeviceError, match=r"'cuda' needs CuPy, which is not installed.*\[cuda12\]"):
        cuda.describe()


def test_a_driver_imports_no_cupy():
    code = """
import importlib.util, sys
from silvic_ray import cli, devices
from tests.forests import random_forest
devices.backend("cuda").check(random_forest())
assert importlib.util.find_spec("cupy") and "cupy" not in sys.modules
"""
    paths = os.pathsep.join(filter(None, [rig.SITE, os.environ.get("PYTHONPATH")]))
    variables, root = os.environ | {"PYTHONPATH": paths}, Path(__file__).parents[3]
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, timeout=90)
    assert done.returncode == 0, done.stderr


def test_cupy_that_fails_to_load(monkeypatch, tmp_path):
    advice = "\n=====\nFailed to import CuPy.\n\nOriginal error:\n  no libcudart\n=====\n"
    (tmp_path / "cupy.py").write_text(f"raise ImportError({advice!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(DeviceError, match=r"needs CuPy, which fails to load \(no libcudart\)"):
        cuda.describe()


def test_no_nvrtc_gpu_or_driver(monkeypatch):
    def refused(message):
        with pytest.raises(DeviceError, match=f"'cuda' {message}"):
            cuda.describe()

    cupy = rig.pretend(monkeypatch)
    cuda_runtime = cupy.cuda.runtime
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", fail(RuntimeError("not found")))
    refused(r"needs NVRTC.*\[ctk\]")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    refused("found no GPU")
    monkeypatch.setattr(cuda_runtime, "getDeviceCount", fail(cuda_runtime.CUDARuntimeError(35)))
    refused("needs a newer NVIDIA driver")
    monkeypatch.setattr(cuda_runtime, "driverGetVersion", lambda: 0)
    refused("needs an NVIDIA driver")


def test_no_cuda_headers(cupy, monkeypatch):
    monkeypatch.setattr(cupy, "RawKernel", fail(RuntimeError("Failed to find CUDA headers.")))
    with pytest.raises(DeviceError, match=r"could not compile its kernel .*headers.*\[ctk\]"):
        cuda.load(random_forest())


def test_too_little_memory(monkeypatch):
    rig.pretend(monkeypatch, gpu_bytes=100_000)
    with pytest.raises(DeviceError, match=r"'cuda' has too little free memory .*out of memory"):
        cuda.load(random_forest())


def test_too_little_pinned_memory(cupy, monkeypatch):
    refusal = cupy.cuda.runtime.CUDARuntimeError(2)
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", fail(refusal))
    with pytest.raises(DeviceError, match=r"'cuda' could not pin .* of host memory"):
        cuda.load(random_forest())


def test_a_fault_is_a_run_error_and_spoils_no_later_call(cupy, monkeypatch):
    forest = random_forest()
    device, fault = cuda.load(forest), cupy.cuda.runtime.CUDARuntimeError(700)
    with monkeypatch.context() as patch:
        patch.setattr(cupy.cuda.Event, "synchronize", fail(fault))
        with pytest.raises(RunError, match=r"'cuda' failed while scoring .*IllegalAddress"):
            device.raw_scores(probe_values(forest, 900, np.float32))
    check(device, forest, probe_values(forest, 500))


def test_rows_on_another_gpu(monkeypatch):
    cupy, forest = rig.pretend(monkeypatch), random_forest()
    with cupy.cuda.Device(1):
        rows = cupy.asarray(probe_values(forest, 5))
    with pytest.raises(InputError, match="rows are on GPU 1, but the model is on GPU 0"):
        cuda.load(forest).raw_scores(rows)


def test_a_tree_past_the_kernels_offsets_is_refused(monkeypatch):
    # A record is 12 bytes of header and 4 for each of its 2 * leaves - 1 nodes.
    monkeypatch.setattr(trees, "MAX_CHUNK_BYTES", 1024)
    cuda.check(random_forest(leaves=127))
    with pytest.raises(ModelError, match=r"128 leaves .* too large for device 'cuda'"):
        cuda.check(random_forest(leaves=128))


def break_source(monkeypatch, old, new):
    source = runtime.source
    monkeypatch.setattr(runtime, "source", lambda files: source(files).replace(old, new))


def test_the_rig_stops_an_endless_walk(every_route, monkeypatch):
    rig.pretend(monkeypatch, block_instructions=1 << 24)
    break_source(monkeypatch, "while (moving)", "while (true)")
    forest = random_forest()
    with pytest.raises(RunError, match="endless loop"):
        check(cuda.load(forest), forest, probe_values(forest, 5))


@pytest.mark.parametrize(
    ("name", "barrier"),
    [
        ("many_chunks", "No thread is still walking"),
        ("many_chunks", "The chunk is fully copied"),
        ("many_chunks", "The strips are fully copied"),
        ("many_bundles", "The masks are complete"),
        ("many_bundles", "The exits are complete"),
    ],
)
def test_the_rig_notices_a_missing_barrier(every_route, monkeypatch, name, barrier):
    rig.pretend(monkeypatch, block_instructions=1 << 28)
    break_source(monkeypatch, f"__syncthreads();  // {barrier}", "//")
    forest = hard_forest(name)
    device = cuda.load(forest)
    noticed = "Arrays are not equal|endless loop|misaligned|out-of-bounds"
    with pytest.raises((AssertionError, RunError), match=noticed):
        check(device, forest, probe_values(forest, 700))
