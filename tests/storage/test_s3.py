"""Jobs on S3: passing faults, lasting ones, what is fetched, and secrets."""

import itertools
import logging
import threading

import numpy as np
import pytest
from werkzeug import Response

from silvic_ray import InputError, RunError
from silvic_ray.storage import Location
from tests.commandline import command
from tests.nights import MODEL, Night, make_rows
from tests.s3 import UNDONE_DELETE, refusal


def test_model_input_and_output_on_s3(s3_night):
    (s3_night.root / "model.txt").write(MODEL.read_bytes())
    s3_night.run(model=str(s3_night.root / "model.txt"))
    s3_night.assert_exact()
    assert not [name for name in s3_night.names() if name.startswith("_staging")]


@pytest.mark.parametrize(
    ("status", "code"), [(503, "SlowDown"), (500, "InternalError"), (403, "AccessDenied")]
)
def test_each_request_may_fail_once(s3, s3_night, impatient, status, code):
    failed = set()

    def hook(request):
        # One failure for each method and object: a retry starts a shard or a listing afresh.
        if (key := (request.method, request.path, request.args.get("prefix"))) not in failed:
            failed.add(key)
            return refusal(status, code)
        return None

    s3.hook = hook
    s3_night.run()
    s3.hook = None
    assert len(failed) > 30
    s3_night.assert_exact()


def test_a_shard_is_retried_and_the_retry_counted(s3, s3_night, impatient):
    for number in range(4, 20):
        s3_night.put(f"{number}.parquet", make_rows(5, 300 * number))
    count, scoring = itertools.count(), threading.Event()

    def hook(request):
        if "/run-" in request.path:
            scoring.set()
        is_read = request.method == "GET" and request.path.endswith("/10.parquet")
        if scoring.is_set() and is_read and next(count) < 2:
            return refusal(503, "SlowDown")
        return None

    s3.hook = hook
    assert s3_night.run()["retries"] == 2
    s3_night.assert_exact()


def test_a_lasting_fault_is_an_error_and_the_rerun_finishes(s3, s3_night, impatient):
    s3.hook = lambda r: refusal(503, "SlowDown") if "/part-000002" in r.path else None
    with pytest.raises(RunError, match="run the same command again"):
        s3_night.run()
    s3.hook = None
    s3_night.assert_nothing_published()
    s3_night.run()
    s3_night.assert_exact()


def test_an_object_replaced_while_it_is_read(s3, s3_night):
    def hook(request):
        if request.method == "PUT" and "/run-" in request.path:
            s3.hook = None
            s3_night.put("3.parquet", make_rows(300, 900, seed=5))

    s3.hook = hook
    with pytest.raises(InputError, match=r"3\.parquet: the input changed"):
        s3_night.run()
    s3_night.run()
    s3_night.assert_exact()


def test_only_the_needed_columns_are_fetched(s3, s3_night):
    blobs = [np.random.default_rng(row).bytes(30_000) for row in range(300)]
    s3_night.put("0.parquet", make_rows(300).add_column(9, "photo", [blobs]))
    fetched = []

    def hook(request):
        if request.method == "GET" and request.path.endswith("/0.parquet"):
            fetched.extend(stop - start for start, stop in request.range.ranges)

    s3.hook = hook
    s3_night.run(shard_mb=100)
    assert 0 < sum(fetched) < 1_000_000
    s3_night.assert_exact()


def test_secrets_reach_no_log_file_or_message(s3, s3_night, impatient, caplog):
    secret = "test-secret-value"
    storage = {"s3": {"key": "test-access-id", "secret": secret}}
    caplog.set_level(logging.INFO, "silvic_ray")
    s3_night.run(storage=storage)
    s3.hook = lambda r: refusal(500, f"Bad {secret}") if "/part-" in r.path else None
    with pytest.raises(RunError, match=r"Bad \*\*\*") as failure:
        s3_night.run(storage=storage, iterations=2, overwrite=True)
    s3.hook = None
    written = [(s3_night.output / name).read() for name in s3_night.names()]
    assert "_failure.json" in s3_night.names()
    assert secret.encode() not in b"".join([*written, f"{caplog.text}{failure.value}".encode()])


@pytest.mark.parametrize("folder", ["test-access-id", "prod", "part?v=1"])
def test_a_path_that_looks_like_a_secret_is_opened_and_stored_whole(
    s3, monkeypatch, capsys, folder
):
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "prod")
    night = Night(f"{s3.bucket()}/{folder}", files=1)
    code, _, said = command(capsys, "score", *night.flags(keep=None))
    assert (code, said.splitlines()[-1]) == (0, f"Output: {night.output}")
    assert set(night.read()["source_file"].to_pylist()) == {f"s3://{night.input.path}/0.parquet"}
    assert command(capsys, "verify", night.output)[0] == 0


def test_a_batch_delete_that_fails_with_200(s3, s3_night, impatient):
    s3_night.run(iterations=2)
    s3.hook = lambda request: UNDONE_DELETE if "delete" in request.args else None
    s3_night.run(overwrite=True)
    s3_night.assert_exact()


def test_no_success_while_an_old_part_cannot_be_deleted(s3, s3_night, impatient):
    def hook(request):
        if "delete" in request.args:
            return UNDONE_DELETE
        return (
            Response(status=204)
            if request.method == "DELETE" and "/out/part" in request.path
            else None
        )

    s3_night.run(iterations=2)
    s3.hook = hook
    with pytest.raises(RunError, match=r"part-000000.* is still there after it was deleted"):
        s3_night.run(overwrite=True)
    s3.hook = None
    assert ("_SUCCESS" in s3_night.names(), len(s3_night.read())) == (False, 1200)
    s3_night.run(overwrite=True)
    s3_night.assert_exact()


def test_a_missing_extra_is_named(monkeypatch):
    def fail(*_, **__):
        raise ImportError("Install adlfs")

    monkeypatch.setattr("fsspec.url_to_fs", fail)
    with pytest.raises(InputError, match="`azure` extra"):
        Location.parse("abfs://box/a")
