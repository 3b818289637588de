"""SHAP values on one thread against every peer, and a job with reasons against the kernel alone.

Times are CPU seconds.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

from benchmarks.files import input_folder
from benchmarks.jobs import time_job
from benchmarks.lake import LAKE
from benchmarks.measure import Figure, Result, cpu_seconds_of
from benchmarks.shap_peers import CHECKED_ROWS, time_peers
from benchmarks.workloads import WORKLOADS, Workload, fresh_workloads
from silvic_ray import Predictor
from silvic_ray.devices.cpu import CpuDevice

_NAMES = ("small", "medium", "deep", "xgboost-depth-6", "catboost")
_ROWS, _OUR_ROWS = 100_000, 16_384
_JOB_FILE_ROWS, _TINY_ROWS = 250_000, 100


def _against_peers(workload: Workload) -> Result:
    path, rows = workload.model_file, workload.rows(_ROWS)
    predictor = Predictor(path, threads=1)
    ours = predictor.contributions(rows[:CHECKED_ROWS])
    explain = partial(predictor.contributions, rows[:_OUR_ROWS])
    before_s, peers = cpu_seconds_of(explain), time_peers(path, rows, ours)
    return Result(workload.name, min(before_s, cpu_seconds_of(explain)) / _OUR_ROWS, peers)


def _job(workload: Workload) -> Iterator[Result | Figure]:
    """The kernel is timed within the job, so that a noisy spell hits both alike."""

    def timed_kernel(device: CpuDevice, values: Any, kernel: Any = CpuDevice.contributions) -> Any:
        began = time.thread_time()
        contributions = kernel(device, values)
        kernel_s.append(time.thread_time() - began)
        return contributions

    kernel_s: list[float] = []
    options = {"outputs": "score,reasons", "engine": "inline", "max_workers": 1}
    job = partial(time_job, workload.model_file, **options)
    large, tiny = input_folder(workload, 2, _JOB_FILE_ROWS), input_folder(workload, 1, _TINY_ROWS)
    job(tiny)
    # A tiny job's time is subtracted, to leave out the start-up.
    with patch.object(CpuDevice, "contributions", timed_kernel):
        start_s = cpu_seconds_of(partial(job, tiny))
        kernel_s[:], reports = [-sum(kernel_s)], []
        job_s = cpu_seconds_of(lambda: reports.append(job(large)[1])) - start_s
    case, rows = f"job with 4 reasons, {workload.name}", reports[0]["rows"]
    yield Result(case, job_s / rows, {"the kernel alone": sum(kernel_s) / rows})
    seconds = reports[0]["seconds"]
    yield Figure(case, f"verify {seconds['verify'] / seconds['total']:.1%}")


def run(only: str, seed: int) -> Iterator[Result | Figure]:
    for workload in [*map(WORKLOADS.__getitem__, _NAMES), LAKE, *fresh_workloads(seed)]:
        if only in workload.name:
            yield _against_peers(workload)
    jobs = [w for w in (WORKLOADS["small"], WORKLOADS["medium"], LAKE) if only in f"job {w.name}"]
    yield from sorted((r for w in jobs for r in _job(w)), key=lambda r: isinstance(r, Figure))
