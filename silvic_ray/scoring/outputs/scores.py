"""The outputs `raw_score` and `score`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_column
from silvic_ray.devices.base import Quantity
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Forest
from silvic_ray.model.links import Link
from silvic_ray.scoring.outputs.transforms import TRANSFORMS
from silvic_ray.spec import Scoring
from silvic_ray.verify.compare import Difference, first_written_difference


@dataclass(frozen=True)
class RawScore:
    """A float32, or a list with one for each of the model's outputs."""

    name: ClassVar[str] = "raw_score"
    needs: ClassVar[Quantity] = "raw_scores"
    ulps: ClassVar[int] = 0
    """By how much it may differ from the reference, in units of the last place."""
    width: int

    @classmethod
    def of(cls, forest: Forest, options: Scoring) -> Self:
        return cls(forest.output_count)

    @property
    def fields(self) -> list[pa.Field]:
        return [pa.field(self.name, pa.list_(pa.float32()) if self.width > 1 else pa.float32())]

    def compute(self, quantity: Any) -> Any:
        return quantity

    def is_writable(self, computed: Any) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(computed).all(axis=1))

    def arrays(self, computed: Any) -> list[pa.Array]:
        return [as_column(computed)]

    def reference(self, quantity: Any) -> Any:
        return self.compute(quantity)

    def compare(self, written: pa.Table, expected: Any) -> Difference | None:
        return first_written_difference(written[self.name], expected, self.ulps)


@dataclass(frozen=True)
class Score(RawScore):
    """The raw score through the link and the transforms, in float64, and rounded once."""

    name: ClassVar[str] = "score"
    # `exp` and its like differ between machines in the last place.
    ulps: ClassVar[int] = 1
    link: Link
    transform: tuple[str, ...] = ()

    @classmethod
    def of(cls, forest: Forest, options: Scoring) -> Self:
        if unknown := [name for name in options.transform if name not in TRANSFORMS]:
            raise InputError(
                f"there is no transform {unknown[0]!r}; choose from {', '.join(TRANSFORMS)}"
            )
        # A link may make one number of many, as argmax does.
        width = forest.link(forest.base[None, :]).shape[1]
        return cls(width, forest.link, options.transform)

    def compute(self, quantity: Any) -> Any:
        if not isinstance(quantity, np.ndarray):
            # Only a Predictor has raw scores that stay on a GPU, and it takes no transforms.
            from silvic_ray.devices.cuda.link import linked

            return linked(self.link, quantity, self.width)
        scores = self.link(quantity)
        with np.errstate(all="ignore"):
            for name in self.transform:
                scores = TRANSFORMS[name](scores)
            return scores.astype(np.float32, order="C")
