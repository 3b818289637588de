"""Run one of the GPU's checks or timings: `python -m benchmarks.gpu PART`.

Scores that disagree end the run with an error. A missed target is only marked in the table.
"""

import argparse
import sys
from importlib.metadata import distributions

from benchmarks.gpu import contributions, forests, jobs
from benchmarks.lake import LAKE
from benchmarks.measure import print_tables
from benchmarks.workloads import WORKLOADS
from silvic_ray.devices import cuda
from silvic_ray.machine import usable_cores

_PARTS = ("host", "exact", "forests", "batches", "contributions", "job")
_REPORTED = ("cupy", "nvforest", "xgboost", "ray", "numba", "numpy", "pyarrow")


def describe_host() -> str:
    versions = sorted(
        f"{package.name} {package.version}"
        for package in distributions()
        if package.name.split("-")[0] in _REPORTED
    )
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return ", ".join([cuda.describe(), f"{usable_cores()} cores", python, *versions])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("part", choices=_PARTS)
    parser.add_argument("--workloads", nargs="+", help="for `forests` and `contributions`")
    parser.add_argument("--rows", type=int, default=4_000_000, help="for `forests`")
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes not tuned on")
    parser.add_argument("--files", type=int, default=256, help="for `job`, of 250,000 rows each")
    options = parser.parse_args()
    workloads = forests.all_workloads(options.seed)
    usual = contributions.WORKLOAD_NAMES if options.part == "contributions" else workloads
    chosen = [workloads[name] for name in options.workloads or usual]
    match options.part:
        case "host":
            print(describe_host())
        case "exact":
            for workload in (WORKLOADS["medium"], LAKE):
                print(jobs.check_job(workload), flush=True)
        case "forests":
            print_tables(forests.race_forests(chosen, options.rows))
        case "batches":
            print_tables(forests.race_batches())
        case "contributions":
            print_tables(contributions.race_contributions(chosen))
        case "job":
            print_tables(jobs.race_jobs(options.files))


if __name__ == "__main__":
    main()
