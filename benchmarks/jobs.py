"""Whole jobs: time silvic-ray, a Ray Data pipeline, and bare decoding."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import silvic_ray
from benchmarks.files import scratch_folder
from benchmarks.measure import check_agreement, seconds_of
from benchmarks.workloads import Matrix, Workload
from silvic_ray.machine import usable_cores

_CHECKED_ROWS = 2000


def time_job(
    model: Path | dict[str, Path], source: Path | str, **options: Any
) -> tuple[float, dict[str, Any]]:
    """The wall time of `silvic_ray.score`, and its report."""
    with scratch_folder() as folder:
        began = time.perf_counter()
        options = {"output": folder / "scores", "keep": ["id"]} | options
        report = silvic_ray.score(model=model, input=source, **options)
        return time.perf_counter() - began, report


def _load_lightgbm(model: str) -> Callable[[Matrix], Any]:
    import lightgbm

    return partial(lightgbm.Booster(model_str=model).predict, num_threads=1)


def lightgbm_loader(path: Path) -> Callable[[], Callable[[Matrix], Any]]:
    return partial(_load_lightgbm, path.read_text())


class PeerActor:
    """What a user of another library would write for `map_batches`."""

    def __init__(self, load: Callable[[], Callable[[Matrix], Any]], workload: Workload) -> None:
        self._predict, self._workload = load(), workload

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows = self._workload.matrix(batch)
        return pa.table({"id": batch["id"], "score": np.ravel(self._predict(rows))})


def read_files(files: list[Path]) -> Any:
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray.data.read_parquet(list(map(str, files)))


def time_ray_data(
    load: Callable[[], Callable[[Matrix], Any]],
    workload: Workload,
    files: list[Path],
    actors: int,
    block_rows: int | None = None,
    **options: Any,
) -> float:
    """`read_parquet`, a pool of the peer that `load` makes, and `write_parquet`, on a running Ray.

    Actors reserve no CPU: otherwise they would starve the readers. A small input needs
    `block_rows`, or it comes as one block, and one actor scores it all.
    """
    import ray.data

    with scratch_folder() as folder:
        began = time.perf_counter()
        rows = read_files(files)
        if block_rows:
            rows = rows.repartition(target_num_rows_per_block=block_rows)
        rows.map_batches(
            PeerActor,
            fn_constructor_args=(load, workload),
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=actors, max_tasks_in_flight_per_actor=2),
            **{"num_cpus": 0, "batch_size": None} | options,
        ).write_parquet(str(folder))
        seconds = time.perf_counter() - began
        _check_scores(folder, workload, files[0])
        return seconds


def _check_scores(folder: Path, workload: Workload, file: Path) -> None:
    """Hold a peer's output for the first rows of one file against ours."""
    rows = next(pq.ParquetFile(file).iter_batches(_CHECKED_ROWS))
    written = pq.read_table(folder, filters=[("id", "in", rows["id"].to_pylist())])
    theirs = written["score"].take(pc.index_in(rows["id"], written["id"].combine_chunks()))
    ours = silvic_ray.Predictor(workload.model_file).predict(rows)
    check_agreement("the pipeline on Ray Data", theirs.to_numpy(), ours)


def time_decoding(files: list[Path], then: Callable[[pa.Table, str], Any] | None = None) -> float:
    """Decode every row group on every core, with no Ray. `then` gets each, and a name for it."""
    groups = [(path, g) for path in files for g in range(pq.read_metadata(path).num_row_groups)]

    def decode(item: tuple[Path, int]) -> None:
        table = pq.ParquetFile(item[0]).read_row_group(item[1], use_threads=False)
        if then is not None:
            then(table, f"{item[0].stem}-{item[1]}")

    with ThreadPoolExecutor(usable_cores()) as pool:
        return seconds_of(lambda: list(pool.map(decode, groups)))
