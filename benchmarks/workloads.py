"""Seeded forests and rows. Models are trained once and kept in CACHE."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

CACHE = Path(os.environ.get("SILVIC_BENCH_CACHE", "build/benchmarks")).resolve()

Matrix = NDArray[Any]
_SUFFIXES = {"lightgbm": "txt", "xgboost": "ubj", "catboost": "json", "sklearn": "skops"}


@dataclass(frozen=True)
class Workload:
    name: str
    features: int
    trees: int
    size: int | None
    """The most leaves a tree for LightGBM; otherwise the greatest depth."""
    trainer: str = "lightgbm"
    missing: float = 0.1
    """The share of NaN in every fourth feature."""
    categorical: int = 0
    """How many of the last features hold codes, of 8 to 200 categories."""
    classes: int = 2
    training_rows: int = 60_000
    params: dict[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [f"Column_{index}" for index in range(self.features)]

    def rows(self, count: int, seed: int = 1) -> Matrix:
        """Float32, column-major. Features are normal, log-normal and small counts in turn."""
        rng = np.random.default_rng(seed)
        by_feature = rng.standard_normal((self.features, count), np.float32)
        for index, values in enumerate(by_feature):
            if index >= self.features - self.categorical:
                values[:] = rng.random(count) ** 2 * (8, 24, 60, 200)[index % 4] // 1
            elif index % 3:
                values[:] = np.exp(values) if index % 3 == 1 else np.abs(8 * values) // 1
            if index % 4 == 0:
                values[rng.random(count) < self.missing] = np.nan
        return by_feature.T

    def table(self, rows: Matrix) -> pa.Table:
        return pa.table(list(rows.T), names=self.columns)

    def input_table(self, count: int, seed: int = 1) -> pa.Table:
        """Rows as a job's files hold them."""
        return self.table(self.rows(count, seed))

    def matrix(self, table: pa.Table) -> Matrix:
        """The features of an `input_table`, as another library takes them."""
        return np.stack([table[name].to_numpy() for name in self.columns], axis=1)

    @property
    def model_file(self) -> Path:
        path = CACHE / f"{self.name}.{_SUFFIXES[self.trainer]}"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            rows, partial = (
                self.rows(self.training_rows, seed=0),
                path.with_stem(f"{self.name}-new"),
            )
            getattr(self, f"_train_{self.trainer}")(rows, self.labels(rows), str(partial))
            partial.rename(path)
        return path

    def labels(self, rows: Matrix) -> NDArray[np.int64]:
        """Equal-sized classes of a noisy signal in which every feature and many pairs count."""
        rng = np.random.default_rng(2)
        scaled = (rows - np.nanmean(rows, axis=0)) / np.nanstd(rows, axis=0)
        effects = np.tanh(np.where(np.isnan(scaled), 0.7, scaled))
        for index in range(self.features - self.categorical, self.features):
            codes = np.nan_to_num(rows[:, index]).astype(int)
            effects[:, index] = rng.uniform(-1, 1, 200)[codes]
        first, second = rng.integers(self.features, size=(2, 2 * self.features))
        signal = effects @ rng.normal(size=self.features)
        signal += np.einsum("ij,ij->i", effects[:, first], effects[:, second])
        ends = np.quantile(signal, np.arange(1, self.classes) / self.classes)
        return np.searchsorted(ends, signal + rng.normal(size=len(rows)))

    @property
    def _lightgbm_params(self) -> dict[str, Any]:
        params = {"objective": "binary", "learning_rate": 0.03, "feature_fraction": 0.8}
        if self.classes > 2:
            params |= {"objective": "multiclass", "num_class": self.classes}
        params |= {"num_leaves": self.size, "deterministic": True, "force_col_wise": True}
        return params | {"num_threads": 1, "verbose": -1} | self.params

    def _train_lightgbm(self, rows: Matrix, labels: Matrix, path: str) -> None:
        import lightgbm

        codes = list(range(self.features - self.categorical, self.features))
        data = lightgbm.Dataset(rows, labels, categorical_feature=codes)
        rounds = self.trees // self.classes if self.classes > 2 else self.trees
        lightgbm.train(self._lightgbm_params, data, rounds).save_model(path)

    def _train_xgboost(self, rows: Matrix, labels: Matrix, path: str) -> None:
        import xgboost

        params = {"objective": "binary:logistic", "max_depth": self.size, "eta": 0.03, "nthread": 1}
        data = xgboost.DMatrix(rows, labels)
        xgboost.train(params | self.params, data, self.trees).save_model(path)

    def _train_catboost(self, rows: Matrix, labels: Matrix, path: str) -> None:
        import catboost

        model = catboost.CatBoostClassifier(
            self.trees, depth=self.size, verbose=False, allow_writing_files=False, thread_count=1
        )
        model.fit(rows, labels).save_model(path, format="json")

    def _train_sklearn(self, rows: Matrix, labels: Matrix, path: str) -> None:
        import skops.io
        from sklearn.ensemble import RandomForestClassifier

        model = RandomForestClassifier(self.trees, max_depth=self.size, random_state=0, n_jobs=-1)
        skops.io.dump(model.fit(rows, labels), path)


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("small", 28, 500, 31, missing=0.0),
        Workload("medium", 50, 1000, 63),
        Workload("deep", 100, 500, 255),
        Workload("classes-10", 40, 1000, 31, classes=10),
        Workload("categorical", 30, 500, 63, categorical=20),
        Workload("features-1000", 1000, 500, 63, training_rows=10_000),
        Workload("trees-5000", 40, 5000, 31, training_rows=30_000),
        Workload("xgboost-depth-6", 50, 500, 6, "xgboost"),
        Workload("xgboost-depth-12", 50, 300, 12, "xgboost"),
        Workload("random-forest", 30, 200, None, "sklearn", missing=0.0, training_rows=100_000),
        Workload("catboost", 50, 1000, 6, "catboost"),
    ]
}


def fresh_workloads(seed: int, count: int = 3) -> list[Workload]:
    """Shapes drawn at random, so that no kernel can have been tuned to them."""
    rng = np.random.default_rng(seed)

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    shapes = [(between(8, 200), between(100, 1500), between(8, 256)) for _ in range(count)]
    return [
        Workload(
            f"fresh-{trees}x{leaves}x{features}",
            features,
            trees,
            leaves,
            categorical=features // 5 * (trees % 2),
            training_rows=30_000,
        )
        for features, trees, leaves in shapes
    ]
