"""Seeded random histories of a table of nights, while another writer commits to it.

At any storage call, and on either side of a commit, a run may crash. A reader must see each night
whole, as one of its runs meant it, and must never lose a row of the other writer's.
SILVIC_HISTORIES sets how many are run for each format.
"""

import os
import random
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from silvic_ray import OutputRefusedError, RunError
from silvic_ray.sinks.tables.delta import DeltaTable
from silvic_ray.sinks.tables.iceberg import IcebergTable
from tests.commandline import command
from tests.sinks.stores import Dead, Disk
from tests.tables.lakes import assert_scored, day_of_rows

DAYS, THEIR_DAY = (1, 2), 9


class History:
    def __init__(self, lake, seed, monkeypatch):
        self._lake, self._random = lake, random.Random(seed)
        self._disk, self._crash_at, self._calls = Disk(lake.root, monkeypatch), None, 0
        self._inputs = {day: [] for day in DAYS}
        self._allowed = {day: [[]] for day in DAYS}
        """For each day, the ids that a reader may see."""
        self._theirs, self.events = [], set()
        for day in DAYS:
            self._add(day)
        for kind in (DeltaTable, IcebergTable):
            monkeypatch.setattr(kind, "commit", self._raced(kind.commit))
        self.run(1)

    def step(self):
        day = self._random.choice(DAYS)
        self._random.choice([self._add, self._add, self._compact, lambda _: None])(day)
        self.run(day, self._random.choice([None, self._random.randrange(1, self._calls + 1)]))

    def run(self, day, crash_at=None):
        wanted = sorted(id for rows in self._inputs[day] for id in rows["id"].to_pylist())
        self._allowed[day].append(wanted)
        self._crash_at, self._calls, self._disk.hook = crash_at, 0, self._on_call
        try:
            # If an earlier run was interrupted, this finishes it, on the snapshot that it read.
            with suppress(OutputRefusedError):
                self._lake.night(day)
            self._lake.night(day, overwrite=True)
        except (Dead, RunError):
            assert crash_at
            self.events.add("crash")
        else:
            self._allowed[day] = [wanted]
            assert_scored(self._rows_of(day), *self._inputs[day])
        finally:
            self._disk.hook, self._calls = None, max(self._calls, 100)
        self._look()

    def _on_call(self, call):
        self._calls += 1
        return call.refuse() if self._crash_at and self._calls >= self._crash_at else call.send()

    def _raced(self, commit):
        def raced(table, *arguments):
            if self._allowed[1][0] and self._random.random() < 0.5:
                self._write_theirs()
            commit(table, *arguments)
            self._look()
            if self._crash_at and self._random.random() < 0.5:
                self._crash_at = self._calls
                raise Dead

        return raced

    def _write_theirs(self):
        rows = self._lake.read("scores").slice(0, 1)
        own = day_of_rows(THEIR_DAY, 1, 9000 + len(self._theirs))
        rows = pa.table({n: own[n] if n in ("id", "day") else rows[n] for n in rows.column_names})
        self._lake.append("scores", rows, ["day"])
        self._theirs += own["id"].to_pylist()
        self.events.add("race")

    def _add(self, day):
        self._inputs[day].append(day_of_rows(day, 20, 1000 * day + 20 * len(self._inputs[day])))
        self._lake.append("features", self._inputs[day][-1], ["day"])

    def _compact(self, _):
        self._lake.compact("scores")

    def _rows_of(self, day):
        rows = self._lake.read("scores")
        return rows.filter(pc.equal(pc.day(rows["day"]), day))

    def _look(self):
        for day, allowed in (*self._allowed.items(), (THEIR_DAY, [sorted(self._theirs)])):
            assert sorted(self._rows_of(day)["id"].to_pylist()) in allowed


@pytest.mark.parametrize("seed", range(int(os.environ.get("SILVIC_HISTORIES", 1))))
def test_a_history(lake, seed, monkeypatch, capsys):
    history = History(lake, seed, monkeypatch)
    for _ in range(16):
        history.step()
    for day in DAYS:
        history.run(day)
        audit = "verify", lake.uri("scores"), f"--date=2024-05-0{day}", *lake.flags()
        assert command(capsys, *audit)[0] == 0
    assert history.events == {"crash", "race"}
