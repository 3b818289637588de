"""Fixed costs, each in a new process with Numba's cache warm."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.files import input_folder, scratch_folder
from benchmarks.measure import Figure, Result, duration, race
from benchmarks.workloads import WORKLOADS

_MEDIUM = WORKLOADS["medium"]
_COMMAND = Path(sys.executable).with_name("silvic-ray")
_FIRST_SCORE = """
import sys, time, numpy, {package}
load = {package}.{loader}
began = time.perf_counter()
load({keyword}=sys.argv[1]).predict(numpy.zeros((1000, 50), "f4"))
print(time.perf_counter() - began)
"""
_PEER_JOB = """
import sys
from pathlib import Path
from benchmarks.jobs import lightgbm_loader, time_ray_data
from benchmarks.workloads import WORKLOADS
from silvic_ray.engines.ray.session import ray_session
with ray_session():
    time_ray_data(lightgbm_loader(Path(sys.argv[1])), WORKLOADS["medium"], [Path(sys.argv[2])], 1)
"""


def _output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def _score(source: Path, engine: str) -> None:
    with scratch_folder() as folder:
        paths = ["--model", _MEDIUM.model_file, "--input", source, "--output", folder / "scores"]
        _output(_COMMAND, "score", *paths, "--keep", "id", "--engine", engine)


def _load(case: str) -> Result:
    def best(**names: str) -> float:
        code = _FIRST_SCORE.format(**names)
        return min(float(_output(sys.executable, "-c", code, _MEDIUM.model_file)) for _ in range(4))

    ours = best(package="silvic_ray", loader="Predictor", keyword="model")
    peer = best(package="lightgbm", loader="Booster", keyword="model_file")
    return Result(case, ours, {"LightGBM": peer}, per_row=False)


def _tiny_job(case: str) -> Result:
    source = input_folder(_MEDIUM, 1, 1000) / "000000.parquet"
    peer = [sys.executable, "-c", _PEER_JOB, _MEDIUM.model_file, source]
    times = race({"": lambda: _score(source, "ray"), "Ray Data + LightGBM": lambda: _output(*peer)})
    return Result(case, times.pop(""), times, per_row=False)


def _alone(action: Callable[[], object]) -> Callable[[str], Figure]:
    return lambda case: Figure(case, duration(race({"": action}, 4)[""]))


def run(only: str, seed: int) -> Iterator[Result | Figure]:
    source = input_folder(_MEDIUM, 1, 100_000)
    cases = {
        "Load, and score 1,000 rows": _load,
        "The command on Ray, 1,000 rows": _tiny_job,
        "The command, 100,000 rows": _alone(lambda: _score(source, "auto")),
        "`--help`": _alone(lambda: _output(_COMMAND, "--help")),
    }
    return (measure(case) for case, measure in cases.items() if only in case)
