"""Check the Neuron kernel with AWS's SDK: `python -m benchmarks.neuron_check`.

It compiles the kernel and runs it in AWS's simulator, which needs no device. With `--hardware` it
also runs it on a NeuronCore. It writes `result.md` and `steps.log`.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE

from benchmarks.neuron_steps import FORESTS
from tests.rigs import neuron as rig

CHECKOUT = Path(__file__).resolve().parents[1]
REQUIREMENTS = CHECKOUT / "cluster" / "neuron" / "compiler.txt"
SUITE = ["-k", "neuron", "tests/devices/test_devices.py", "tests/devices/neuron"]

_STEP = [sys.executable, "-m", "benchmarks.neuron_steps"]
_MOST_DETAIL_CHARACTERS = 1200


class Results:
    """Runs steps, and writes each outcome at once, so that an interrupted check leaves them."""

    def __init__(self, folder: Path, limit_s: int) -> None:
        self._summary, self._log = folder / "result.md", folder / "steps.log"
        self._limit_s = limit_s
        self.failures = 0
        for file in (self._summary, self._log):
            file.write_text("")

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self._summary.open("a") as file:
            print(line, file=file)

    def run(self, step: str, command: list[str]) -> bool:
        began = time.monotonic()
        # Unlike subprocess's own limit, `timeout` also ends the compiler that the step started.
        limited = ["timeout", "--verbose", "--kill-after=5", str(self._limit_s), *command]
        with subprocess.Popen(
            limited, cwd=CHECKOUT, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, errors="replace"
        ) as process:
            try:
                printed, complaints = process.communicate()
            except KeyboardInterrupt:
                # `timeout` leads its own process group, which Ctrl-C does not reach. A step left
                # running would keep the core.
                os.killpg(process.pid, signal.SIGKILL)
                raise
        with self._log.open("a") as file:
            print(f"## {step}\n{printed}{complaints}", file=file)
        passed = process.returncode == 0
        output = printed if passed else complaints.strip() or printed
        detail = output.strip().rpartition("\n")[2][:_MOST_DETAIL_CHARACTERS]
        verdict = "passed" if passed else f"FAILED with status {process.returncode}"
        self.say(f"- {step}: {verdict} in {time.monotonic() - began:.0f} s. {detail}".strip())
        self.failures += not passed
        return passed


def _install_compiler(results: Results, folder: Path) -> bool:
    python = os.environ["SILVIC_NEURON_PYTHON"] = str(folder / "bin" / "python")
    if not results.run("environment", [sys.executable, "-m", "venv", str(folder)]):
        return False
    pip = [python, "-m", "pip", "--disable-pip-version-check"]
    return results.run("install", [*pip, "install", "-r", str(REQUIREMENTS)])


def _check(results: Results, options: argparse.Namespace) -> str:
    """Run the steps, and say what they covered. Only a failed set-up stops the later ones."""
    # Without this test, the suite would pass on the stand-in.
    if options.hardware and not rig.ON_HARDWARE:
        results.failures += 1
        return "Nothing was checked: this machine has no /dev/neuron0."
    step = _STEP if options.hardware else [*_STEP, "--target", options.target]
    installed = not options.install or _install_compiler(results, options.results / "compiler")
    if not installed or not results.run("host", [*step, "host"]):
        return "Nothing was checked. docs/neuron.md gives the set-up; --install adds the compiler."
    # A new cache, so that every kernel is compiled. The later steps reuse them.
    os.environ["SILVIC_NEURON_CACHE"] = tempfile.mkdtemp(prefix="cache-", dir=options.results)
    for forest in options.forests:
        for action in ["compile", "simulate"] + (["core"] if options.hardware else []):
            results.run(f"{action} {forest}", [*step, action, forest])
    if not options.hardware:
        return "Nothing was checked on hardware."
    results.run("suite", [sys.executable, "-m", "pytest", "-q", "--timeout=0", *SUITE])
    return "The core and suite steps were for hardware."


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.neuron_check", description=__doc__)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hardware", action="store_true", help="also use this machine's core")
    where.add_argument("--target", choices=["inf2", "trn1"], default="inf2", help="to compile for")
    parser.add_argument(
        "--install", action="store_true", help="first install AWS's compiler beside the results"
    )
    parser.add_argument("--forests", nargs="+", choices=list(FORESTS), default=list(FORESTS))
    parser.add_argument("--results", type=Path, default=CHECKOUT / "build" / "neuron")
    parser.add_argument("--limit", type=int, default=7200, help="seconds for each step")
    options = parser.parse_args(arguments)
    options.results = options.results.absolute()
    options.results.mkdir(parents=True, exist_ok=True)
    results = Results(options.results, options.limit)
    coverage = _check(results, options)
    results.say(f"\n{'FAILED' if results.failures else 'Passed'}. {coverage}")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
