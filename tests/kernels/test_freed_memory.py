"""Numba frees an array after its name's last use, even if a kernel still holds its address."""

import os
import subprocess
import sys

from tests.nights import ROOT

SCRIPT = """
import pyarrow.parquet as pq
from silvic_ray import Predictor

predictor, rows = Predictor("examples/model.txt", verify_rate=1), pq.read_table("examples/shards")
for compute in (predictor.predict, predictor.leaves, predictor.contributions):
    compute(rows)
"""


def test_no_kernel_touches_memory_that_it_has_freed():
    # With these, glibc gives each freed block back to the system, so touching one is a crash.
    names = "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_"
    env = os.environ | dict(zip(names, ("4096", "0", "0")))
    assert subprocess.call([sys.executable, "-c", SCRIPT], cwd=ROOT, env=env) == 0
