"""The functions that `--transform` applies after the link, in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.links import Link


def _round_away(z: NDArray[np.float64]) -> Any:
    # floor(|z| + 0.5) would be wrong just below one half, where that sum rounds up to 1.
    whole = np.trunc(z)
    return np.where(np.abs(z - whole) == 0.5, whole + np.sign(z), np.rint(z))


TRANSFORMS: dict[str, Callable[[NDArray[np.float64]], Any]] = {
    "abs": np.abs,
    "neg": np.negative,
    # `maximum(-0.0, 0.0)` is -0.0 on some processors. Adding 0.0 always makes it 0.0.
    "relu": lambda z: np.maximum(z, 0.0) + 0.0,
    "sign": np.sign,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": Link("sigmoid"),
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "reciprocal": np.reciprocal,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "round-away": _round_away,
}
