"""`nki.isa`: each instruction's rules, its result and its cost.

The cost formulas are from Page.ISA at tag v2.26.1, as 2.32.0 omits them. The vector engine's
overhead and its penalty for long strides are from Page.ARCHITECTURE.
"""

import math

import numpy as np

from .core import BANK_BYTES, running
from .rules import Page, require, restrict
from .tensor import ITEM_BYTES, Tensor

_MIN_CYCLES = 64
# AWS documents this for small or dependent instructions. Charging it to all understates the speed.
_VECTOR_OVERHEAD_CYCLES = 100
_FAST_STRIDE_BYTES = 16


def dma_copy(*, dst, src):
    require("psum" not in (dst.buffer, src.buffer), "DMA cannot reach psum", Page.ISA)
    size = math.prod(src.shape)
    require(math.prod(dst.shape) == size, "DMA needs equal element counts", Page.ISA)
    dst.write(src.read())
    running.get().transfer(size * max(ITEM_BYTES[dst.dtype], ITEM_BYTES[src.dtype]))


def _check_access(*tiles):
    for tile in tiles:
        require(
            max(tile.shape) < 1 << 16,
            "an engine takes an axis's size as a uint16",
            Page.ARCHITECTURE,
        )
        require(
            tile.longest_stride < 1 << 15,
            "an engine takes an axis's stride as an int16",
            Page.ARCHITECTURE,
        )


def nc_matmul(*, dst, stationary, moving, accumulate=None):
    require(stationary.buffer == moving.buffer == "sbuf", "a matmul reads sbuf", Page.ISA)
    require(dst.buffer == "psum", "a matmul writes psum", Page.ISA)
    dtypes = {stationary.dtype, moving.dtype}
    require(dtypes <= {"bfloat16", "float32"}, "a matmul takes no integers", Page.ISA)
    restrict(dtypes == {"bfloat16"}, "a matmul is not documented to keep all of float32's bits")
    _check_access(dst, stationary, moving)
    restrict(len(stationary.shape) == len(moving.shape) == 2, "only matrices are modelled")
    (depth, columns), width = stationary.shape, moving.shape[1]
    require(columns <= 128, "the stationary tile has at most 128 columns", Page.ISA)
    require(width <= 512, "the moving tile has at most 512 columns", Page.ISA)
    require(moving.shape[0] == depth and dst.shape == (columns, width), "shapes disagree", Page.ISA)
    first, last = dst.byte_span
    require(
        first // BANK_BYTES == last // BANK_BYTES,
        "a matmul's result must lie in one bank",
        Page.ARCHITECTURE,
    )
    dst.write_product(stationary.read().T @ moving.read(), accumulate)
    running.get().spend("tensor", max(min(_MIN_CYCLES, columns), width))


def _vector(dst, inputs, cycles_per_element):
    """Check and count a Vector Engine instruction, and give its inputs as matrices."""
    tiles = [dst, *inputs]
    require(all(tile.on_chip for tile in tiles), "an engine cannot reach HBM", Page.ISA)
    require(len({tile.shape[0] for tile in tiles}) == 1, "partition counts disagree", Page.ISA)
    require(
        [tile.buffer for tile in inputs] != ["psum"] * 2, "both inputs cannot be in psum", Page.ISA
    )
    _check_access(*tiles)
    if any(tile.inner_stride_bytes >= _FAST_STRIDE_BYTES for tile in tiles):
        cycles_per_element *= 2
    cycles = max(_MIN_CYCLES, cycles_per_element * inputs[0].free_size)
    running.get().spend("vector", cycles + _VECTOR_OVERHEAD_CYCLES)
    return [tile.read().reshape(tile.shape[0], -1) for tile in inputs]


def _elementwise(dst, inputs, cycles_per_element):
    require(
        all(tile.free_size == dst.free_size for tile in inputs), "tiles do not broadcast", Page.ISA
    )
    return _vector(dst, inputs, cycles_per_element)


def _scalar(operand, data):
    if not isinstance(operand, Tensor):
        return np.float32(operand)
    require(operand.on_chip, "an engine cannot reach HBM", Page.ISA)
    require(operand.dtype == "float32", "a scalar operand must be float32", Page.ISA)
    require(
        operand.shape == (data.shape[0], 1),
        "a scalar operand has one element a partition",
        Page.ISA,
    )
    return operand.read()


def tensor_scalar(*, dst, data, op0, operand0):
    (values,) = _elementwise(dst, [data], 1)
    dst.write(op0(values, _scalar(operand0, data)))


def scalar_tensor_tensor(*, dst, data, op0, operand0, op1, operand1):
    first, second = _elementwise(dst, [data, operand1], 2)
    dst.write(op1(op0(first, _scalar(operand0, data)), second))


def tensor_tensor(*, dst, data1, data2, op):
    cycles_per_element = 1 if "psum" in (data1.buffer, data2.buffer) else 2
    with np.errstate(over="ignore"):
        dst.write(op(*_elementwise(dst, [data1, data2], cycles_per_element)))


def tensor_reduce(*, dst, op, data, axis):
    require(axis[-1] == len(data.shape) - 1, "a reduction ends at the last free axis", Page.ISA)
    restrict(len(axis) == 1, "only one reduced axis is modelled")
    require(dst.free_size * data.shape[-1] == data.free_size, "shapes disagree", Page.ISA)
    (values,) = _vector(dst, [data], 1)
    parts = np.ascontiguousarray(values.reshape(-1, data.shape[-1]).T)
    forward, backward = op.reduce(parts), op.reduce(parts[::-1].copy())
    restrict((forward == backward).all(), "the result depends on the order, which is undocumented")
    dst.write(forward)
