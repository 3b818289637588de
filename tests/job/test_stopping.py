"""A run ends, and frees its lease, while its store does not answer."""

import io
import json
import signal
import subprocess
import sys
import threading

import pytest
from pyarrow import csv

from tests.nights import PATIENCE_S, ROOT, Night, make_rows


def big_csv_night(s3):
    night, text = Night(s3.bucket(), files=0), io.BytesIO()
    csv.write_csv(make_rows(90_000), text)
    (night.input / "a.csv").write(text.getvalue())
    return night


def is_later_range(request):
    return bool(request.range and request.range.ranges[0][0] > 1 << 20)


@pytest.mark.parametrize(
    ("stop", "is_held"),
    [
        (signal.SIGTERM, lambda request: request.args.get("prefix") == "in/"),
        (signal.SIGINT, lambda request: request.range and request.path.endswith(".csv")),
        (signal.SIGTERM, is_later_range),
        (signal.SIGTERM, lambda request: request.method == "PUT" and "/out/part-" in request.path),
    ],
    ids=["listing", "survey", "reading", "commit"],
)
def test_a_signal_does_not_wait_for_the_store(s3, stop, is_held):
    def hook(request):
        if is_held(request):
            held.append(request)
            arrived.set()
            over.wait(PATIENCE_S)

    night, held, arrived, over = big_csv_night(s3), [], threading.Event(), threading.Event()
    s3.hook = hook
    job = night.start()
    try:
        assert arrived.wait(PATIENCE_S)
        job.send_signal(stop)
        said = job.communicate(timeout=PATIENCE_S)[0]
    finally:
        over.set()
    # A run that had waited for the deadline would have made its request again.
    assert len({(request.full_path, str(request.range)) for request in held}) == len(held)
    assert (job.returncode, "Traceback" in said) == (1, False)
    assert json.loads((night.output / "_lease/1").read())["expires"] == 0
    assert night.json("_failure.json")["message"] == "the run was stopped"


def test_python_exits_after_an_error_while_arrow_reads_ahead(s3):
    night, over = big_csv_night(s3), threading.Event()
    good = (night.input / "a.csv").read()
    start = good.index(b"\n", 1 << 21) + 1
    (night.input / "a.csv").write(good[:start] + b"1,2\n" + good[start:])
    s3.hook = lambda request: is_later_range(request) and over.wait(2) and None
    script = f"import silvic_ray; silvic_ray.score(**{night.options()!r})"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert done.returncode == 1
    assert "but the row '1,2'" in done.stderr.splitlines()[-1]
