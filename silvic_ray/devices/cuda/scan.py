"""The routes of `scan.cu`. They suit numeric forests of small trees over few features."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from silvic_ray.devices.cuda.chains import PLANE_MASKS, Chains, build_chains
from silvic_ray.devices.cuda.planes import Planes
from silvic_ray.devices.cuda.route import Route
from silvic_ray.devices.cuda.runtime import WARP, Gpu
from silvic_ray.model.forest import Forest

# In the scan, every tree takes as many steps as the largest has splits. So if any tree has more
# leaves than this, the walk is faster.
_MOST_LEAVES = 128
# Threads in a team, and thread blocks on a multiprocessor. Smaller teams need less shared memory
# but have more bank conflicts, so only the first few shapes that fit are timed.
_SHAPES = ((8, 1), (4, 1), (4, 2), (2, 1), (2, 2))
_MOST_ROUTES = 3
_MOST_WARPS = 16
_LEAST_WARPS = 8
_LANE_BYTES = 16
_SLOTS = 8


def scan_routes(gpu: Gpu, forest: Forest, planes: Planes) -> Iterator[Route]:
    leaf_count = int(np.diff(forest.leaf_starts).max())
    is_supported = not planes.sets and planes.code_bytes == 1 and forest.leaf_width == 1
    if not (is_supported and 1 < leaf_count <= _MOST_LEAVES):
        return
    # At least 5 bits: trees of up to 16 leaves would gain little from a kernel of their own.
    exit_bits = max(leaf_count - 1, 31).bit_length()
    chains = cache(partial(build_chains, forest, planes, exit_bits))
    fitting = []
    for lanes, blocks in _SHAPES:
        masks_bytes = planes.row_bytes * PLANE_MASKS * lanes * _LANE_BYTES
        # A warp's `Room` has its slots, and a float32 for each exit of each team.
        teams = WARP // lanes
        room_bytes = _SLOTS * WARP * _LANE_BYTES + 4 * teams * 2**exit_bits
        warps = min((gpu.shared_bytes(blocks) - masks_bytes) // room_bytes, _MOST_WARPS // blocks)
        if warps >= max(_LEAST_WARPS // blocks, lanes):
            fitting.append((lanes, warps, masks_bytes + warps * room_bytes))
    for lanes, warps, shared_bytes in fitting[:_MOST_ROUTES]:
        kernel = gpu.compile("scan", ["scan.cu"], {"LANES": lanes, "EXIT_BITS": exit_bits})
        yield _route(gpu, forest, chains(), planes.row_bytes, kernel, lanes, warps, shared_bytes)


def _route(
    gpu: Gpu,
    forest: Forest,
    chains: Chains,
    row_bytes: int,
    kernel: Any,
    lanes: int,
    warps: int,
    shared_bytes: int,
) -> Route:
    tables = gpu.upload(*chains.bundles(forest, WARP // lanes), forest.base)
    sizes = np.array([row_bytes, chains.steps.shape[1], forest.output_count], np.uint32)
    fixed_arguments = *tables, *sizes
    threads = warps * WARP
    block_rows = 8 * lanes * _LANE_BYTES  # One for each bit of a team's mask.

    def queue(strips: Any, scores: Any) -> None:
        blocks = -(-len(scores) // block_rows)
        arguments = strips, len(scores), scores, *fixed_arguments
        kernel((blocks,), (threads,), arguments, shared_mem=shared_bytes)

    wave_rows = gpu.resident_blocks(kernel, threads, shared_bytes) * block_rows
    return Route(f"scan, {warps} warps, {block_rows} rows", queue, wave_rows, row_bytes)
