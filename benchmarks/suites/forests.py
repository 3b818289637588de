"""`Predictor.predict` on Arrow, on one thread, against every CPU peer, for many forests."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import Result, check_agreement, race, seconds_of
from benchmarks.peers import Prepare, load_peers
from benchmarks.workloads import WORKLOADS, Matrix, Workload, fresh_workloads
from silvic_ray import Predictor
from silvic_ray.columns.binding import bind
from silvic_ray.columns.values import table_values

ROWS = 200_000
_PUBLIC_MODELS = ("airline", "mtpl2", "nyc_taxi")
_PEER_SPELL_S = 0.4


def check_peer(name: str, theirs: Any, predictor: Predictor, rows: Any) -> None:
    """A peer gives raw scores or predictions, and perhaps both columns of a binary one."""
    raw, theirs = predictor.predict(rows, raw=True), np.reshape(theirs, (len(rows), -1))
    try:
        check_agreement(name, theirs[:, -1] if raw.ndim == 1 else theirs, raw)
    except (AssertionError, ValueError):
        linked = predictor.predict(rows)
        check_agreement(name, theirs[:, -1] if linked.ndim == 1 else theirs, linked)


def against_peers(
    predictor: Predictor, ours: Any, matrix: Matrix, peers: Mapping[str, Prepare]
) -> tuple[float, dict[str, float]]:
    """Seconds per row. A slow peer gets only as many of the rows as it scores in a short spell."""
    actions, counts = {"ours": partial(predictor.predict, ours)}, {"ours": len(matrix)}
    actions["ours"]()
    for name, prepare in peers.items():
        trial = prepare(matrix[:2048])
        check_peer(name, trial(), predictor, matrix[:2048])
        counts[name] = min(len(matrix), 2048 + int(2048 * _PEER_SPELL_S / seconds_of(trial)))
        actions[name] = prepare(matrix[: counts[name]])
    seconds = {name: spent / counts[name] for name, spent in race(actions).items()}
    return seconds.pop("ours"), seconds


def _result(name: str, path: Path, table: pa.Table, features: list[str] | None = None) -> Result:
    predictor = Predictor(path, threads=1, features=features)
    binding = bind(predictor.forest, table.schema, features)
    matrix = np.transpose(table_values(binding, table, binding.locate(table.schema))[0])
    return Result(name, *against_peers(predictor, table, matrix, load_peers(path)))


def _trained(workload: Workload) -> Result:
    table = workload.table(workload.rows(ROWS))
    return _result(workload.name, workload.model_file, table, workload.columns)


def _public(name: str, folder: Path) -> Result:
    """Time a public model. Each column of its case is resampled independently, so rows differ."""
    rows, rng = pq.read_table(folder / "rows.parquet"), np.random.default_rng(0)
    columns = [_ordinary(column) for column in rows.columns]
    columns = [column.take(rng.integers(len(column), size=ROWS)) for column in columns]
    return _result(name, folder / "model.txt", pa.table(columns, schema=rows.schema))


def _ordinary(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Move floats off thresholds and drop extreme ones, because the peers are not exact there."""
    if not pa.types.is_floating(column.type):
        return column
    values = column.to_numpy()
    return pa.array(
        (np.floor(values[(values >= 0) & (values < 1e4)] * 64) + 0.375) / 64, column.type
    )


def run(only: str, seed: int) -> Iterator[Result]:
    for workload in [*WORKLOADS.values(), *fresh_workloads(seed)]:
        if only in workload.name:
            yield _trained(workload)
    for name in _PUBLIC_MODELS if "SILVIC_CASES" in os.environ else ():
        if only in name:
            yield _public(name, Path(os.environ["SILVIC_CASES"], f"public_{name}"))
