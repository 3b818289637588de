"""The output `leaves`: the leaf reached in each tree, as the training library numbers it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_lists
from silvic_ray.model.extras import library_leaves
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.outputs.base import Output
from silvic_ray.spec import Scoring
from silvic_ray.verify.compare import Difference, first_other_leaf, written_lists


@dataclass(frozen=True, eq=False)
class Leaves(Output):
    name = "leaves"
    needs = "leaves"
    extras = ("leaf_numbers",)
    leaf_starts: NDArray[np.int64]
    numbers: NDArray[Any] | None
    """None if the library numbers its leaves as we do."""

    @classmethod
    def of(cls, forest: Forest, options: Scoring) -> Self:
        return cls(forest.leaf_starts, forest.leaf_numbers)

    @property
    def fields(self) -> list[pa.Field]:
        return [pa.field(self.name, pa.list_(pa.int32()))]

    @property
    def values_per_row(self) -> int:
        return len(self.leaf_starts) - 1

    def compute(self, quantity: Any) -> Any:
        return library_leaves(quantity, self.leaf_starts, self.numbers)

    def arrays(self, computed: Any) -> list[pa.Array]:
        return [as_lists(computed)]

    def reference(self, quantity: Any) -> Any:
        return self.compute(quantity)

    def compare(self, written: pa.Table, expected: Any) -> Difference | None:
        got = written_lists(written[self.name], expected.shape[1:])
        return got if isinstance(got, Difference) else first_other_leaf(got, expected)
