"""The lake: a feature table of the types that people have, and a forest trained on it.

Of every 12 columns, 3 are ratios, 2 amounts, 1 a decimal, 3 counts, 1 a flag and 2 text. Half of
them have nulls.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.workloads import Matrix, Workload

_PATTERN = 3 * ["ratio"] + 2 * ["amount"] + ["balance"] + 3 * ["count"] + ["flag", "tier", "region"]
_NULL_SHARES = (0.03, 0.3, 0.7)
# In sorted order, which is how pandas numbers categories.
_LEVELS = {
    name: pa.array(sorted(f"{name} {number}" for number in range(count)))
    for name, count in (("tier", 8), ("region", 200))
}


def _column(name: str, count: int, null_share: float, rng: np.random.Generator) -> pa.Array:
    family, index = name.split("_")
    normal, nulls = rng.standard_normal(count), rng.random(count) < null_share
    if family in _LEVELS:
        codes = len(_LEVELS[family]) * rng.random(count) ** 3
        return _LEVELS[family].take(pa.array(codes.astype(np.int32), mask=nulls))
    if family == "balance":
        return pa.array(np.exp(normal + 5).round(2), mask=nulls).cast(pa.decimal128(12, 2))
    if family == "amount":
        return pa.array(np.exp(normal + 3).round(2) * (normal > -0.5), mask=nulls)
    if family == "count":
        scale = int(index) % 3
        return pa.array(np.exp(normal + scale).astype("i8" if scale == 2 else "i4"), mask=nulls)
    return pa.array(normal > 0.8 if family == "flag" else normal, mask=nulls)


@dataclass(frozen=True)
class Lake(Workload):
    @property
    def columns(self) -> list[str]:
        return [f"{_PATTERN[i % len(_PATTERN)]}_{i}" for i in range(self.features)]

    def input_table(self, count: int, seed: int = 1) -> pa.Table:
        rng, columns = np.random.default_rng(seed), {}
        for index, name in enumerate(self.columns):
            repeat = index // len(_PATTERN)
            null_share = _NULL_SHARES[repeat % 3] if (index + repeat) % 2 else 0
            columns[name] = _column(name, count, null_share, rng)
        return pa.table(columns)

    def rows(self, count: int, seed: int = 1) -> Matrix:
        return self.matrix(self.input_table(count, seed))

    def matrix(self, table: pa.Table) -> Matrix:
        """What a user of another library has to make: float32, with codes for text."""
        by_feature = np.empty((self.features, len(table)), np.float32)
        for name, values in zip(self.columns, by_feature):
            column, levels = table[name], _LEVELS.get(name.split("_")[0])
            numbers = column if levels is None else pc.index_in(column, levels)
            values[:] = numbers.cast(pa.float32(), safe=False).to_numpy()
        return by_feature.T

    def labels(self, rows: Matrix) -> Any:
        rng, effects = np.random.default_rng(2), np.empty(rows.shape)
        for name, values, effect in zip(self.columns, rows.T, effects.T):
            if name.split("_")[0] in _LEVELS:
                effect[:] = rng.normal(size=201)[np.nan_to_num(values, nan=200).astype(int)] / 3
            else:
                known = np.sort(values[~np.isnan(values)])
                effect[:] = np.searchsorted(known, values) / len(known) - 0.5
                effect[np.isnan(values)] = 0.2
        first, second = rng.integers(self.features, size=(2, self.features))
        signal = effects @ rng.normal(size=self.features)
        signal += 2 * np.einsum("ij,ij->i", effects[:, first], effects[:, second])
        return signal + rng.normal(size=len(rows)) > np.median(signal)

    def _train_lightgbm(self, rows: Matrix, labels: Matrix, path: str) -> None:
        import lightgbm
        import pandas as pd

        frame = pd.DataFrame(rows, columns=self.columns)
        for name in self.columns:
            if (levels := _LEVELS.get(name.split("_")[0])) is not None:
                codes = frame[name].fillna(-1).astype(int)
                frame[name] = pd.Categorical.from_codes(codes, levels.to_pylist())
        data = lightgbm.Dataset(frame, labels)
        lightgbm.train(self._lightgbm_params, data, self.trees).save_model(path)


LAKE = Lake("lake", 120, 600, 63, training_rows=50_000)


def fresh_lake(seed: int) -> Lake:
    """A shape drawn at random, so that nothing can have been tuned to it."""
    features, trees, leaves = np.random.default_rng(seed).integers([24, 200, 16], [240, 1000, 128])
    name = f"lake-{trees}x{leaves}x{features}"
    return Lake(name, int(features), int(trees), int(leaves), training_rows=30_000)
