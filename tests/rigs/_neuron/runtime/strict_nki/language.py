"""`nki.language`: allocation, and the names of buffers, dtypes and operators."""

import numpy as np

from .tensor import Tensor as NkiTensor

sbuf, psum, shared_hbm = "sbuf", "psum", "shared_hbm"
uint8, uint16, bfloat16, float32 = "uint8", "uint16", "bfloat16", "float32"
add, multiply, equal, greater = np.add, np.multiply, np.equal, np.greater


def ndarray(shape, dtype, buffer=sbuf):
    return NkiTensor.allocate(shape, dtype, buffer)
