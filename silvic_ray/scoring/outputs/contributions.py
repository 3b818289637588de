"""The output `contributions`: SHAP values of the raw score, with the bias last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_lists
from silvic_ray.errors import InputError
from silvic_ray.model import precision
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.explained import Explained, Influence
from silvic_ray.scoring.outputs.base import Output
from silvic_ray.spec import Scoring
from silvic_ray.verify.compare import Difference, first_beyond, first_wrong_sum, written_lists
from silvic_ray.verify.tolerance import (
    contribution_tolerance,
    of_inputs,
    offset_tolerance,
    sum_tolerance,
)


def library_divisor(forest: Forest) -> int:
    """The number to divide contributions by, so that they match the training library's.

    Our kernels' SHAP values explain the sum of the trees. LightGBM's do too, even for a random
    forest, so its divisor is 1. A scikit-learn random forest's contributions must explain the mean
    of the trees, so its divisor is the number of trees.
    """
    return forest.link.divisor if forest.format == "scikit-learn" else 1


def mixed_columns(names: Sequence[str]) -> InputError:
    listed = ", ".join(map(repr, names[:8]))
    if len(names) > 8:
        listed += " and more"
    return InputError(
        f"a step of the pipeline may mix the columns {listed}, so none has a contribution of its "
        "own; ask for reasons, with those columns in one of `reason_groups`"
    )


class _Expected(NamedTuple):
    sums: NDArray[np.float64]
    """For every sampled row, what its contributions must add up to."""
    rows: NDArray[np.int64]
    """The positions in the sample of the rows whose contributions are checked one by one."""
    contributions: NDArray[np.float64]
    """The reference's contributions, for `rows` only."""
    offset_tolerance: NDArray[np.float64]
    """For every sampled row, the extra tolerance for rounding caused by its `--offset` value."""


@dataclass(frozen=True, eq=False)
class Contributions(Output):
    """A list of float32, or one such list for each of the model's outputs."""

    name = "contributions"
    needs = "contributions"
    extras = (*precision.EXTRAS, "split_covers", "leaf_covers")
    divisor: int
    tolerance: NDArray[np.float64]
    """Shape (outputs, features + 1)."""
    sum_tolerance: NDArray[np.float64]
    tree_count: int

    @classmethod
    def of(cls, forest: Forest, options: Scoring) -> Self:
        inputs = forest.inputs
        if inputs.derivation and inputs.derivation.mixtures:
            mixed = inputs.derivation.mixtures[0]
            raise mixed_columns([inputs.features[index].name for index in mixed])
        return cls.in_equal_shares(forest)

    @classmethod
    def in_equal_shares(cls, forest: Forest) -> Self:
        """As `of`, but also for a pipeline with a step that mixes inputs.

        Such inputs get equal shares of a contribution, so only their sum has a meaning.
        """
        forest.required_covers()
        divisor = library_divisor(forest)
        tolerance = of_inputs(forest, contribution_tolerance(forest))
        return cls(divisor, tolerance / divisor, sum_tolerance(forest) / divisor, forest.tree_count)

    @property
    def _row_shape(self) -> tuple[int, ...]:
        return self.tolerance.shape if len(self.tolerance) > 1 else self.tolerance.shape[1:]

    @property
    def fields(self) -> list[pa.Field]:
        one = pa.list_(pa.float32())
        return [pa.field(self.name, pa.list_(one) if len(self.tolerance) > 1 else one)]

    @property
    def values_per_row(self) -> int:
        return self.tolerance.size

    def compute(self, quantity: Explained) -> Any:
        table = quantity.of_all()
        return table if self.divisor == 1 else table / np.float32(self.divisor)

    @staticmethod
    def influence(computed: NDArray[np.float32], good: NDArray[np.int64]) -> Influence:
        """Sum each feature's absolute contributions over the good rows and the model's outputs."""
        table = computed if len(good) == len(computed) else computed[good]
        magnitudes = np.abs(table).sum(axis=(0, 1), dtype=np.float64)[:-1]
        return Influence(len(good), magnitudes, np.zeros(0))

    def arrays(self, computed: Any) -> list[pa.Array]:
        return [as_lists(computed.reshape(len(computed), *self._row_shape))]

    def reference(self, quantity: Explained) -> _Expected:
        sums = quantity.raw_scores.astype(np.float64) / self.divisor
        rows = quantity.rows_to_check(quantity.good)
        for_offsets = np.zeros_like(sums) + offset_tolerance(self.tree_count, quantity.offsets)
        return _Expected(sums, rows, quantity.of(rows) / self.divisor, for_offsets)

    def compare(self, written: pa.Table, expected: _Expected) -> Difference | None:
        got = written_lists(written[self.name], self._row_shape)
        if isinstance(got, Difference):
            return got
        got = got.reshape(len(got), *self.tolerance.shape)
        allowed = np.tile(self.tolerance, (len(expected.rows), 1, 1))
        allowed[:, :, -1] += expected.offset_tolerance[expected.rows]
        if difference := first_beyond(got[expected.rows], expected.contributions, allowed):
            return difference._replace(row=int(expected.rows[difference.row]))
        return first_wrong_sum(got, expected.sums, self.sum_tolerance + expected.offset_tolerance)
