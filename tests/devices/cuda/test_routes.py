"""The routes that each GPU gets, the choice among them, and the code that NVRTC makes of them."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from silvic_ray.devices import cuda
from silvic_ray.devices.codebook import build_codebook
from silvic_ray.devices.cuda import tuning
from silvic_ray.devices.cuda.planes import build_planes
from silvic_ray.devices.cuda.route import Route
from silvic_ray.devices.cuda.trees import pack_trees
from silvic_ray.verify.selftest import probe_values
from tests.devices.cuda.test_scoring import check
from tests.forests import random_forest
from tests.rigs import _cuda_nvrtc as nvrtc
from tests.rigs import cuda as rig
from tests.rigs._cuda_forests import GPUS, HARD_FORESTS, hard_forest

needs_nvrtc = pytest.mark.skipif(not nvrtc.library(), reason="needs the nvidia-cuda-nvrtc wheel")


def families(device):
    return {name.split(",")[0] for name in device.kernels()}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    ("features", "wanted"),
    [(4, {"scan", "walk", "spread"}), (100, {"walk", "spread"}), (1500, {"spread"})],
)
def test_routes_fit_smaller_gpus(every_route, monkeypatch, gpu, features, wanted):
    rig.pretend(monkeypatch, **GPUS[gpu])
    forest = random_forest(trees=60, leaves=63, features=features)
    device = cuda.load(forest)
    assert families(device) == wanted
    check(device, forest, probe_values(forest, 300, np.float32))


def test_wide_rows_may_have_their_codes_in_either_memory(every_route):
    names = cuda.load(random_forest(trees=60, leaves=63, features=500)).kernels()
    assert {f"spread, codes in {place} memory" for place in ("shared", "global")} <= set(names)


def test_the_timing_decides_which_route_takes_a_batch(cupy, monkeypatch):
    def pretended_ms(gpu, route, strips, scores):
        least, per_row = (1, 1) if route.name.startswith("spread") else (1000, 0.001)
        return least + per_row * len(scores) * (2 if route.name.startswith("scan") else 1)

    def spy(*arguments, fastest=tuning.fastest):
        chosen.append(timing := fastest(*arguments))
        return timing

    chosen, forest = [], random_forest()
    monkeypatch.setattr(tuning, "_best_ms", pretended_ms)
    monkeypatch.setattr(tuning, "fastest", spy)
    device = cuda.load(forest)
    assert families(device) >= {"spread", "walk"}
    for rows, family in ((10, "spread"), (1500, "walk")):
        device.raw_scores(probe_values(forest, rows))
        assert chosen[-1].route.name.startswith(family)


def test_a_route_that_never_wins_is_dropped():
    def timing(least_ms, full_ms):
        return tuning.Timing(Route("", None, 10_000, 8), least_ms, 10_000, full_ms)

    quick, steady, poor = timing(0.1, 9), timing(1, 2), timing(1.1, 9)
    assert tuning.useful([poor, steady, quick], 1 << 30) == [quick, steady]


@pytest.mark.parametrize(("spare_bytes", "rows"), [(25_000, 2000), (9990, 992), (1, 32)])
def test_a_part_is_whole_waves_or_else_whole_strips(spare_bytes, rows):
    assert Route("", None, wave_rows=1000, row_bytes=10).rows_at_once(spare_bytes) == rows


def test_the_hard_forests_reach_every_format():
    reached = []
    for forest in map(hard_forest, HARD_FORESTS):
        planes = build_planes(forest, build_codebook(forest))
        reached.append({**planes.constants, **pack_trees(forest, planes).constants})
    assert {c["CODE_TYPE"] for c in reached} == {"u8", "u16", "u32"}
    assert len({(c["NODE_TYPE"], c["SETS"]) for c in reached}) == 4
    assert {c["LEAVES_INLINE"] for c in reached if c["LEAF_WIDTH"] == 1} == {0, 1}
    assert len(np.unique(hard_forest("thresholds_100000").threshold)) > 100_000
    forest = hard_forest("divided_plane")
    planes = build_planes(forest, build_codebook(forest))
    assert planes.code_bytes == 1
    assert planes.table["missing_code"][planes.table["feature"] == 0].tolist()[0] == 255


@needs_nvrtc
@pytest.mark.parametrize("architecture", ["75", "86"])
def test_nvrtc_compiles_the_kernels_for_other_gpus_and_flushes_no_score(
    every_route, monkeypatch, architecture
):
    def spy(source, name, options, make=every_route.RawKernel):
        variants[source, options] = name
        return make(source, name, options)

    variants = {}
    monkeypatch.setattr(every_route, "RawKernel", spy)
    for forest in (hard_forest("leaves_50000"), hard_forest("wide_leaves"), random_forest()):
        device = cuda.load(forest)
    device.contributions(probe_values(forest, 1))
    with ThreadPoolExecutor(2) as pool:
        built = list(pool.map(lambda v: nvrtc.compile_for(f"sm_{architecture}", *v), variants))
    assert set(variants.values()) == {"encode", "walk", "total", "scan", "explain"}
    for name, (ptx, machine_code, log) in zip(variants.values(), built):
        assert machine_code.startswith(b"\x7fELF")
        assert "warning" not in log
        on_floats = set(re.findall(r"(?<![\w.])\w[\w.:]*\.f(?:16|32)\w*", ptx))
        arithmetic = {op for op in on_floats if op.split(".")[0] not in {"ld", "st", "mov", "selp"}}
        if name != "explain":
            assert arithmetic == {"cvt.f64.f32" if name == "encode" else "add.rn.f32"}


@needs_nvrtc
def test_a_plain_addition_would_be_flushed():
    code = 'extern "C" __global__ void add(float* x) { x[0] += x[1]; }'
    assert "add.ftz.f32" in nvrtc.compile_for("sm_75", code, ())[0]
