"""`Predictor.predict` on each kind of table and matrix, on one thread, for the medium forest.

Peers always get the matrix that they like best, made outside the timing.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from benchmarks.measure import Result
from benchmarks.peers import load_peers
from benchmarks.suites.forests import against_peers
from benchmarks.workloads import WORKLOADS, Matrix
from silvic_ray import Predictor

_WORKLOAD = WORKLOADS["medium"]
_FORMS: dict[str, Callable[[Matrix], Any]] = {
    "Arrow": _WORKLOAD.table,
    "pandas": lambda rows: _WORKLOAD.table(rows).to_pandas(),
    "Polars": lambda rows: pl.from_arrow(_WORKLOAD.table(rows)),
    "NumPy float32 by row": np.ascontiguousarray,
    "NumPy float32 by column": np.asfortranarray,
    "NumPy float64 by row": lambda rows: np.ascontiguousarray(rows, np.float64),
    "NumPy float64 by column": lambda rows: np.asfortranarray(rows, np.float64),
}


def run(only: str, seed: int) -> Iterator[Result]:
    predictor, peers = Predictor(_WORKLOAD.model_file, threads=1), load_peers(_WORKLOAD.model_file)
    # The largest comes first, so that lignum tunes itself on enough rows.
    for count in (1_000_000, 1000, 1):
        rows = _WORKLOAD.rows(count, seed + 1)
        for form, convert in _FORMS.items():
            if only in (case := f"{form}, {count:,} row{'s' * (count > 1)}"):
                ours, theirs = against_peers(predictor, convert(rows), rows, peers)
                if count > 1:
                    yield Result(case, ours, theirs, target=2)
                else:
                    yield Result(case, ours, theirs, target=1, rival="LightGBM")
