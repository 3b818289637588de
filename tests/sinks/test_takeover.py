"""A run loses its lease on S3, and each of its requests in turn arrives after the next commit."""

import itertools
import threading
from contextlib import suppress

import pytest

from silvic_ray import RunError
from silvic_ray.state import lease
from tests.commandline import command
from tests.nights import PATIENCE_S, Night
from tests.sinks.reader import Reader, rows_of
from tests.sinks.stores import S3, deliver_late


@pytest.fixture(autouse=True)
def expired_leases(monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 0)
    monkeypatch.setattr(lease._Lease, "_keep_alive", lambda self: None)


def result_of(night):
    """Every file that a reader of the result would open. Of `_SUCCESS`, only that it is there."""
    names = [name for name in night.names() if not name.startswith(("_lease/", "_staging/"))]
    return {name: name == "_SUCCESS" or (night.output / name).read() for name in names}


@pytest.mark.parametrize("then", [{"iterations": 2}, {}], ids=["the old job", "the same job"])
def test_every_request_of_a_commit_arrives_once_more(s3, impatient, capsys, then):
    store, calls = S3(s3), []
    night = Night(store.root, files=2, rows=20)
    night.run(iterations=2)
    store.hook = lambda call: calls.append(call) or call.send()
    night.run(overwrite=True, **store.options("late"))
    (night.output / "_report.html").remove()  # So that the same job commits again too.
    night.run(overwrite=True, **then)
    published, changes = result_of(night), [call for call in calls if call.changes]
    assert len(changes) > 15
    if not store.has_conditional_delete():
        changes = [call for call in changes if not (call.deletes and "_SUCCESS" in call.target)]
    # Backwards, to avoid a race in docs/commit.md: a late copy publishing what a late write staged.
    for call in reversed(changes):
        deliver_late(call)
        assert result_of(night) == published, call.target
    assert command(capsys, "verify", night.output)[0] == 0


@pytest.mark.parametrize("target", ["/out/part-000001", "/out/_manifest.json", "/out/_SUCCESS"])
def test_a_dead_runs_copy_arrives_at_every_step_of_the_next_run(s3, impatient, target):
    store, late, faults, lock = S3(s3), [], [], threading.Lock()
    night = Night(store.root, files=2, rows=20)
    reader = Reader(night.output)
    for iterations in (None, 2):
        clean = night.root / f"clean-{iterations}"
        night.run(output=str(clean), iterations=iterations, shard_mb=8)
        reader.results.append(rows_of((clean / max(clean.files())).read()))

    def die_at_the_copy(call):
        if call.changes and target in call.target:
            late.append(call)
        return call.refuse() if late else call.send()

    def deliver_it_first(call):
        with lock:
            if call.changes:
                deliver_late(late[0])
                try:
                    reader.look()
                except AssertionError as error:  # The server's thread would swallow it.
                    faults.append(error)
            return call.send()

    options = {"shard_mb": 0.001, "max_workers": 1}
    store.hook = die_at_the_copy
    with pytest.raises(RunError):
        night.run(**options, **store.options("dead"))
    store.hook = deliver_it_first
    night.run(**options, overwrite=True, iterations=2, **store.options("next"))
    assert faults == []
    night.assert_exact(iterations=2)


def stall(store, night, is_the_call, meanwhile):
    """Freeze an overwrite at a call, run `meanwhile`, and let it go on. False if no call fits."""
    frozen, thawed, lock = threading.Event(), threading.Event(), threading.Lock()

    def hook(call):
        with lock:
            if call.changes and not frozen.is_set() and is_the_call(call):
                frozen.set()
        if frozen.is_set():
            assert thawed.wait(PATIENCE_S)
        return call.send()

    def overwrite():
        with suppress(RunError):
            night.run(overwrite=True, **store.options("stalled"))

    store.hook, run = hook, threading.Thread(target=overwrite)
    run.start()
    while run.is_alive() and not frozen.wait(0.01):
        pass
    try:
        if frozen.is_set():
            meanwhile()
    finally:
        thawed.set()
        run.join()
    return frozen.is_set()


def test_a_run_stalls_at_each_change_and_wakes_after_another_has_published(s3, impatient):
    store, published = S3(s3), []
    night = Night(store.root, files=1, rows=20)
    night.run(iterations=2)

    def publish_the_old_job():
        night.run(overwrite=True, iterations=2)
        published.append(result_of(night))

    # The first change takes the lease. A run that stalls there has yet to start.
    for number in itertools.count(1):
        seen = itertools.count()
        if not stall(store, night, lambda _: next(seen) == number, publish_the_old_job):  # noqa: B023
            break
        assert result_of(night) == published[-1], number
        night.assert_exact(iterations=2)
    assert number > 15


@pytest.mark.parametrize("then", [{"iterations": 2}, {}], ids=["the old job", "the same job"])
def test_with_no_conditional_delete_it_puts_success_back(s3, impatient, capsys, then):
    store = S3(s3, conditional=False)
    night = Night(store.root, files=1, rows=20)
    night.run(iterations=2)
    assert stall(
        store,
        night,
        lambda call: call.deletes and "_SUCCESS" in call.target,
        lambda: night.run(overwrite=True, **then),
    )
    night.assert_exact(**then)
    assert command(capsys, "verify", night.output)[0] == 0
