"""Cast NumPy and CuPy arrays with the same results."""

import sys
from functools import cache
from typing import Any

import numpy as np

from silvic_ray.arrays import is_cupy

# CuPy's own casts flush subnormal float32 numbers to zero. Inline assembly does not.
_EXACT_CASTS = {
    ("float32", "float64"): 'asm("cvt.f64.f32 %0, %1;" : "=d"(cast) : "f"(value))',
    ("float64", "float32"): 'asm("cvt.rn.f32.f64 %0, %1;" : "=f"(cast) : "d"(value))',
}


def cast(array: Any, dtype: type) -> Any:
    if is_cupy(array):
        names = array.dtype.name, np.dtype(dtype).name
        if names in _EXACT_CASTS:
            return _exact_cast(*names)(array, np.empty_like(array, dtype))
    with np.errstate(over="ignore"):
        return array.astype(dtype)


@cache
def _exact_cast(old: str, new: str) -> Any:
    kernel = sys.modules["cupy"].ElementwiseKernel
    return kernel(f"{old} value", f"{new} cast", _EXACT_CASTS[old, new], "exact_cast")
