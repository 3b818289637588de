"""Compute a forest's quantities on its device, or on the host if the device has no kernel."""

import threading
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray import devices
from silvic_ray.arrays import beside, on_host
from silvic_ray.devices.base import Device, Quantity, Values
from silvic_ray.model.forest import Forest
from silvic_ray.verify.compare import Difference, first_wrong_sum
from silvic_ray.verify.selftest import self_test_quantity
from silvic_ray.verify.tolerance import sum_tolerance


class Quantities:
    """Safe to share between threads. `Scorer.self_test` covers raw scores, and this the others."""

    def __init__(self, forest: Forest, kind: str, device: Device) -> None:
        self._forest, self._kind, self._device = forest, kind, device
        self._offered = devices.backend(kind).QUANTITIES
        self._tested: set[Quantity] = {"raw_scores"}
        self._first_use = threading.Lock()

    @cached_property
    def _host(self) -> Device:
        return devices.backend(devices.CPU.name).load(self._forest)

    @cached_property
    def _sum_tolerance(self) -> NDArray[np.float64]:
        return sum_tolerance(self._forest)

    def device_of(self, quantity: Quantity) -> str:
        """The device that computes it, as a message names it."""
        return devices.label(self._kind if quantity in self._offered else devices.CPU.name)

    def compute(self, quantity: Quantity, values: Values) -> Any:
        """A CuPy matrix gives a CuPy array, even if the host does the work."""
        is_offered = quantity in self._offered
        if quantity not in self._tested:
            with self._first_use:
                if quantity not in self._tested:
                    kernel = getattr(self._device if is_offered else self._host, quantity)
                    self_test_quantity(self._forest, quantity, kernel, self.device_of(quantity))
                    self._tested.add(quantity)
        if is_offered:
            return getattr(self._device, quantity)(values)
        return beside(values, getattr(self._host, quantity)(on_host(values)))

    def first_wrong_sum(self, contributions: Any, raw_scores: Any) -> Difference | None:
        return first_wrong_sum(contributions, raw_scores, self._sum_tolerance)
