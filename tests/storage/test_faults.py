"""Each store's refusals, silences and limits, and what the user is told of them."""

import itertools
import shutil
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from silvic_ray import InputError, OutputRefusedError, RunError
from silvic_ray.storage import Location, retries
from silvic_ray.storage.cutoff import Cutoff, at_once, sleep
from tests.nights import MODEL, PATIENCE_S, Night, make_rows
from tests.s3 import refusal, reset, trickle

REQUESTS = {
    "info": Location.info,
    "list": lambda file: file.at(file.path.rpartition("/")[0]).files(),
    "read": Location.read,
    "write": lambda file: file.write(b"new"),
    "copy": lambda file: file.copy_to(file.at(f"{file.path}2")),
    "remove": Location.remove,
}


@pytest.fixture
def file(server):
    file = Location.parse(f"{server.root}/in/a")
    file.write(b"old")
    return file


@pytest.fixture
def over():
    yield (event := threading.Event())
    event.set()


def counting(server, answer):
    seen = []
    server.hook = lambda request: seen.append(request) or answer(request)
    return seen


@pytest.mark.parametrize("request_name", REQUESTS)
@pytest.mark.parametrize("status", [429, 503])
def test_the_stated_number_of_tries_is_what_the_store_sees(server, file, request_name, status):
    seen = counting(server, lambda _: server.refusal(status, "SlowDown"))
    with pytest.raises(RunError, match=r"/in.*: the store failed 8 times"):
        REQUESTS[request_name](file)
    assert len(seen) == retries.TRIES == 8


@pytest.mark.parametrize("request_name", REQUESTS)
@pytest.mark.parametrize("fault", ["silence", "trickle", "reset"])
def test_a_request_that_gets_no_whole_answer_is_made_again(
    server, file, over, monkeypatch, request_name, fault
):
    def answer(request):
        if len(seen) > 1:
            return None
        if fault == "reset":
            return reset(request)
        # Only a listing or a read has a body to trickle, so other requests get silence.
        if fault == "silence" or request.method == "HEAD" or request_name not in ("list", "read"):
            over.wait(PATIENCE_S)
        return trickle(over)

    monkeypatch.setattr(retries, "DEADLINE_S", 0.5)
    monkeypatch.setattr(retries, "_BYTES_A_SECOND", 1 << 30)
    seen = counting(server, answer)
    REQUESTS[request_name](file)
    assert [(r.method, r.path) for r in seen[:2]] == [(seen[0].method, seen[0].path)] * 2


def test_a_silent_store_is_given_up_after_four_tries(server, file, over, monkeypatch):
    monkeypatch.setattr(retries, "DEADLINE_S", 0.3)
    seen = counting(server, lambda _: over.wait(PATIENCE_S) and trickle(over))
    with pytest.raises(RunError, match="/in/a: the store did not answer in time, in 4 tries"):
        file.info()
    assert len(seen) <= 4


def test_a_slow_link_gets_more_time_with_each_try(monkeypatch, impatient):
    waits = []
    monkeypatch.setattr(retries, "wait_for", lambda _, seconds: waits.append(seconds))
    with pytest.raises(RunError, match="did not answer in time"):
        retries.with_retries(retries.Future, None, 20 << 20)
    assert waits == [30, 50, 110, 290]


def test_one_failure_cuts_off_the_requests_beside_it():
    ended = []

    def request(number):
        try:
            sleep(PATIENCE_S if number else 0.2)
            raise KeyError
        finally:
            ended.append(number)

    with pytest.raises(KeyError):
        at_once(request, range(3))
    with Cutoff(0).applied(), pytest.raises(RunError, match="stopped"):
        sleep(PATIENCE_S)
    assert sorted(ended) == [0, 1, 2]


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(403, "AccessDenied", "access is denied"), (401, "InvalidToken", "no valid credentials")],
)
@pytest.mark.parametrize("name", ["2.parquet", "big.parquet"])
def test_a_refused_file_is_named_and_not_called_corrupt(server, status, code, cause, name):
    def hook(request):
        is_read = request.method == "GET" and request.path.endswith(name)
        if is_read and any(h in request.headers for h in ("Range", "x-ms-range")):
            return server.refusal(status, code)
        return None

    night = Night(server.root)
    night.put("big.parquet", make_rows(90_000, 9000))
    server.hook = hook
    with pytest.raises(RunError, match=rf"^\S+/in/{name}: [^:]*{cause}"):
        night.run(shard_mb=100)


@pytest.mark.parametrize("status", [404, 412])
def test_a_write_that_is_turned_away_is_a_message(server, file, status):
    server.hook = lambda _: server.refusal(status, "No")
    with pytest.raises(RunError, match="/in/a: it cannot be written"):
        file.write(b"new")


def test_an_expired_token_is_named(s3, s3_night, impatient):
    s3.hook = lambda _: refusal(400, "ExpiredToken")
    with pytest.raises(RunError, match="there are no valid credentials"):
        s3_night.run()


def test_files_in_an_archive(night, tmp_path):
    night.put("big.parquet", make_rows(90_000, 9000))
    shutil.make_archive(tmp_path / "lake", "zip", tmp_path, "in")
    night.run(input=f"zip://in::{tmp_path}/lake.zip", shard_mb=100)
    night.assert_exact()


def test_credentials_that_are_not_there_at_first_are_looked_for_again(s3, impatient, monkeypatch):
    file, tries = Location.parse(f"{s3.bucket()}/a"), itertools.count()
    file.write(b"a")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    fresh = Location.parse(str(file), {"s3": {"skip_instance_cache": True, "use_ssl": False}})

    def wait(_):
        if next(tries) == 2:
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test-access-id")

    monkeypatch.setattr(retries, "sleep", wait)
    assert fresh.read() == b"a"


@pytest.mark.parametrize("name", ["RefreshError", "TransportError", "DefaultCredentialsError"])
def test_googles_credential_errors_are_messages(gcs, monkeypatch, name):
    from google.auth import exceptions

    def fail(*_):
        raise getattr(exceptions, name)("no token")

    monkeypatch.setattr("gcsfs.credentials.GoogleCredentials.apply", fail)
    with pytest.raises(RunError, match=r"gs://box/a: there are no valid credentials \(no token\)"):
        Location.parse("gs://box/a").read()


def test_a_policy_scoped_to_the_input_and_the_output_is_enough(s3, s3_night, impatient):
    """Like S3 under such a policy, the hook also denies a HEAD request for an absent file."""

    def hook(request):
        key = request.path.removeprefix(f"/{s3_night.root.path}").lstrip("/")
        if "delete" in request.args:
            return None
        if not request.args.get("prefix", key).startswith(("in/", "out/")):
            return refusal(403, "AccessDenied")
        is_absent = request.method == "HEAD" and s3.deliver(request).status_code == 404
        return refusal(403, "AccessDenied") if is_absent else None

    (s3_night.input / "_SUCCESS").write(b"")
    s3.hook = hook
    s3_night.run(require_success=True, iterations=2)
    s3_night.run(input=f"{s3_night.input}/*.parquet", overwrite=True)
    s3_night.assert_exact()
    with pytest.raises(RunError, match=r"/model\.txt: access is denied"):
        s3_night.run(model=f"{s3_night.root}/model.txt")


@pytest.mark.parametrize("lack", ["heeds no condition", "has no condition", "has no copy"])
def test_a_store_that_cannot_commit_is_refused_before_scoring(s3, s3_night, impatient, lack):
    def hook(request):
        paths.append(request.path)
        if lack == "heeds no condition":
            request.environ.pop("HTTP_IF_NONE_MATCH", None)
        header = "If-None-Match" if lack == "has no condition" else "x-amz-copy-source"
        is_refused = lack.startswith("has no") and header in request.headers
        return refusal(501, "NotImplemented") if is_refused else None

    paths, s3.hook = [], hook
    with pytest.raises(OutputRefusedError, match="cannot be committed safely"):
        s3_night.run()
    assert [path for path in paths if "/part-" in path] == []


def test_a_file_system_that_looks_before_it_creates_is_refused(night):
    class Racy(MemoryFileSystem):
        protocol, pipe_file = "racy", fsspec.AbstractFileSystem.pipe_file

    fsspec.register_implementation("racy", Racy, clobber=True)
    with pytest.raises(OutputRefusedError, match="cannot create a file only if it is absent"):
        night.run(output="racy://out")


@pytest.mark.parametrize(
    ("storage", "cause"),
    [
        ({"s3": {"endpoint": "x"}}, "no storage option `endpoint`, but there is `endpoint_url`"),
        ({"s3": {"colour": "red"}}, "colour"),
        ({"s3": {"client_kwargs": {"region": "x"}}}, "region"),
        ({"s3": {"config_kwargs": {"retrys": 1}}}, "retrys"),
        ({"s3": {"client_kwargs": "x"}}, "storage options"),
        ({"s3": {"profile": "absent"}}, "absent"),
        ({"S3": {"anon": True}}, r"\[storage.S3\] names no protocol"),
    ],
)
def test_a_wrong_storage_option_is_named(s3_night, storage, cause):
    with pytest.raises(InputError, match=cause):
        s3_night.run(storage=storage, model=str(MODEL))


@pytest.mark.parametrize(
    ("store", "wrong"), [("gcs", "endpoint_uri"), ("azure", "conection_string")]
)
def test_a_misspelt_option_that_the_client_would_ignore_is_named(request, store, wrong):
    root = request.getfixturevalue(store).root
    with pytest.raises(InputError, match=f"no storage option `{wrong}`"):
        Location.parse(root, {root.partition(":")[0]: {wrong: "x"}})
