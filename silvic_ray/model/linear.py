"""The leaves of LightGBM's linear trees."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class LinearLeaves(NamedTuple):
    """A leaf's value is its constant plus each of its terms in turn, in float64.

    A term is a coefficient times a feature's value. Leaf `i` of the forest has the terms
    `term_starts[i]:term_starts[i + 1]`. If any of those terms' features is missing, the leaf's
    value comes from the forest's `leaf_values` instead.
    """

    constants: NDArray[np.float64]
    term_starts: NDArray[np.int64]
    features: NDArray[np.int32]
    coefficients: NDArray[np.float64]

    def first(self, leaves: int) -> "LinearLeaves":
        terms = self.term_starts[leaves]
        return LinearLeaves(
            self.constants[:leaves],
            self.term_starts[: leaves + 1],
            self.features[:terms],
            self.coefficients[:terms],
        )
