"""A link turns raw scores into predictions, in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


def _softmax(z: Any) -> Any:
    weights = np.exp(z - z.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def _sorted(z: Any) -> Any:
    z.sort(axis=1)
    return z


def _mean_variance(z: Any) -> Any:
    z[:, 1] = np.exp(2 * z[:, 1])
    return z


# kernels/cuda/link.cu has each of these for a GPU.
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda z: z,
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


@dataclass(frozen=True)
class Link:
    """`function(scale * raw / divisor)`. An averaged forest's divisor is its round count."""

    function: str = "identity"
    scale: float = 1.0
    divisor: int = 1

    def __call__(self, raw: Any) -> Any:
        """Float64 predictions for raw scores of shape (rows, outputs). The caller rounds them."""
        # Column-major order makes a sum across outputs faster, because it adds whole columns.
        z = raw.astype(np.float64, order="F")
        if self.divisor != 1:
            z /= self.divisor
        if self.scale != 1:
            z *= self.scale
        with np.errstate(all="ignore"):
            return _FUNCTIONS[self.function](z)
