"""Whole jobs on a GPU: check every row, and time them beside Ray Data with nvForest."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks import files, jobs
from benchmarks.gpu.forests import require_same_bits, rows_on_gpu
from benchmarks.gpu.peer import Predict, load_nvforest, treelite_model, tune_nvforest
from benchmarks.lake import LAKE
from benchmarks.measure import Result, check_agreement
from benchmarks.workloads import Workload
from silvic_ray import Predictor
from silvic_ray.devices import KINDS
from silvic_ray.engines.ray.pools import device_count
from silvic_ray.engines.ray.session import ray_session

_FILE_ROWS = 250_000
_PEER_TARGET = 4.0
_DECODING_TARGET = 0.8
_PEER_ACTORS_A_GPU = (4, 8)


def _input_folder(workload: Workload, count: int) -> Path:
    return files.input_folder(workload, count, _FILE_ROWS, pq.write_table, "defaults.parquet")


def _require_whole_on_gpus(report: dict[str, Any], rows: int) -> None:
    if report["rows"] != rows or not all(name.startswith("cuda") for name in report["devices"]):
        raise AssertionError(f"{report['rows']:,} of {rows:,} rows ran, on {report['devices']}")


def check_job(workload: Workload) -> str:
    """Every row of a job through Ray must have the CPU's bits."""
    source = _input_folder(workload, 4)
    rows = pq.read_table(files.data_files(source)).sort_by("id")
    with files.scratch_folder() as folder:
        options = {"device": "cuda", "engine": "ray", "outputs": ["raw_score"]}
        _, report = jobs.time_job(workload.model_file, source, output=folder / "out", **options)
        scored = pq.read_table(folder / "out").sort_by("id")
    _require_whole_on_gpus(report, len(rows))
    np.testing.assert_array_equal(scored["id"].to_numpy(), rows["id"].to_numpy())
    want = Predictor(workload.model_file).predict(rows, raw=True)
    require_same_bits(scored["raw_score"].to_numpy(), want, f"the {workload.name} job")
    return f"{workload.name}: all {len(rows):,} rows of a job on Ray have the CPU's bits"


def _load_in_actor(workload: Workload, layout: str, chunk: int) -> Predict:
    import cupy

    peer = load_nvforest(treelite_model(workload), layout)

    def predict(rows: Any) -> Any:
        # The GPU makes rows row-major faster than the host can.
        on_gpu = cupy.ascontiguousarray(cupy.asarray(rows))
        return peer.predict_proba(on_gpu, chunk_size=chunk).get()

    return predict


def race_jobs(file_count: int) -> Iterator[Result]:
    """The lake, from the page cache, on a Ray that is already running.

    Each job runs on all of the files and on an eighth of them. Subtracting cancels the start-up.
    """
    few_count = file_count // 8
    many, few = _input_folder(LAKE, file_count), _input_folder(LAKE, few_count)
    rows, further_rows = file_count * _FILE_ROWS, (file_count - few_count) * _FILE_ROWS
    settings, _ = tune_nvforest(treelite_model(LAKE), rows_on_gpu(LAKE, _FILE_ROWS)[1])
    load, sample = partial(_load_in_actor, LAKE, *settings), LAKE.input_table(20_000)
    ours = Predictor(LAKE.model_file).predict(sample)
    check_agreement("nvForest", load()(LAKE.matrix(sample)), ours)
    decoding = jobs.time_decoding(files.data_files(many)) / rows

    def time_peer(source: Path, per_gpu: int) -> float:
        actors, paths = per_gpu * device_count(KINDS["cuda"]), files.data_files(source)
        return jobs.time_ray_data(
            load, LAKE, paths, actors, num_gpus=1 / per_gpu, batch_size=_FILE_ROWS
        )

    def time_ours(source: Path, **options: Any) -> float:
        options |= {"device": "cuda", "engine": "ray"}
        seconds, report = jobs.time_job(LAKE.model_file, source, **options)
        _require_whole_on_gpus(report, len(files.data_files(source)) * _FILE_ROWS)
        return seconds

    with ray_session():
        time_ours(few)  # Ray Data's first run starts its own actors, and CuPy compiles.
        whole, one_actor = time_ours(many), time_ours(many, max_workers=device_count(KINDS["cuda"]))
        started = (whole - time_ours(few)) / further_rows
        case = f"lake job, {rows:,} rows"
        yield Result(case, whole / rows, {"one actor a GPU": one_actor / rows})
        yield Result(
            f"{case}, once started", started, {"pyarrow decoding": decoding}, _DECODING_TARGET
        )
        tried = {per_gpu: time_peer(few, per_gpu) for per_gpu in _PEER_ACTORS_A_GPU}
        per_gpu = min(tried, key=tried.__getitem__)
        peer, peer_s = f"Ray Data + nvForest ({per_gpu} a GPU)", time_peer(many, per_gpu)
    yield Result(case, whole / rows, {peer: peer_s / rows}, _PEER_TARGET)
    peer_started = (peer_s - tried[per_gpu]) / further_rows
    yield Result(f"{case}, once started", started, {peer: peer_started}, _PEER_TARGET)
