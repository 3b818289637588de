"""A forest's speed on paper, from the cycles that the real kernel spends on the stand-in."""

from dataclasses import dataclass

import numpy as np

from silvic_ray.devices.neuron.cache import KERNEL_FILE
from silvic_ray.devices.neuron.grouping import group_forest
from tests.rigs._neuron.runtime import strict_nki

# Measured through nrtpy 2.35.30 on an inf2.xlarge by https://github.com/fusezap/fusezap-core
# (docs/NKI_BACKEND.md, "N4 run 1" and "N4 run 2").
LAUNCH_S = 90e-6
WRITE_MIB_S = 100e-6
READ_MIB_S = 160e-6


@dataclass(frozen=True)
class Estimate:
    instructions: int
    launches: int
    tile_rows: int
    host_bytes_per_row: int
    overlapped_rows_per_s: float
    """If copies hide behind the core's work, and its busiest engine waits only for launches."""
    serial_rows_per_s: float
    """If no two of the engines, launches and copies ever overlap."""


def _copy_s(size, mib_s):
    """A smaller copy is charged as 1 MiB, the smallest that was timed."""
    return mib_s * max(1, size / 2**20)


def estimate(forest):
    grouping = group_forest(forest)
    shape = grouping.shape
    # No instruction's cost depends on its data.
    zeros = {name: np.zeros(*form) for name, form in shape.tensors().items()}
    core = strict_nki.count(strict_nki.load(KERNEL_FILE)["add_trees"], **zeros)
    launches = sum(shape.launches(band) for band in grouping.bands)
    copies_s = _copy_s(zeros["planes"].nbytes, WRITE_MIB_S)
    copies_s += len(grouping.bands) * _copy_s(zeros["totals"].nbytes, READ_MIB_S)
    return Estimate(
        core.instructions,
        launches,
        shape.rows,
        shape.plane_panels * shape.planes + 4 * shape.lanes * len(grouping.bands),
        shape.rows / max(launches * (LAUNCH_S + max(core.busy_s.values())), copies_s),
        shape.rows / (launches * (LAUNCH_S + sum(core.busy_s.values())) + copies_s),
    )
