"""Turn rows that are on the GPU into strips of codes, with `encode.cu`."""

from typing import Any, NamedTuple

import numpy as np

from silvic_ray.devices.cuda.planes import GROUP, Planes
from silvic_ray.devices.cuda.runtime import WARP, Gpu

_WARPS = 4


class GpuRows(NamedTuple):
    """Where feature values are in the GPU's memory. Strides are in bytes."""

    row_count: int
    values_at: int
    item_bytes: int
    """Of the widest feature."""
    row_major: bool
    columns_at: int = 0
    """The address of an array of `encode.cu`'s `Column`, with an item for each feature that is
    read. If the address is 0, the strides below apply."""
    feature_stride: int = 0
    row_stride: int = 0

    @classmethod
    def of_matrix(cls, values: Any) -> "GpuRows":
        """For a CuPy array of shape (features, rows)."""
        feature_stride, row_stride = values.strides
        return cls(
            row_count=values.shape[1],
            values_at=values.data.ptr,
            item_bytes=values.itemsize,
            row_major=abs(feature_stride) < abs(row_stride),
            feature_stride=feature_stride,
            row_stride=row_stride,
        )


class Encoder:
    def __init__(self, gpu: Gpu, planes: Planes) -> None:
        self._cupy, self.row_bytes = gpu.cupy, planes.row_bytes
        self._plane_count = len(planes.table)
        self._kernel = gpu.compile("encode", ["encode.cu"], {"GROUP": GROUP, **planes.constants})
        self._tables = gpu.upload(planes.table, planes.cuts32, planes.cuts64, planes.classes)

    def encode(self, rows: GpuRows, first: int, count: int) -> Any:
        """Queue the work for `count` rows from row `first`. Gives a row of words for each strip."""
        strip_count = -(-count // WARP)
        strips = self._cupy.empty((strip_count, WARP * self.row_bytes // 4), np.uint32)
        blocks = -(-strip_count // _WARPS) * -(-self._plane_count // WARP)
        layout = rows.feature_stride, rows.row_stride, rows.item_bytes, int(rows.row_major)
        where = rows.values_at, rows.columns_at, *layout, first, count
        # Row-major values pass through shared memory: a padded square of them for each warp.
        shared_bytes = _WARPS * WARP * (WARP + 1) * rows.item_bytes if rows.row_major else 0
        self._kernel(
            (blocks,),
            (_WARPS * WARP,),
            (*where, strips, self._plane_count, *self._tables),
            shared_mem=shared_bytes,
        )
        return strips
