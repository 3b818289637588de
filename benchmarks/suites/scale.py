"""How memory and the driver's work grow with a job."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.files import data_files, input_folder
from benchmarks.jobs import time_job
from benchmarks.measure import Figure, duration
from benchmarks.workloads import WORKLOADS
from silvic_ray.engines.ray import blocks
from silvic_ray.engines.ray.session import ray_session
from silvic_ray.sources.cutting import MOST_SHARD_BYTES

_MEDIUM = WORKLOADS["medium"]
_FILE_ROWS = 1_000_000
_SHARDS = 2000


@contextmanager
def _peak_memory() -> Iterator[dict[str, int]]:
    """The most resident bytes of the driver, and of any one actor, sampled ten times a second."""
    peaks, done, driver = {"driver": 0, "actor": 0}, threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.1):
            peaks["driver"] = max(peaks["driver"], driver.memory_info().rss)
            for child in driver.children(recursive=True):
                with suppress(psutil.Error):
                    if child.name().startswith("ray::MapWorker"):
                        peaks["actor"] = max(peaks["actor"], child.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        done.set()


def _growth(files: int, rows: int) -> str:
    source = input_folder(_MEDIUM, files, rows)
    with _peak_memory() as peaks:
        seconds, report = time_job(_MEDIUM.model_file, source)
    sizes = ", ".join(f"{name} {size / 2**20:.0f} MiB" for name, size in peaks.items())
    return f"{duration(seconds - report['seconds']['startup'])} after start-up; peaks: {sizes}"


def _many_files() -> str:
    source, module = input_folder(_MEDIUM, 100_000, 1), import_module("silvic_ray.job.run")
    score_shards, moments = module.score_shards, [time.perf_counter()]

    def timed(*arguments: Any) -> Any:
        moments.append(time.perf_counter())
        result = score_shards(*arguments)
        moments.append(time.perf_counter())
        return result

    with patch.object(module, "score_shards", timed):
        seconds, _ = time_job(_MEDIUM.model_file, source)
    began, planned, scored = moments
    return f"planning {duration(planned - began)}, commit {duration(began + seconds - scored)}"


def _driver_cost(shards_a_block: int) -> str:
    """The driver's CPU time for a small shard, and the rate that this allows with full ones."""
    source = input_folder(_MEDIUM, _SHARDS, 1000)
    shard_mb = data_files(source)[0].stat().st_size * 1.5 / 2**20
    began = time.process_time()
    with patch.object(blocks, "_MOST_SHARDS", shards_a_block):
        _, report = time_job(_MEDIUM.model_file, source, shard_mb=shard_mb)
    seconds = (time.process_time() - began) / report["inputs"]["shards"]
    row_bytes = data_files(input_folder(_MEDIUM, 10, _FILE_ROWS))[0].stat().st_size / _FILE_ROWS
    rows = MOST_SHARD_BYTES / row_bytes
    return f"{duration(seconds)} of CPU, which allows {rows / seconds / 1e6:,.0f}M rows/s"


def run(only: str, seed: int) -> Iterator[Figure]:
    cases: dict[str, Callable[[], str]] = {
        "10M rows in 10 files": lambda: _growth(10, _FILE_ROWS),
        "100M rows in 100 files": lambda: _growth(100, _FILE_ROWS),
        "8M rows in one file": lambda: _growth(1, 8 * _FILE_ROWS),
        "100,000 files": _many_files,
        "The driver's cost of a shard, in blocks of 1": lambda: _driver_cost(1),
        "The driver's cost of a shard, in blocks of 16": lambda: _driver_cost(16),
    }
    with ray_session():
        yield from (Figure(case, measure()) for case, measure in cases.items() if only in case)
