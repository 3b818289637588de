"""Whole jobs on every core, of the medium forest. Cases of input formats run inline."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

import silvic_ray
from benchmarks import files
from benchmarks.files import data_files, input_folder, scratch_folder
from benchmarks.jobs import lightgbm_loader, read_files, time_decoding, time_job, time_ray_data
from benchmarks.measure import Figure, Result, seconds_of
from benchmarks.peers import load_peers
from benchmarks.suites.forests import against_peers
from benchmarks.workloads import WORKLOADS, Workload
from silvic_ray.engines.ray.session import ray_session
from silvic_ray.machine import usable_cores

_MEDIUM = WORKLOADS["medium"]
_FILES, _FILE_ROWS, _PEER_FILE_ROWS, _TINY_ROWS = 30, 1_000_000, 30_000, 100
_FORMAT_ROWS = 8_000_000


def _time_peer(folder: Path) -> float:
    load = lightgbm_loader(_MEDIUM.model_file)
    return time_ray_data(load, _MEDIUM, data_files(folder), usable_cores(), _PEER_FILE_ROWS)


def _time_bare(folder: Path) -> float:
    """Decode, score and write on threads: no Ray, verifier, statistics or commit."""
    predictor = silvic_ray.Predictor(_MEDIUM.model_file, threads=1)
    with scratch_folder() as output:

        def score(table: pa.Table, name: str) -> None:
            scores = pa.table({"id": table["id"], "score": predictor.predict(table)})
            files.write_parquet(scores, output / name)

        return time_decoding(data_files(folder), score)


def _headline() -> Iterator[Result | Figure]:
    """The time "once started" is a job's time minus a tiny job's.

    Ray Data + LightGBM is always timed that way.
    """
    cores, rows = usable_cores(), _FILES * _FILE_ROWS
    large, tiny = (
        input_folder(_MEDIUM, _FILES, _FILE_ROWS),
        input_folder(_MEDIUM, cores, _TINY_ROWS),
    )
    subset = input_folder(_MEDIUM, 10 * cores, _PEER_FILE_ROWS)
    job = partial(time_job, _MEDIUM.model_file, engine="ray")
    whole_s, _ = job(large)
    times = []
    with ray_session():
        _time_peer(tiny)
        peer_s = (_time_peer(subset) - _time_peer(tiny)) / (10 * cores * _PEER_FILE_ROWS)
        for _ in range(3):
            large_s, report = job(large)
            times.append((large_s, job(tiny)[0], _time_bare(large)))
    large_s, tiny_s, bare_s = map(min, zip(*times))
    peer, started_s = {"Ray Data + LightGBM": peer_s}, (large_s - tiny_s) / rows
    yield Result("30M rows, with Ray's start", whole_s / rows, peer)
    yield Result("30M rows, once started", started_s, peer)
    bare = {"decode, kernel and write alone": bare_s / rows}
    yield Result("30M rows, once started", started_s, bare)
    inline_s, inline_report = job(large, engine="inline")
    yield Result("30M rows, inline", inline_s / rows, peer)
    yield Figure("30M rows on Ray", _shares(report))
    yield Figure("30M rows inline", _shares(inline_report))
    larger = input_folder(_MEDIUM, 100, _FILE_ROWS)
    yield Figure("100M rows inline", _shares(job(larger, engine="inline")[1]))


def _wide_rows() -> Figure:
    wide = WORKLOADS["features-1000"]
    report = time_job(wide.model_file, input_folder(wide, 100, 100_000), engine="inline")[1]
    return Figure("10M rows of 1,000 features, inline", _shares(report))


def _shares(report: dict[str, Any]) -> str:
    steps = {k: v for k, v in report["seconds"].items() if k not in ("total", "startup")}
    return ", ".join(f"{name} {s / sum(steps.values()):.1%}" for name, s in steps.items())


def _peer_in_memory(workload: Workload) -> dict[str, float]:
    """Each peer's scoring time per row, divided by the cores. No job built on it can be faster."""
    path, rows = workload.model_file, workload.rows(50_000)
    _, peers = against_peers(silvic_ray.Predictor(path), rows, rows, load_peers(path))
    return {f"{name} with no reading": s / usable_cores() for name, s in peers.items()}


def _time_dataset(folder: Path) -> float:
    def seconds(source: Path) -> float:
        rows = read_files(data_files(source))
        scored = silvic_ray.score_dataset(rows, model=_MEDIUM.model_file, keep=["id"])
        with scratch_folder() as output:
            return seconds_of(lambda: scored.write_parquet(str(output)))

    tiny = input_folder(_MEDIUM, usable_cores(), _TINY_ROWS)
    with ray_session():
        seconds(tiny)
        return seconds(folder) - seconds(tiny)


def _time_s3(folder: Path) -> float:
    storage = {"s3": {"endpoint_url": os.environ["SILVIC_BENCH_S3"]}}
    with files.bucket_of(folder, storage["s3"]) as bucket:
        options = {"output": f"{bucket}/scores", "storage": storage, "engine": "inline"}
        return time_job(_MEDIUM.model_file, f"{bucket}/rows", **options)[0]


def _formats(only: str) -> Iterator[Result]:
    def folder(count: int = 8, *how: Any, workload: Workload = _MEDIUM) -> Path:
        return input_folder(workload, count, _FORMAT_ROWS // count, *how)

    def job(source: Path, model: Path = _MEDIUM.model_file) -> float:
        return min(time_job(model, source, engine="inline")[0] for _ in range(2))

    mixed = WORKLOADS["categorical"]
    write_mixed = partial(files.write_with_nulls_and_text, mixed)
    cases: dict[str, Callable[[], float]] = {
        "Parquet, snappy": lambda: job(folder()),
        "Parquet, zstd, nulls and text": lambda: job(
            folder(8, write_mixed, "zstd.parquet", workload=mixed), files.model_for_text(mixed)
        ),
        "Arrow IPC": lambda: job(folder(8, files.write_ipc, "arrow")),
        "CSV": lambda: job(folder(8, files.write_csv, "csv")),
        "8,000 small files": lambda: job(folder(8000)),
        "one file": lambda: job(folder(1)),
        "`score_dataset`, once started": lambda: _time_dataset(folder()),
    }
    if "SILVIC_BENCH_S3" in os.environ:
        cases["S3 to S3"] = lambda: _time_s3(folder())
    peers: dict[str, dict[str, float]] = {}
    for name, seconds in cases.items():
        if only in (case := f"8M rows, {name}"):
            workload = mixed if "text" in name else _MEDIUM
            if workload.name not in peers:
                peers[workload.name] = _peer_in_memory(workload)
            yield Result(case, seconds() / _FORMAT_ROWS, peers[workload.name])


def run(only: str, seed: int) -> Iterator[Result | Figure]:
    if only in "30M rows":
        yield from _headline()
    if only in "10M rows of 1,000 features":
        yield _wide_rows()
    yield from _formats(only)
