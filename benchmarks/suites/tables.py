"""Jobs on the lake: from a table to a table, with twelve models, and the statistics' share."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import silvic_ray
from benchmarks.files import data_files, input_folder, scratch_folder
from benchmarks.jobs import time_job
from benchmarks.lake import LAKE, Lake
from benchmarks.measure import Figure, Result, race
from benchmarks.workloads import WORKLOADS, Workload
from silvic_ray.machine import usable_cores

_FILES, _FILE_ROWS, _TINY_ROWS, _MODELS = 32, 250_000, 1500, 12


def _linked(source: Path, folder: Path) -> Path:
    folder.mkdir()
    for file in data_files(source):
        os.link(file, folder / file.name)
    return folder


def _table_to_table(source: Path) -> Iterator[Result]:
    import deltalake
    from pyiceberg.catalog import load_catalog

    with scratch_folder() as folder:
        deltalake.convert_to_deltalake(_linked(source, folder / "delta"))
        settings = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": folder.as_uri()}
        catalog, files = load_catalog("lake", **settings), data_files(source)
        catalog.create_namespace("db")
        table = catalog.create_table("db.rows", pq.read_schema(files[0]))
        table.add_files([file.as_uri() for file in files])
        numbers = iter(range(1000))

        def job(rows: Path | str, scores: str, **options: Any) -> None:
            options |= {"engine": "inline", "storage": {"iceberg": settings}}
            time_job(LAKE.model_file, rows, output=f"{scores}{next(numbers)}", **options)

        actions = {
            "Parquet": partial(job, source, f"{folder}/plain"),
            "Delta": partial(job, folder / "delta", f"{folder}/delta", output_format="delta"),
            "Iceberg": partial(job, "iceberg://lake/db.rows", "iceberg://lake/db.scores"),
        }
        times = race(actions, rounds=2)
    for name in ("Delta", "Iceberg"):
        peers = {"the same files as Parquet": times["Parquet"]}
        yield Result(f"{name} to {name}", times[name], peers, per_row=False)


def _several_models(source: Path) -> Result:
    """Each model is trained on rows of its own, so that their thresholds differ.

    The peer only decodes the files and runs the kernels on a ready matrix, on every core.
    """
    lakes = [
        Lake(
            f"lake-model-{n}", LAKE.features, 270 + 30 * n, LAKE.size, training_rows=8000 + 100 * n
        )
        for n in range(_MODELS)
    ]
    models = {f"m{number}": lake.model_file for number, lake in enumerate(lakes)}
    predictors = [silvic_ray.Predictor(file) for file in models.values()]
    matrix = LAKE.matrix(LAKE.input_table(_FILE_ROWS)).astype("f8", order="F")
    files, tiny = data_files(source), input_folder(LAKE, usable_cores(), _TINY_ROWS, pq.write_table)
    texts = [f.name for f in pq.read_schema(files[0]) if f.type == pa.string()]

    def read() -> None:
        for file in files:
            pq.read_table(file, read_dictionary=texts)

    def kernels() -> None:
        for _, predictor in product(files, predictors):
            predictor.predict(matrix)

    job = partial(time_job, models, engine="inline")
    actions = {
        "job": partial(job, source),
        "start": partial(job, tiny),
        "read": read,
        "kernels": kernels,
    }
    times = race(actions, rounds=3)
    peers = {"one read + their kernels": times["read"] + times["kernels"]}
    return Result(f"{_MODELS} models", times["job"] - times["start"], peers, per_row=False)


def _statistics(workload: Workload, files: int, rows: int) -> Figure:
    source = input_folder(workload, files, rows, pq.write_table)
    seconds = time_job(workload.model_file, source, engine="inline")[1]["seconds"]
    work_s = sum(seconds[step] for step in ("read", "score", "verify", "write", "profile"))
    case = f"statistics, {workload.name}, {files * rows:,} rows"
    return Figure(case, f"{seconds['profile'] / work_s:.1%} of the work")


def run(only: str, seed: int) -> Iterator[Result | Figure]:
    lake = partial(input_folder, LAKE, rows=_FILE_ROWS, write=pq.write_table)
    if only in "table":
        yield from _table_to_table(lake(_FILES))
    if only in "models":
        yield _several_models(lake(_FILES // 2))
    if only in "statistics":
        yield _statistics(LAKE, _FILES, _FILE_ROWS)
        yield _statistics(WORKLOADS["features-1000"], 4 * _FILES, 20_000)
