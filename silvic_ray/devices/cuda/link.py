"""Turn raw scores that are on a GPU into predictions, with `link.cu`."""

from functools import cache
from typing import Any

from silvic_ray.devices.cuda.runtime import Gpu
from silvic_ray.model.links import Link

_THREADS = 256


def linked(link: Link, raw: Any, width: int) -> Any:
    """As `link(raw)`, rounded to the type of `raw`. It is queued on the current stream."""
    gpu, kernel = _compile(link.function, raw.itemsize, raw.device.id)
    scores = gpu.cupy.empty((len(raw), width), raw.dtype)
    if len(raw):
        arguments = raw, scores, *raw.shape, width, float(link.scale), float(link.divisor)
        kernel((-(-len(raw) // _THREADS),), (_THREADS,), arguments)
    return scores


@cache
def _compile(function: str, item_bytes: int, gpu_id: int) -> tuple[Gpu, Any]:
    """For the current GPU. `gpu_id` only keeps each GPU's entry in the cache apart."""
    gpu = Gpu()
    constants = {"LINK": function, "SCORE_TYPE": "float" if item_bytes == 4 else "double"}
    return gpu, gpu.compile("link", ["link.cu"], constants)
