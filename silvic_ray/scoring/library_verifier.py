"""Compare sampled rows with the training library too, for `verify --against-library`."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from silvic_ray.errors import CheckError, InputError
from silvic_ray.model.native import Native
from silvic_ray.model.pipeline.derivation import Pipeline
from silvic_ray.model.pipeline.running import as_fitted, in_form
from silvic_ray.scoring.verifier import Verifier
from silvic_ray.verify import reference
from silvic_ray.verify.sample import Sample
from silvic_ray.verify.values import input_columns

# The libraries' own links differ from ours by a few roundings.
_LINK_ROUNDINGS = 64


@dataclass(frozen=True, kw_only=True)
class LibraryVerifier(Verifier):
    """Compares the written scores with the reference, and then the reference with the library.

    In the second comparison the reference adds as the library does, so that differences in
    rounding cannot hide a wrong branch.
    """

    native: Native
    largest_differences: list[float] = field(default_factory=list)
    """For each sample that passed, the largest difference between library and reference."""

    def check(self, sample: Sample, written: pa.Table, device: str) -> None:
        super().check(sample, written, device)
        forest, (values, offsets) = self.forest, self.values_of(sample)
        if offsets is not None and not self.native.gives_raw_scores:
            raise InputError("scikit-learn takes no offset, so leave --against-library out")
        adding = reference.raw_scores if forest.format == "XGBoost" else reference.float64_scores
        ours: Any = adding(forest, values, offsets)
        rounding = np.finfo(ours.dtype).eps
        try:
            with warnings.catch_warnings(action="ignore"):
                theirs = self.native.predict(self._rows(sample, values), offsets)
        except Exception as error:  # A library or a step may raise anything.
            raise InputError(
                f"the library cannot score these rows ({type(error).__name__}: {error}); "
                "leave --against-library out"
            ) from None
        allowed: Any = 0.0
        if not self.native.gives_raw_scores:
            ours = forest.link(ours)
            # A scikit-learn forest adds its trees in any order if it has several threads.
            allowed = (_LINK_ROUNDINGS + forest.tree_count) * rounding * np.maximum(abs(ours), 1)
        elif forest.format == "XGBoost":  # Old versions and dart add in other orders.
            allowed = forest.tree_count * rounding * np.maximum(abs(ours), 1)
        theirs = np.reshape(theirs, ours.shape)
        if len(wrong := np.argwhere(~(abs(theirs - ours) <= allowed))):
            row, output = wrong[0]
            raise CheckError(
                f"{sample.files[row]}, row {sample.rows[row]}: {forest.format} gives "
                f"{theirs[row, output]}, but the reference gives {ours[row, output]}"
            )
        self.largest_differences.append(float(abs(theirs - ours).max()))

    def _rows(self, sample: Sample, values: Any) -> Any:
        """The raw columns if the library needs them, or else a matrix of numbers and codes."""
        import pandas as pd

        inputs, rows = self.forest.inputs, values.shape[1]
        if not inputs.derivation and inputs.rules.arrays_hold_codes:
            return np.where(np.isin(range(len(values)), inputs.used), values.T, 0)
        vector = self.others.vector
        columns = input_columns(inputs, self.features, sample.columns, sample.untyped, vector)
        if isinstance(pipeline := inputs.derivation, Pipeline):
            forms = pipeline.forms_for({index: column.type for index, column in columns.items()})
            return _with_categories(pipeline, pipeline.as_fitted(columns, forms))
        series = {}
        for index, feature in enumerate(inputs.features):
            if index not in columns:
                series[index] = pd.Series([(feature.levels or [0])[0]] * rows)
            elif feature.is_number:
                series[index] = pd.Series(values[index])
            else:
                form: Any = "objects_with_none" if feature.null_is_level else "objects"
                series[index] = in_form(columns[index], form)
        return as_fitted([feature.name for feature in inputs.features], series)


def _with_categories(pipeline: Pipeline, rows: Any) -> Any:
    """Give pandas' category type back to the columns that had it in training.

    Those are the columns that go straight to a forest that stores levels for them.
    """
    member, strands = pipeline.members[0], pipeline.strands[0]
    for strand, inner in zip(strands, member.inputs.features):
        if inner.levels and not inner.null_is_level and strand.state == "encoded":
            name = rows.columns[pipeline.positions[strand.sources[0]]]
            if rows[name].isin(inner.levels).any():
                rows[name] = rows[name].astype("category").cat.set_categories(inner.levels)
    return rows
