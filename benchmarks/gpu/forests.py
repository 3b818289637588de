"""Time scores of rows that are already on the GPU, beside nvForest."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.gpu.peer import and_wait, treelite_model, tune_nvforest
from benchmarks.lake import LAKE
from benchmarks.measure import Result, check_agreement, race
from benchmarks.workloads import WORKLOADS, Matrix, Workload, fresh_workloads
from silvic_ray import Predictor

_TARGETS = {"small": 5.0, "medium": 5.0, "deep": 3.0, "lake": 3.0}
_OTHER_TARGET = 2.0
_BATCH_ROWS = (1, 1000, 30_000)
_MAX_MATRIX_BYTES = 2 << 30
# Larger matrices hold copies of this many values, as drawing rows takes longer than scoring them.
_DISTINCT_VALUES = 10_000_000
_TUNING_ROWS = 1_000_000


def all_workloads(seed: int = 0) -> dict[str, Workload]:
    return {w.name: w for w in [*WORKLOADS.values(), LAKE, *fresh_workloads(seed)]}


def rows_on_gpu(workload: Workload, count: int) -> tuple[Matrix, Any]:
    """Distinct rows on the host, and a row-major matrix on the GPU that repeats them."""
    import cupy

    distinct = np.ascontiguousarray(
        workload.rows(min(count, _DISTINCT_VALUES // workload.features))
    )
    return distinct, cupy.tile(cupy.asarray(distinct), (-(-count // len(distinct)), 1))[:count]


def require_same_bits(got: Matrix, want: Matrix, what: str) -> None:
    if not np.array_equal(got.view(np.uint32), want.view(np.uint32)):
        raise AssertionError(f"{what}: raw scores differ from the CPU's")


def race_on_device(workload: Workload, count: int, target: float | None) -> Iterator[Result]:
    """Linked scores from float32 rows. nvForest always gets the row-major order that it needs."""

    ours, (distinct, rows) = Predictor(workload.model_file, "cuda"), rows_on_gpu(workload, count)
    matrices = {"row-major": rows}
    if count > max(_BATCH_ROWS):
        matrices["column-major"] = rows.copy(order="F")
    (layout, chunk), theirs = tune_nvforest(treelite_model(workload), rows[:_TUNING_ROWS])
    peer = f"nvForest ({layout}, {chunk})"

    want = Predictor(ours.forest).predict(distinct, raw=True)[np.arange(count) % len(distinct)]
    for order, matrix in matrices.items():
        require_same_bits(ours.predict(matrix, raw=True).get(), want, f"{workload.name}, {order}")
    their_scores, our_scores = (f(rows[: len(distinct)]).get() for f in (theirs, ours.predict))
    # For two classes, scikit-learn's forests give both probabilities.
    check_agreement(peer, their_scores[:, -(our_scores.size // len(distinct)) :], our_scores)

    actions = {order: partial(and_wait, ours.predict, matrix) for order, matrix in matrices.items()}
    times = race(actions | {peer: partial(and_wait, theirs, rows)}, least_s=0.03)
    for order in matrices:
        case = f"{workload.name}, {count:,} {order}"
        yield Result(case, times[order] / count, {peer: times[peer] / count}, target)


def race_forests(workloads: list[Workload], most_rows: int) -> Iterator[Result]:
    for workload in workloads:
        count = min(most_rows, _MAX_MATRIX_BYTES // (4 * workload.features))
        yield from race_on_device(workload, count, _TARGETS.get(workload.name, _OTHER_TARGET))


def race_batches() -> Iterator[Result]:
    for count in _BATCH_ROWS:
        yield from race_on_device(WORKLOADS["medium"], count, None)
