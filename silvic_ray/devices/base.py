"""What every device offers."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.forest import Forest

Values = Sequence[NDArray[Any]] | NDArray[Any]
"""One float32 or float64 array per feature, of any stride, with NaN for a missing value.

A matrix of shape (features, rows) is such a sequence. A feature that no split reads holds
anything, and often has stride 0.
"""


class Device(Protocol):
    """A forest held on one device."""

    def raw_scores(self, values: Values) -> NDArray[np.float32]:
        """Shape (rows, outputs), with the reference's bits. Many threads may call this at once."""


class Backend(Protocol):
    """A module in this package. It imports without its SDK, so that a driver needs none."""

    def describe(self) -> str:
        """Name this process's device, or raise DeviceError saying what is missing."""

    def check(self, forest: Forest) -> None:
        """Raise ModelError if the device cannot score the forest exactly. Needs no device."""

    def load(self, forest: Forest) -> Device:
        """Put the forest on this process's device."""
