"""Seeded random histories of one output, held against clean runs after every storage change.

Inputs are added, copied, changed and removed, and options change. At any storage call a run may
crash, have its deletes fail in silence, or leave a request to arrive during or after a later run.
SILVIC_HISTORIES sets how many are run on each store.
"""

import os
import random
import threading
import uuid
from contextlib import suppress

import pyarrow as pa
import pytest

from silvic_ray import OutputRefusedError, RunError
from silvic_ray.state import lease
from tests.commandline import command
from tests.nights import Night, make_rows
from tests.sinks.reader import Reader, rows_of
from tests.sinks.stores import S3, Dead, Disk, deliver_late

SEEDS = range(int(os.environ.get("SILVIC_HISTORIES", 2)))
OPTIONS = {"iterations": [None, 2], "shard_mb": [0.001, 0.03, 8], "keep": ["id", "id,mean area"]}


class History:
    def __init__(self, store, seed):
        self._store, self._random = store, random.Random(seed)
        self.night = Night(store.root, files=3, rows=20)
        self._reader, self._options = Reader(self.night.output), {"shard_mb": 0.001}
        self._one_call_at_a_time = threading.Lock()
        self._late, self._broken, self._calls_of_a_run = [], [], 40
        self._published = None
        """The rows of the last run, if it succeeded."""
        self.faults = []

    def step(self):
        changes = [self._add, self._copy, self._change, self._remove, self._other_option]
        for change in self._random.sample(changes, self._random.choice([0, 1, 1, 2])):
            change()
        self.run(self._random.choice([None, "crash", "crash", "late", "late", "failed delete"]))
        if self._late and self._random.random() < 0.5:
            deliver_late(self._late.pop())
        rows = self._reader.look()
        assert self._published in (None, rows), "a late request damaged a result"

    def run(self, fault):
        want = self._clean_run()
        self._reader.results.append(want)
        self._published, self._calls, self._fault = None, 0, fault
        self._fault_at = self._random.randrange(self._calls_of_a_run)
        self._late_at = self._random.randrange(2 * self._calls_of_a_run)
        self._is_dead = False
        options = self._options | self._store.options("any")
        self._store.hook = self._on_call
        try:
            self._run_as_an_operator_would(options)
        except (RunError, Dead):
            assert fault, "the same command must finish the job"
        else:
            self._published = want
            if not self._is_dead:
                self._calls_of_a_run = max(self._calls_of_a_run, self._calls)
        finally:
            self._store.hook = None
        assert not self._broken, self._broken[0]

    def _run_as_an_operator_would(self, options):
        with suppress(OutputRefusedError):
            return self.night.run(**options)
        return self.night.run(**options, overwrite=True)

    def _on_call(self, call):
        with self._one_call_at_a_time:
            self._calls += 1
            if self._late and self._calls == self._late_at and not self._is_dead:
                deliver_late(self._late.pop())
                self._look()
            answer = self._answer(call)
            if call.changes:
                self._look()
            return answer

    def _answer(self, call):
        if self._is_dead:
            return call.refuse()
        if not self._fault or self._calls <= self._fault_at:
            return call.send()
        if self._fault == "failed delete":
            if not call.deletes or self._random.random() < 0.2:
                return call.send()
            self.faults.append(self._fault)
            return call.acknowledge()
        if self._fault == "late":
            if not call.changes:
                return call.send()
            # On a disk, only the workers of a dead driver outlive it, and they only stage.
            if isinstance(self._store, S3) or "/_staging/part" in call.target:
                self._late.insert(0, call)
        self.faults.append(self._fault)
        self._is_dead = True
        return call.refuse()

    def _look(self):
        try:
            self._reader.look()
        except Exception as error:  # The server's thread would swallow it.
            self._broken.append(repr(error))

    def _clean_run(self):
        clean = Night(f"memory://{uuid.uuid4().hex}", files=0)
        for name, table in self.night.tables.items():
            clean.put(name, table)
        clean.run(**self._options | {"shard_mb": 8})
        (part,) = [name for name in clean.names() if name.endswith(".parquet")]
        rows = rows_of((clean.output / part).read())
        tables = [table for _, table in sorted(clean.tables.items())]
        assert [row[0] for row in rows] == [i for table in tables for i in table["id"].to_pylist()]
        clean.root.store.fs.rm(clean.root.path, recursive=True)
        return rows

    def _new_name(self):
        return f"{self._random.randrange(1000)}.parquet"

    def _some_name(self):
        return self._random.choice(sorted(self.night.tables))

    def _new_rows(self):
        rows = make_rows(self._random.choice([1, 20, 40]), self._random.randrange(10**6))
        # Narrower ids make the commit stage some parts again.
        narrow = rows.set_column(0, "id", rows["id"].cast(pa.int32()))
        return self._random.choice([rows, narrow])

    def _add(self):
        self.night.put(self._new_name(), self._new_rows(), row_group_size=25)

    def _copy(self):
        self.night.put(self._new_name(), self.night.tables[self._some_name()])

    def _change(self):
        self.night.put(self._some_name(), self._new_rows())

    def _remove(self):
        if len(self.night.tables) > 1:
            self.night.drop(self._some_name())

    def _other_option(self):
        name = self._random.choice(sorted(OPTIONS))
        self._options[name] = self._random.choice(OPTIONS[name])


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path, monkeypatch, impatient):
    if request.param == "disk":
        return Disk(tmp_path, monkeypatch)
    # A dead run's lease has always expired, so the next run takes over at once.
    monkeypatch.setattr(lease, "LEASE_S", 0)
    monkeypatch.setattr(lease._Lease, "_keep_alive", lambda self: None)
    return S3(request.getfixturevalue("s3"))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_history(store, seed, capsys):
    history = History(store, seed)
    for _ in range(30 if isinstance(store, Disk) else 10):
        history.step()
    history.run(fault=None)
    assert history.faults
    assert command(capsys, "verify", history.night.output)[0] == 0
