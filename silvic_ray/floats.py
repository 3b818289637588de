"""Cast NumPy and CuPy arrays with the same results.

CuPy's own casts flush subnormal float32 numbers to zero, so those are worked out from their bits.
"""

from typing import Any

import numpy as np

_SIGN = np.int32(-(2**31))
_LEAST_NORMAL_BITS = 1 << 23
_LEAST = 2.0**-149


def cast(array: Any, dtype: type, order: str = "K") -> Any:
    with np.errstate(over="ignore"):
        result = array.astype(dtype, order=order)
    if type(array).__module__.partition(".")[0] != "cupy":
        return result
    if array.dtype == np.float32 and dtype is np.float64:
        steps = array.view(np.int32) & ~_SIGN
        np.copyto(result, np.copysign(steps * _LEAST, result), where=steps < _LEAST_NORMAL_BITS)
    elif array.dtype == np.float64 and dtype is np.float32:
        tiny = np.abs(array) < _LEAST_NORMAL_BITS * _LEAST
        steps = np.rint(np.where(tiny, np.abs(array), 0) / _LEAST).astype(np.int32)
        result.view(np.int32)[...] |= steps
    return result
