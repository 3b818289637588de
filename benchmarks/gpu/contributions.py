"""Time SHAP values of rows that are already on the GPU, beside one CPU thread and XGBoost's GPU."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from benchmarks.gpu.forests import rows_on_gpu
from benchmarks.gpu.peer import and_wait
from benchmarks.measure import Result, check_agreement, race
from benchmarks.workloads import Matrix, Workload
from silvic_ray import Predictor

WORKLOAD_NAMES = ("small", "medium", "deep", "lake", "xgboost-depth-6", "xgboost-depth-12")
_ROWS = 500_000
_CPU_ROWS = 1024
_XGBOOST_ROWS = 100_000
_CPU_TARGET = 100.0
_XGBOOST_TARGET = 5.0


def _time_xgboost(workload: Workload, rows: Any, want: Matrix) -> tuple[str, float]:
    import xgboost

    booster = xgboost.Booster({"device": "cuda"}, model_file=workload.model_file)
    booster.set_param({"device": "cuda"})
    matrix = xgboost.DMatrix(rows, feature_names=booster.feature_names)
    name, explain = f"XGBoost {xgboost.__version__}", partial(booster.predict, pred_contribs=True)
    check_agreement(name, explain(matrix)[: len(want)], want)
    if '"device":"cuda' not in booster.save_config():
        raise AssertionError(f"{name} did not use the GPU")
    return name, race({name: partial(explain, matrix)}, rounds=1)[name] / len(rows)


def race_contributions(workloads: list[Workload]) -> Iterator[Result]:
    for workload in workloads:
        ours, (distinct, rows) = (
            Predictor(workload.model_file, "cuda"),
            rows_on_gpu(workload, _ROWS),
        )
        on_cpu = partial(Predictor(ours.forest, threads=1).contributions, distinct[:_CPU_ROWS])
        want = on_cpu()
        check_agreement("The CPU", want, ours.contributions(rows[:_CPU_ROWS]).get())
        times = race({"gpu": partial(and_wait, ours.contributions, rows), "cpu": on_cpu}, rounds=2)
        case, seconds = f"contributions, {workload.name}", times["gpu"] / _ROWS
        yield Result(case, seconds, {"one CPU thread": times["cpu"] / _CPU_ROWS}, _CPU_TARGET)
        if workload.trainer == "xgboost" and find_spec("xgboost"):
            peer = _time_xgboost(workload, rows[:_XGBOOST_ROWS], want)
            yield Result(case, seconds, dict([peer]), _XGBOOST_TARGET)
