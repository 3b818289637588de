"""Tensors and their views. Every dtype is held as float32, in which NaN marks the unwritten."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .core import BANK_BYTES, PARTITIONS, Allocation
from .rules import Page, require, restrict

ITEM_BYTES = {"uint8": 1, "uint16": 2, "bfloat16": 2, "float32": 4}


def _refuse_subnormal(values):
    tiny = np.abs(values) < np.finfo(np.float32).smallest_normal
    restrict(not values[tiny].any(), "what becomes of a subnormal number is undocumented")


def _cast(values, dtype):
    if dtype == "float32" or values.dtype == bool:
        return values
    if dtype == "bfloat16":
        # To nearest, ties to even: about-neuron/arch/neuron-features/rounding-modes.rst
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    restrict((values == values.astype(dtype)).all(), f"rounding to {dtype} is not modelled")
    return values


def _whole(view):
    return view if view.base is None else view.base


@dataclass(eq=False)
class Tensor:
    _data: np.ndarray
    dtype: str
    buffer: str
    _allocation: Allocation | None = None
    _first_partition: int = 0
    _from_matmul: np.ndarray | None = None
    """In PSUM, the elements that a matmul wrote last."""

    @classmethod
    def of_input(cls, array):
        restrict(array.dtype.name in ITEM_BYTES, f"dtype {array.dtype} is not modelled")
        data = array.astype(np.float32)
        require(not np.isnan(data).any(), "a NaN can fail the run", Page.TROUBLESHOOTING)
        if array.dtype == np.float32:
            _refuse_subnormal(data)
        data.flags.writeable = False
        return cls(data, array.dtype.name, "hbm")

    @classmethod
    def allocate(cls, shape, dtype, buffer):
        restrict(dtype in ITEM_BYTES, f"dtype {dtype} is not modelled")
        tensor = cls(np.full(shape, np.nan, np.float32), dtype, buffer)
        if tensor.on_chip:
            require(
                2 <= len(shape) <= 5,
                "a tile has a partition axis and 1 to 4 free axes",
                Page.ARCHITECTURE,
            )
            require(shape[0] <= PARTITIONS, "a tile has at most 128 partitions", Page.ARCHITECTURE)
            tensor._allocation = Allocation(buffer, tensor.free_size * ITEM_BYTES[dtype])
        if buffer == "psum":
            restrict(dtype == "float32", "only float32 is modelled in psum")
            tensor._from_matmul = np.zeros(shape, bool)
        return tensor

    @property
    def shape(self):
        return self._data.shape

    @property
    def on_chip(self):
        return self.buffer in ("sbuf", "psum")

    @property
    def free_size(self):
        return math.prod(self.shape[1:])

    @property
    def inner_stride_bytes(self):
        steps = [step for step, n in zip(self._data.strides[1:], self.shape[1:]) if n > 1]
        return steps[-1] // 4 * ITEM_BYTES[self.dtype] if steps else 0

    @property
    def longest_stride(self):
        """In elements, among the free axes."""
        steps = zip(self._data.strides[1:], self.shape[1:])
        return max((step // 4 for step, n in steps if n > 1), default=0)

    @property
    def byte_span(self):
        """The first and last byte of this float32 view within a partition of its tile."""
        data = self._data
        whole = _whole(data)
        first = (data.ctypes.data - whole.ctypes.data) % whole.strides[0]
        return first, first + sum(s * (n - 1) for s, n in zip(data.strides[1:], data.shape[1:]))

    def _viewed(self, take, first_partition=0):
        marks = None if self._from_matmul is None else take(self._from_matmul)
        first = self._first_partition + first_partition
        return Tensor(take(self._data), self.dtype, self.buffer, self._allocation, first, marks)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        for index, size in zip(key, self.shape):
            part = index if isinstance(index, slice) else slice(index, index + 1)
            start, stop = part.start or 0, size if part.stop is None else part.stop
            restrict(0 <= start < stop <= size, "an index is out of bounds")
        if not self.on_chip:
            return self._viewed(lambda array: array[key])
        rows = key[0] if isinstance(key[0], slice) else slice(key[0], key[0] + 1)
        require(rows.step in (None, 1), "partitions cannot be strided", Page.ARCHITECTURE)
        view = self._viewed(lambda array: array[rows, *key[1:]], rows.start or 0)
        require(
            len(view.shape) >= 2,
            "a tile has a partition axis and 1 to 4 free axes",
            Page.ARCHITECTURE,
        )
        step = 32 if view.shape[0] <= 32 else 64 if view.shape[0] <= 64 else 128
        require(
            view._first_partition % step == 0,
            f"this slice must start at a multiple of {step}",
            Page.ARCHITECTURE,
        )
        return view

    def reshape(self, shape):
        require(
            not self.on_chip or shape[0] == self.shape[0],
            "reshape cannot move partitions",
            Page.LANGUAGE_API,
        )
        restrict(self._data.flags.c_contiguous, "reshape needs a contiguous view")
        return self._viewed(lambda array: array.reshape(shape))

    def view(self, dtype):
        restrict((self.dtype, dtype) == ("uint16", "bfloat16"), "this view is not modelled")
        data = (self.read().astype(np.uint32) << 16).view(np.float32)
        _refuse_subnormal(data)
        # The two would share memory on the device but not here, so neither may change.
        data.flags.writeable = self._data.flags.writeable = False
        return replace(self, _data=data, dtype=dtype)

    def read(self):
        require(
            not np.isnan(self._data.max()),
            "a read of memory that is unwritten, lost or NaN",
            Page.SIMULATOR,
        )
        return self._data

    def write(self, values):
        restrict(self._data.flags.writeable, "inputs and reinterpreted tiles are read-only")
        self._data[...] = _cast(values.reshape(self.shape), self.dtype)
        if self._from_matmul is not None:
            self._from_matmul[...] = False

    def write_product(self, values, accumulate):
        """Write a matmul's result to PSUM.

        Page.ISA says that an overwrite replaces a *location*, and Page.ARCHITECTURE ("Near-memory
        accumulation in PSUM") that it replaces the *bank's* data. We take the stricter reading:
        the rest of the bank is lost. With `accumulate=None` only a bank's first matmul overwrites.
        AWS's kernels rely on that to fill a bank slice by slice, as in aws-neuron/nki-library,
        src/nkilib_src/nkilib/core/output_projection/output_projection_tkg.py.
        """
        bank = self._bank(self._data)
        if accumulate is None:
            accumulate = self._from_matmul.any()
            overwrites_bank = not self._bank(self._from_matmul).any()
            unused = np.isnan(self._data).all()
            require(
                accumulate or unused, "only a matmul's result can be accumulated onto", Page.ISA
            )
        else:
            overwrites_bank = not accumulate
        if accumulate:
            require(
                self._from_matmul.all(), "only a matmul's result can be accumulated onto", Page.ISA
            )
            require(
                not np.isnan(self._data).any(),
                "an overwrite of the bank lost this sum",
                Page.ARCHITECTURE,
            )
            values = self._data + values
        if overwrites_bank:
            bank[...] = np.nan
        self._data[...], self._from_matmul[...] = values, True

    def _bank(self, view):
        """The part of the view's tile that is in the same PSUM bank."""
        whole, size = _whole(view), BANK_BYTES // 4
        first = self.byte_span[0] // BANK_BYTES * size
        return whole.reshape(len(whole), -1)[:, first : first + size]
