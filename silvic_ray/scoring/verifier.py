"""Recompute one model's outputs for sampled rows, and compare them with what was written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.errors import WrongScoreError
from silvic_ray.model.forest import Feature, Forest
from silvic_ray.model.inputs import OtherColumns
from silvic_ray.scoring.explained import Explained, Rows
from silvic_ray.scoring.outputs import Output, exact_needs
from silvic_ray.verify import reference
from silvic_ray.verify.compare import (
    Difference,
    first_difference,
    first_other_leaf,
)
from silvic_ray.verify.sample import Sample
from silvic_ray.verify.tolerance import of_inputs
from silvic_ray.verify.values import feature_values, offset_values


@dataclass(frozen=True)
class Verifier:
    """Shares no column conversion, encoder or kernel with the scorer."""

    forest: Forest
    features: Sequence[Feature]
    """The model's inputs, each named after its column in the data, and with its levels."""
    outputs: Sequence[Output]
    explained_rate: float = 1.0
    """The share of all written rows whose contributions are compared with the SHAP reference.

    That reference is slow, so it may run on only part of the sample. For example, if this is 0.001
    and the sample holds 1% of the written rows, it runs on a tenth of the sample.
    """
    others: OtherColumns = field(default_factory=OtherColumns)

    def warm_up(self) -> None:
        """Load the compiled reference now, so that the first sample need not wait for it."""
        reference.raw_scores(self.forest, np.zeros((len(self.forest.features), 1)))

    def check(self, sample: Sample, written: pa.Table, device: str) -> None:
        """Raise WrongScoreError unless the sampled rows of `written` match the reference."""
        rows = sample.rows_of(written)
        explained_share = self.explained_rate * len(written) / len(rows)
        for column, what, difference in self._comparisons(sample, rows, explained_share):
            if difference:
                raise wrong_row(sample, device, column, what, difference)

    def values_of(self, sample: Sample) -> tuple[NDArray[np.float64], reference.Offsets]:
        """The values of the trees' features, and the offsets."""
        (vector, offset), read = self.others, (sample.columns, sample.untyped)
        values = feature_values(self.forest, self.features, *read, len(sample.positions), vector)
        return values, offset_values(self.forest, offset, *read) if offset else None

    def _comparisons(
        self, sample: Sample, written: pa.Table, explained_share: float
    ) -> Iterator[tuple[str, str, Difference | None]]:
        """For each check: the column, its name in a message, and the first wrong row, if any."""
        forest, count = self.forest, len(sample.positions)
        values, offsets = self.values_of(sample)
        needs = exact_needs(self.outputs)
        expected = {n: getattr(reference, n)(forest, values, offsets) for n in needs - {"leaves"}}
        if "leaves" in needs:
            expected["leaves"] = reference.leaves(forest, values)

        def contributions(_: object, rows: Rows) -> Any:
            result = of_inputs(forest, reference.contributions(forest, values[:, rows]))
            if offsets is not None:
                result[:, :, -1] += offsets[rows] - forest.replaced_by_offset
            return result

        for need in sorted(needs & sample.quantities.keys()):
            compare = first_other_leaf if need == "leaves" else first_difference
            yield need, "the device's result", compare(sample.quantities[need], expected[need])
        expected["contributions"] = Explained(
            values,
            expected.get("raw_scores"),
            contributions,
            np.arange(count),
            explained_share,
            offsets,
        )
        for output in self.outputs:
            difference = output.compare(written, output.reference(expected[output.needs]))
            yield output.name, f"the written {output.name}", difference


def wrong_row(
    sample: Sample, device: str, column: str, what: str, difference: Difference
) -> WrongScoreError:
    """The error for a sampled row that differs. The message calls the wrong value `what`."""
    file, row = sample.files[difference.row], sample.rows[difference.row]
    return WrongScoreError(
        f"{file}, row {row}, on device {device}: {what} is {difference.description}",
        device=device,
        file=file,
        row=row,
        column=column,
    )
