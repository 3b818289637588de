"""Time each route briefly, and choose among them by the size of a batch.

Every route gives the same bits, so a poor timing can only cost speed.
"""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from silvic_ray.devices.cuda.route import Route
from silvic_ray.devices.cuda.runtime import WARP, Gpu

_TRIES = 3
_BATCH_SIZES = [1 << bits for bits in range(5, 25)]

log = logging.getLogger(__name__)


class Timing(NamedTuple):
    route: Route
    least_ms: float
    """For one strip."""
    rows: int
    """A wave, or less if memory allows no more."""
    full_ms: float
    """For `rows`."""

    def estimate_ms(self, rows: int, spare_bytes: int) -> float:
        parts = -(-rows // self.route.rows_at_once(spare_bytes))
        share = rows / parts / self.rows
        # Up to `self.rows`, interpolate from `least_ms` to `full_ms`. Beyond it, scale `full_ms`.
        interpolated_ms = self.least_ms + share * (self.full_ms - self.least_ms)
        return parts * max(interpolated_ms, share * self.full_ms)


def fastest(timings: Iterable[Timing], rows: int, spare_bytes: int) -> Timing:
    return min(timings, key=lambda timing: timing.estimate_ms(rows, spare_bytes))


def useful(timings: list[Timing], spare_bytes: int) -> list[Timing]:
    """Those that are the fastest for a batch of some size."""
    return list(dict.fromkeys(fastest(timings, rows, spare_bytes) for rows in _BATCH_SIZES))


def time_route(gpu: Gpu, route: Route, probe: Any, outputs: int, spare_bytes: int) -> Timing:
    """`probe` holds a few strips, which are repeated to fill the GPU."""
    rows = min(route.wave_rows, route.rows_at_once(spare_bytes), spare_bytes // (4 * outputs))
    rows = max(rows, WARP)
    strip_count = -(-rows // WARP)
    repeats = -(-strip_count // len(probe))
    strips = gpu.cupy.tile(probe, (repeats, 1))[:strip_count]
    scores = gpu.cupy.empty((rows, outputs), np.float32)
    least_ms = _best_ms(gpu, route, strips[:1], scores[:WARP])
    full_ms = _best_ms(gpu, route, strips, scores)
    log.debug("%s: %.3f ms at least, and %.3f ms for %d rows", route.name, least_ms, full_ms, rows)
    return Timing(route, least_ms, rows, full_ms)


def _best_ms(gpu: Gpu, route: Route, strips: Any, scores: Any) -> float:
    cuda = gpu.cupy.cuda
    marks = [cuda.Event() for _ in range(_TRIES + 1)]
    marks[0].record()
    for mark in marks[1:]:
        route.queue(strips, scores)
        mark.record()
    marks[-1].synchronize()
    return float(min(map(cuda.get_elapsed_time, marks, marks[1:])))
