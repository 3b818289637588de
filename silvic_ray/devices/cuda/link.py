"""Turn raw scores that are on a GPU into predictions, with `link.cu`."""

from functools import cache
from typing import Any

import numpy as np

from silvic_ray.devices.cuda.runtime import Gpu
from silvic_ray.model.links import Link

_THREADS = 256


def linked(link: Link, raw: Any, width: int) -> Any:
    """As `link(raw)`, rounded to float32. It is queued on the current stream of the current GPU."""
    gpu, kernel = _compile(link.function, raw.device.id)
    scores = gpu.cupy.empty((len(raw), width), np.float32)
    if len(raw):
        arguments = raw, scores, *raw.shape, width, float(link.scale), float(link.divisor)
        kernel((-(-len(raw) // _THREADS),), (_THREADS,), arguments)
    return scores


@cache
def _compile(function: str, gpu_id: int) -> tuple[Gpu, Any]:
    gpu = Gpu()
    return gpu, gpu.compile("link", ["link.cu"], {"LINK": function})
