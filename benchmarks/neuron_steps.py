"""One step of `benchmarks.neuron_check`. Its last line of output is its result.

Each step has its own process, because a process keeps its core until it exits.
"""

import argparse
import json
import platform
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import neuron_simulator
from silvic_ray.devices import neuron
from silvic_ray.devices.base import Device
from silvic_ray.devices.neuron import cache, sdk
from silvic_ray.devices.neuron.grouping import group_forest
from silvic_ray.errors import SilvicError
from silvic_ray.model.forest import Forest
from silvic_ray.verify import reference
from silvic_ray.verify.compare import first_difference
from silvic_ray.verify.selftest import probe_values, self_test
from tests.forests import SHAPES, random_forest
from tests.rigs._neuron.estimate import estimate

# Between them they take each loop of the kernel more than once.
_SHAPES = ["numeric", "stumps", "leaves_3000", "vector_leaves", "many_features", "many_categories"]
FORESTS: dict[str, Any] = {name: SHAPES[name] for name in _SHAPES} | {
    # Two launches of a program near the cap on instructions.
    "longest": {"trees": 1000, "leaves": 63, "features": 50, "thresholds": 254}
}

_CALLERS = 4
_TIMED_TILES = 32
_TIMINGS = 3


def host(compiler: sdk.Compiler) -> str:
    versions = [f"{name} {version}" for name, version in json.loads(compiler.versions).items()]
    options = [f"{name}={value}" for name, value in compiler.options.items()]
    return ", ".join([*versions, *options, f"target {compiler.target}", platform.platform()])


def compile_kernel(compiler: sdk.Compiler, forest: Forest) -> str:
    neff = cache.compiled_kernel(compiler, group_forest(forest).shape.tensors())
    return f"The NEFF file has {neff.stat().st_size:,} bytes."


def simulate(compiler: sdk.Compiler, forest: Forest) -> str:
    rows = group_forest(forest).shape.rows
    # The simulator's guide names NeuronCore-v2 only as trn1. Inf2 has the same core.
    device = neuron_simulator.load(replace(compiler, target="trn1"), forest)
    _require_same_bits(device, forest, rows, 0, "in the simulator")
    return f"{rows:,} rows have the reference's bits."


def core(_: sdk.Compiler, forest: Forest) -> str:
    """Check and time a real core: one tile in flight, then several, to isolate overlap faults."""
    paper, speeds = estimate(forest), []
    rows = neuron.TILES_IN_FLIGHT * paper.tile_rows + 1
    for tiles in (1, neuron.TILES_IN_FLIGHT):
        device, where = neuron.load(forest, tiles), f"with {tiles} in flight"
        self_test(forest, device.kernels(), f"neuron, {where},")
        with ThreadPoolExecutor(_CALLERS) as pool:
            checks = [
                pool.submit(_require_same_bits, device, forest, rows, seed, where)
                for seed in range(_CALLERS)
            ]
        for check in checks:
            check.result()
        speeds.append(f"{_rows_per_s(device, forest, paper.tile_rows) / 1e6:.3g} {where}")
    return (
        f"Same bits. M rows/s: {', '.join(speeds)}; estimated "
        f"{paper.serial_rows_per_s / 1e6:.3g} to {paper.overlapped_rows_per_s / 1e6:.3g}."
    )


def _require_same_bits(device: Device, forest: Forest, rows: int, seed: int, where: str) -> None:
    values = probe_values(forest, rows, seed=seed)
    want = reference.raw_scores(forest, values)
    if difference := first_difference(device.raw_scores(values), want):
        sys.exit(f"The raw score of row {difference.row} {where} is {difference.description}")


def _rows_per_s(device: Device, forest: Forest, tile_rows: int) -> float:
    """The best of several timings, from values in the host's memory to raw scores there."""
    values = np.tile(probe_values(forest, tile_rows, np.float32), _TIMED_TILES)
    times_s = []
    for _ in range(_TIMINGS):
        began = time.perf_counter()
        device.raw_scores(values)
        times_s.append(time.perf_counter() - began)
    return _TIMED_TILES * tile_rows / min(times_s)


_ACTIONS: dict[str, Callable[[sdk.Compiler, Forest], str]] = {
    "compile": compile_kernel,
    "simulate": simulate,
    "core": core,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.neuron_steps", description=__doc__)
    parser.add_argument("--target", help="compile for this, and look for no device")
    parser.add_argument("action", choices=["host", *_ACTIONS])
    parser.add_argument("forest", nargs="?", choices=list(FORESTS), default="numeric")
    options = parser.parse_args()
    try:
        target = options.target
        compiler = sdk.find_cross_compiler(target) if target else sdk.find_compiler()
        if options.action == "host":
            print(host(compiler))
        else:
            print(_ACTIONS[options.action](compiler, random_forest(**FORESTS[options.forest])))
    except SilvicError as error:
        sys.exit(" ".join(str(error).splitlines()))


if __name__ == "__main__":
    main()
