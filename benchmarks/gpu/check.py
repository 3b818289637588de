"""Run every check that needs a GPU, and then the timings: `python -m benchmarks.gpu.check`.

It writes `result.md` and `steps.log`. A step that fails does not stop the others.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.loopback import confine

CHECKOUT = Path(__file__).resolve().parents[2]
SITE = CHECKOUT / "build" / "site"
"""Where the wheels of `benchmarks.gpu.pack` unpack."""

_PYTEST = [sys.executable, "-m", "pytest", "-q", "-n", str(-(-(os.cpu_count() or 1) // 4))]
_TESTS = ["-k", "cuda", "--timeout", "900", "tests/devices"]
_BENCHMARK = [sys.executable, "-m", "benchmarks.gpu"]


def _sanitized(tool: str) -> list[str]:
    # API errors are ignored, because some of CuPy's queries of a GPU's attributes always fail.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    tests = [*_TESTS, "--ignore", "tests/devices/cuda/test_routes.py"]
    tests += ["--ignore", "tests/devices/cuda/test_failures.py"]
    return ["compute-sanitizer", *options, *_PYTEST, "-p", "benchmarks.gpu.no_pool", *tests]


CHECKS = {
    "suite": [*_PYTEST, *_TESTS],
    "memcheck": _sanitized("memcheck"),
    "racecheck": _sanitized("racecheck"),
    "exact": [*_BENCHMARK, "exact"],
}
TIMINGS = {name: [*_BENCHMARK, name] for name in ("forests", "batches", "contributions", "job")}


class Outcome(NamedTuple):
    step: str
    passed: bool
    seconds: float
    output: str

    @property
    def summary(self) -> str:
        lines = self.output.strip().splitlines()
        shown = lines if self.passed and self.step in TIMINGS else lines[-3:]
        verdict = "passed" if self.passed else "FAILED"
        return "\n".join([f"## {self.step}: {verdict} in {self.seconds:.0f} s", "", *shown, "", ""])


def run_step(step: str, command: list[str], limit_s: int) -> Outcome:
    began = time.monotonic()
    # `timeout` also ends the step's own children, and reports a missing program.
    done = subprocess.run(
        ["timeout", "--verbose", "--kill-after=5", str(limit_s), *command],
        cwd=CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return Outcome(step, done.returncode == 0, time.monotonic() - began, done.stdout)


def run_steps(steps: list[str], folder: Path, limit_s: int, arguments: list[str]) -> bool:
    """The checks run side by side, and each timing alone. Results are written as they come."""
    outcomes = []

    def run(step: str, command: list[str]) -> None:
        outcomes.append(outcome := run_step(step, command, limit_s))
        print(outcome.summary, end="", flush=True)
        for name, text in (("result.md", outcome.summary), ("steps.log", outcome.output)):
            with (folder / name).open("a") as file:
                file.write(text)

    # With no GPU the tests would pass on the rig, so this step must pass first.
    run("host", [*_BENCHMARK, "host"])
    if outcomes[0].passed:
        with ThreadPoolExecutor(len(CHECKS)) as pool:
            list(pool.map(lambda step: run(step, CHECKS[step]), CHECKS.keys() & steps))
        for step in [step for step in steps if step in TIMINGS]:
            run(step, [*TIMINGS[step], *arguments])
    return all(outcome.passed for outcome in outcomes)


def main() -> None:
    steps = [*CHECKS, *TIMINGS]
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu.check",
        description=__doc__,
        epilog="Other options go to each timing: see `python -m benchmarks.gpu --help`.",
    )
    parser.add_argument("--only", nargs="+", choices=steps, default=steps)
    parser.add_argument("--results", type=Path, default=CHECKOUT / "build" / "gpu", help="a folder")
    parser.add_argument("--limit", type=int, default=900, help="seconds for each step")
    options, arguments = parser.parse_known_args()
    options.results.mkdir(parents=True, exist_ok=True)
    paths = [str(CHECKOUT), str(SITE), os.environ.get("PYTHONPATH")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), PYTHONUNBUFFERED="1")
    # The packs hold no bytecode, and each of Ray's processes would otherwise compile it again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        confine(Path(home))
        sys.exit(not run_steps(options.only, options.results, options.limit, arguments))


if __name__ == "__main__":
    main()
