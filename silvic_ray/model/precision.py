"""How a training library adds up a raw score, for `--precision library`."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.forest import Forest

Precision = Literal["float32", "library"]

EXTRAS = ("float64_base", "float64_leaf_values", "float64_scale")
"""The extras that a float64 sum needs."""


class Float64Sum(NamedTuple):
    """A raw score is `(start + each tree's leaf, in model order) * scale + shift`, in float64."""

    start: NDArray[np.float64]
    leaf_values: NDArray[np.float64]
    scale: float
    shift: NDArray[np.float64]

    def finished(self, sums: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(all="ignore"):
            return sums * self.scale + self.shift


def is_float64(forest: Forest, precision: Precision | None) -> bool:
    """Whether raw scores are summed in float64. Never for XGBoost, which itself adds in float32."""
    calibration = forest.link.calibration
    default = "library" if calibration and calibration.is_steep else "float32"
    return (precision or default) == "library" and forest.format != "XGBoost"


def float64_sum(forest: Forest) -> Float64Sum:
    base, values = forest.exact_base, forest.unscaled_leaf_values
    if forest.float64_scale is None:
        # Adding -0 changes no number, not even a zero's sign.
        return Float64Sum(base, values, scale=1.0, shift=np.full_like(base, -0.0))
    return Float64Sum(np.zeros_like(base), values, scale=float(forest.float64_scale[0]), shift=base)
