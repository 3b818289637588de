"""A forest's speed on paper, from the cycles that the real kernel spends on the stand-in."""

from dataclasses import dataclass

import numpy as np

from silvic_ray.devices.neuron.cache import KERNEL_FILE
from silvic_ray.devices.neuron.grouping import group_forest
from tests.rigs._neuron.runtime import strict_nki


@dataclass(frozen=True)
class Estimate:
    instructions: int
    launches: int
    tile_rows: int
    host_bytes_per_row: int
    overlapped_rows_per_s: float
    """If the busiest of the tensor engine, the vector engine and DMA never waits."""
    serial_rows_per_s: float
    """If no two of them ever work at once."""


def estimate(forest):
    grouping = group_forest(forest)
    shape = grouping.shape
    # No instruction's cost depends on its data.
    zeros = {name: np.zeros(*form) for name, form in shape.tensors().items()}
    core = strict_nki.count(strict_nki.load(KERNEL_FILE)["add_trees"], **zeros)
    launches = sum(shape.launches(band) for band in grouping.bands)
    rows = shape.rows / launches
    return Estimate(
        core.instructions,
        launches,
        shape.rows,
        shape.plane_panels * shape.planes + 4 * shape.lanes * len(grouping.bands),
        rows / max(core.busy_s.values()),
        rows / sum(core.busy_s.values()),
    )
