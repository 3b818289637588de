"""Hold a forest on one GPU, and take rows through the encoder and a route."""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from silvic_ray.devices.base import Kernel, Quantity
from silvic_ray.devices.codebook import build_codebook
from silvic_ray.devices.cuda import tuning
from silvic_ray.devices.cuda.encoder import Encoder, GpuRows
from silvic_ray.devices.cuda.explainer import contributions_route
from silvic_ray.devices.cuda.planes import build_planes
from silvic_ray.devices.cuda.route import Route
from silvic_ray.devices.cuda.runtime import Gpu, failures, import_cupy
from silvic_ray.devices.cuda.scan import scan_routes
from silvic_ray.devices.cuda.transfer import HostTransfer
from silvic_ray.devices.cuda.walk import Walker
from silvic_ray.errors import DeviceError, InputError, RunError
from silvic_ray.model.forest import Forest
from silvic_ray.verify.selftest import probe_values

# The working memory of a call whose rows are on the GPU. A batch that needs more is done in parts.
_SPARE_BYTES = 256 << 20
_PROBE_ROWS = 256


class CudaDevice:
    """Holds a forest on the GPU that is current when it is made.

    Each quantity also takes a CuPy matrix, and then gives a CuPy array, made on the current stream.
    """

    def __init__(self, forest: Forest) -> None:
        with failures(import_cupy(), DeviceError, "could not be set up"):
            self._gpu, self._forest = Gpu(), forest
            self._planes = build_planes(forest, build_codebook(forest))
            self._encoder = Encoder(self._gpu, self._planes)
            self._timings = tuning.useful(self._time_routes(), _SPARE_BYTES)
            # Free the memory that the timing used. CuPy's pool would reuse it only on this stream,
            # and rows from the host are scored on other streams.
            self._gpu.cupy.get_default_memory_pool().free_all_blocks()
            self._transfers = {"raw_scores": self._new_transfer("raw_scores")}
        self._routes: dict[Quantity, Route] = {}
        self._first_use = threading.Lock()

    def raw_scores(self, values: Any) -> Any:
        return self._compute("raw_scores", None, values)

    def float64_scores(self, values: Any) -> Any:
        return self._compute("float64_scores", self._route_for("float64_scores"), values)

    def leaves(self, values: Any) -> Any:
        return self._compute("leaves", self._route_for("leaves"), values)

    def contributions(self, values: Any) -> Any:
        return self._compute("contributions", self._route_for("contributions"), values)

    def kernels(self) -> Mapping[str, Kernel]:
        routes = [timing.route for timing in self._timings]
        return {route.name: partial(self._compute, "raw_scores", route) for route in routes}

    def _time_routes(self) -> list[tuning.Timing]:
        gpu, forest, planes = self._gpu, self._forest, self._planes
        values = gpu.cupy.asarray(probe_values(forest, _PROBE_ROWS, np.float32, special=0.01))
        probe = self._encoder.encode(GpuRows.of_matrix(values), 0, _PROBE_ROWS)
        routes = (
            *Walker(gpu, forest, planes).score_routes(),
            *scan_routes(gpu, forest, planes),
        )
        outputs = forest.output_count
        return [tuning.time_route(gpu, route, probe, outputs, _SPARE_BYTES) for route in routes]

    def _route_for(self, quantity: Quantity) -> Route:
        gpu = self._gpu
        with self._first_use:
            if quantity not in self._routes:
                with failures(gpu.cupy, DeviceError, "could not be set up"), gpu.current():
                    self._transfers[quantity] = self._new_transfer(quantity)
                    self._routes[quantity] = self._new_route(quantity)
        return self._routes[quantity]

    def _new_route(self, quantity: Quantity) -> Route:
        if quantity == "contributions":
            return contributions_route(self._gpu, self._forest, self._planes)
        walker = Walker(self._gpu, self._forest, self._planes, numbered=True)
        return walker.leaves_route() if quantity == "leaves" else walker.float64_route()

    def _row_type(self, quantity: Quantity) -> tuple[tuple[int, ...], type]:
        """The shape and dtype of one row's result."""
        outputs, features = self._forest.output_count, len(self._forest.features)
        return {
            "raw_scores": ((outputs,), np.float32),
            "float64_scores": ((outputs,), np.float64),
            "leaves": ((self._forest.tree_count,), np.int32),
            "contributions": ((outputs, features + 1), np.float32),
        }[quantity]

    def _new_transfer(self, quantity: Quantity) -> HostTransfer:
        return HostTransfer(self._gpu.cupy, self._planes.features, *self._row_type(quantity))

    def _compute(self, quantity: Quantity, route: Route | None, values: Any) -> Any:
        """If `route` is None, raw scores take the route that is fastest for the number of rows."""
        gpu, cupy = self._gpu, self._gpu.cupy
        with failures(cupy, RunError, "failed while scoring"), gpu.current():
            if not isinstance(values, cupy.ndarray):
                return self._transfers[quantity].compute(values, partial(self._queue, route))
            if values.device.id != gpu.id:
                raise InputError(
                    f"the rows are on GPU {values.device.id}, but the model is on GPU "
                    f"{gpu.id}; copy them there, or load the model on theirs"
                )
            row_shape, dtype = self._row_type(quantity)
            results = cupy.empty((values.shape[1], *row_shape), dtype)
            if len(results):
                self._queue(route, GpuRows.of_matrix(values), results, _SPARE_BYTES)
                # Wait, so that a fault is raised here and no table is freed while in use.
                gpu.wait()
            return results

    def _queue(self, route: Route | None, rows: GpuRows, results: Any, spare_bytes: int) -> None:
        route = route or tuning.fastest(self._timings, rows.row_count, spare_bytes).route
        part_rows = route.rows_at_once(spare_bytes)
        for first in range(0, rows.row_count, part_rows):
            part = results[first : first + part_rows]
            # It is safe to free working memory while a kernel runs: CuPy gives that memory only to
            # later work on the same stream.
            route.queue(self._encoder.encode(rows, first, len(part)), part)
