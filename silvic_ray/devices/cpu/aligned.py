"""Arrays that start on a cache line, so that no vector straddles two."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.kernels.cpu.vectors import LINE_BYTES


def aligned_zeros(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.zeros(size + 2 * LINE_BYTES, np.uint8)
    start = -spare.ctypes.data % (2 * LINE_BYTES)
    return spare[start : start + size].view(dtype).reshape(shape)
