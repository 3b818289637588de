"""The peak memory of an inline job, on inputs that are small on disk or large in some way."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.files import scratch_folder
from benchmarks.measure import Figure

_FEATURES = 5
# A small launcher, because a process starts with the peak of the one that forked it.
_LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(usage.ru_maxrss >> 10)
sys.exit(status != 0)
"""

Flags = list[str]


def _rows(count: int) -> pa.Table:
    values = np.random.default_rng(0).standard_normal((_FEATURES, count), np.float32)
    return pa.table({f"Column_{number}": column for number, column in enumerate(values)})


def _train(path: Path, classes: int) -> None:
    count = max(2 * classes, 5000)
    options = {"objective": "multiclass", "num_class": classes, "num_leaves": 3, "verbose": -1}
    data = lightgbm.Dataset(_rows(count).to_pandas(), np.arange(count) % classes)
    lightgbm.train(options | {"min_sum_hessian_in_leaf": 1e-9}, data, 1).save_model(path)


def _plain(path: Path, rows: int) -> Flags:
    pq.write_table(_rows(rows), path)
    return ["--outputs", "class"]


def _large_cells(path: Path, rows: int, size: int) -> Flags:
    letters = np.random.default_rng(0).integers(97, 123, rows * size, np.uint8)
    buffers = [None, pa.py_buffer(np.arange(rows + 1) * size), pa.py_buffer(letters)]
    cells = pa.Array.from_buffers(pa.large_string(), rows, buffers)
    pq.write_table(_rows(rows).append_column("text", cells), path)
    return ["--keep", "text"]


def _bad_rows(path: Path, millions: int) -> Flags:
    bad = _rows(10**6).set_column(1, "Column_1", pa.repeat("#DIV/0!", 10**6))
    csv.write_csv(pa.concat_tables([_rows(2000).cast(bad.schema), *[bad] * millions]), path)
    return ["--max-bad-rows", str(millions * 10**6)]


def _peak(classes: int, write: Callable[..., Flags], *sizes: int) -> str:
    with scratch_folder() as folder:
        _train(folder / "model.txt", classes)
        flags = write(folder / "rows", *sizes)
        paths = ["--model", "model.txt", "--input", "rows", "--output", "scores"]
        command = [Path(sys.executable).with_name("silvic-ray"), "score", "--engine", "inline"]
        done = subprocess.run(
            [sys.executable, "-Sc", _LAUNCHER, *command, *paths, *flags],
            cwd=folder,
            check=True,
            capture_output=True,
            text=True,
        )
    return f"{done.stdout.strip()} MiB"


def run(only: str, seed: int) -> Iterator[Figure]:
    cases = {
        "1,000 classes, 262,144 rows": (1000, _plain, 1 << 18),
        "1,000 classes, 2.6M rows": (1000, _plain, 10 << 18),
        "10,000 classes, 262,144 rows": (10_000, _plain, 1 << 18),
        "Kept cells of 4 kB, 262,144 rows": (2, _large_cells, 1 << 18, 4096),
        "Kept cells of 40 kB, 100,000 rows": (2, _large_cells, 100_000, 40_960),
        "1M rejected rows in one CSV": (2, _bad_rows, 1),
        "10M rejected rows in one CSV": (2, _bad_rows, 10),
    }
    return (Figure(case, _peak(*how)) for case, how in cases.items() if only in case)
