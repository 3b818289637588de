"""A link turns raw scores into predictions, in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

UNKNOWN = "unknown"
"""The link of an objective that we do not know. Such a model gives no `score`."""
LEAST_EXPECTILE_GAP = 1e-6


def _softmax(z: Any) -> Any:
    weights = np.exp(z - z.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def _sorted(z: Any) -> Any:
    z.sort(axis=1)
    return z


def _mean_variance(z: Any) -> Any:
    z[:, 1] = np.exp(2 * z[:, 1])
    return z


def _expectiles(z: Any) -> Any:
    """XGBoost keeps expectiles in order: each raw score after the first gives the next gap."""
    z[:, 1:] = np.logaddexp(0.0, z[:, 1:]) + LEAST_EXPECTILE_GAP
    return z.cumsum(axis=1)


# kernels/cuda/link.cu has each of these for a GPU.
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda z: z,
    "expectiles": _expectiles,
    "signed_square": lambda z: z * np.abs(z),
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "softmax": _softmax,
    "exp": np.exp,
    "softplus": lambda z: np.logaddexp(0.0, z),
    "argmax": lambda z: z.argmax(axis=1, keepdims=True).astype(np.float64),
    "step": lambda z: (z > 0).astype(np.float64),
    "sorted": _sorted,
    "mean_variance": _mean_variance,
}


class Calibration(Protocol):
    """Turns the raw scores of one classifier or more, side by side, into probabilities."""

    @property
    def digest(self) -> str: ...

    @property
    def member_count(self) -> int: ...

    @property
    def is_steep(self) -> bool:
        """Whether it can magnify float32's rounding errors many times."""

    def __call__(self, raw: Any) -> Any: ...


class Threshold(NamedTuple):
    """Class `positive` (0 or 1) is predicted if that class's score is at least `least`."""

    positive: int
    least: float
    of_raw_score: bool


@dataclass(frozen=True)
class Link:
    """`function(scale * raw / divisor)`. An averaged forest's divisor is its round count."""

    function: str = "identity"
    scale: float = 1.0
    divisor: int = 1
    calibration: Calibration | None = None
    """If set, it takes the place of the formula."""

    @property
    def member_count(self) -> int:
        return self.calibration.member_count if self.calibration else 1

    def __call__(self, raw: Any) -> Any:
        """Float64 predictions for raw scores of shape (rows, outputs). The caller rounds them."""
        if self.calibration:
            return self.calibration(raw)
        # Column-major order makes a sum across outputs faster, because it adds whole columns.
        z = raw.astype(np.float64, order="F")
        if self.divisor != 1:
            z /= self.divisor
        if self.scale != 1:
            z *= self.scale
        with np.errstate(all="ignore"):
            return z if self.function == UNKNOWN else _FUNCTIONS[self.function](z)
