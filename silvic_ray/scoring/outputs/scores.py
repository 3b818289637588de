"""The outputs `raw_score` and `score`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_column
from silvic_ray.devices.base import Quantity
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Forest
from silvic_ray.model.links import Link
from silvic_ray.model.precision import is_float64
from silvic_ray.scoring.outputs.base import Output
from silvic_ray.scoring.outputs.transforms import TRANSFORMS
from silvic_ray.spec import Scoring
from silvic_ray.verify.compare import Difference, first_written_difference

# How far a float64 score may be from the reference's, in units of the last place. Functions such as
# `exp` differ between machines in the last bit, and later steps of a link can magnify that.
_FLOAT64_ULPS = 1 << 12


def raw_quantity(forest: Forest, options: Scoring) -> Quantity:
    return "float64_scores" if is_float64(forest, options.precision) else "raw_scores"


@dataclass(frozen=True)
class RawScore(Output):
    """A float, or a list with one for each of the model's outputs."""

    name = "raw_score"
    needs: Quantity
    width: int

    @classmethod
    def of(cls, forest: Forest, options: Scoring) -> Self:
        return cls(raw_quantity(forest, options), forest.output_count)

    @property
    def dtype(self) -> type:
        return np.float32 if self.needs == "raw_scores" else np.float64

    @property
    def ulps(self) -> int:
        """By how much it may differ from the reference, in units of the last place."""
        return 0

    @property
    def fields(self) -> list[pa.Field]:
        one = pa.from_numpy_dtype(self.dtype)
        return [pa.field(self.name, pa.list_(one) if self.width > 1 else one)]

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
    """Applies the link and the transforms to the raw score in float64, then rounds to `dtype`."""

    name = "score"
    link: Link
    transform: tuple[str, ...] = ()

    @classmethod
    def of(cls, forest: Forest, options: Scoring) -> Self:
        if unknown := [name for name in options.transform if name not in TRANSFORMS]:
            raise InputError(
                f"there is no transform {unknown[0]!r}; choose from {', '.join(TRANSFORMS)}"
            )
        # A link such as argmax turns several raw scores into one score.
        width = forest.link(forest.base[None, :]).shape[1]
        return cls(raw_quantity(forest, options), width, forest.link, options.transform)

    @property
    def in_float32(self) -> Self:
        return replace(self, needs="raw_scores")

    @property
    def ulps(self) -> int:
        return 1 if self.dtype is np.float32 else _FLOAT64_ULPS

    def compute(self, quantity: Any) -> Any:
        scores = self.link(quantity)
        with np.errstate(all="ignore"):
            for name in self.transform:
                scores = TRANSFORMS[name](scores)
            return scores.astype(self.dtype, order="C")
