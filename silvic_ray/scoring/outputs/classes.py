"""The output `class`: the label of the most likely class."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow
from silvic_ray.devices.base import Quantity
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Forest, Level
from silvic_ray.model.links import Link
from silvic_ray.scoring.outputs.scores import raw_quantity
from silvic_ray.spec import Scoring
from silvic_ray.verify.compare import Difference


@dataclass(frozen=True)
class Class:
    name: ClassVar[str] = "class"
    needs: Quantity
    labels: pa.Array
    link: Link

    @classmethod
    def of(cls, forest: Forest, options: Scoring) -> Self:
        if forest.classes is None:
            raise InputError(
                f"the model's objective, {forest.objective}, has no classes; "
                "drop `class` from --outputs"
            )
        return cls(raw_quantity(forest, options), pa.array(forest.classes), forest.link)

    @property
    def fields(self) -> list[pa.Field]:
        return [pa.field(self.name, self.labels.type)]

    def compute(self, quantity: Any) -> Any:
        """Each row's position among the labels."""
        if quantity.shape[1] > 1:
            return quantity.argmax(axis=1)
        return (self.link(quantity)[:, 0] > 0.5).astype(np.int64)

    def is_writable(self, computed: Any) -> NDArray[np.bool_]:
        return np.ones(len(computed), np.bool_)

    def arrays(self, computed: Any) -> list[pa.Array]:
        return [self.labels.take(as_arrow(computed))]

    def reference(self, quantity: Any) -> list[Level]:
        labels = self.labels.to_pylist()
        if quantity.shape[1] > 1:
            return [labels[row.index(max(row))] for row in quantity.tolist()]
        return [labels[1] if row[0] > 0.5 else labels[0] for row in self.link(quantity).tolist()]

    def compare(self, written: pa.Table, expected: list[Level]) -> Difference | None:
        for row, (got, want) in enumerate(zip(written[self.name].to_pylist(), expected)):
            if got != want:
                return Difference(row, f"{got}, but should be {want}")
        return None
