"""Ranges that are fetched ahead give the file's bytes, in few requests and bounded memory."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from silvic_ray.errors import RunError
from silvic_ray.sources.formats.parquet.reader import ParquetReader
from silvic_ray.sources.pieces import InputFile, Piece
from silvic_ray.storage import read_ahead
from silvic_ray.storage.read_ahead import Wanted
from silvic_ray.storage.remote_file import RemoteFile

DATA = np.random.default_rng(0).bytes(100_000)


class Store:
    def __init__(self, data):
        self.data, self.requests = data, []

    def read_range(self, path, info, start, end):
        self.requests.append((start, end))
        return self.data[start:end]

    def open(self, tail=0):
        return RemoteFile(self, "", {"size": len(self.data)}, self.data[len(self.data) - tail :])


@pytest.fixture
def small_limits(monkeypatch):
    for name, size in (("_REQUEST_BYTES", 1000), ("_MOST_GAP_BYTES", 100)):
        monkeypatch.setattr(read_ahead, name, size)
    monkeypatch.setattr(read_ahead, "_MOST_HELD_BYTES", 5000)


@pytest.mark.parametrize("seed", range(5))
def test_any_reads_of_any_plan_give_the_files_bytes(small_limits, seed):
    rng, file = np.random.default_rng(seed), Store(DATA).open(tail=3000)
    starts = rng.integers(-500, len(DATA) + 500, 60).tolist()
    ranges = [Wanted(at, at + int(rng.integers(-5, 4000)), at % 3) for at in starts]
    with file.reading_ahead(ranges):
        for start in np.abs(rng.choice(starts, 300) + rng.choice([0, 1, 900], 300)).tolist():
            size = int(rng.integers(3000))
            file.seek(start)
            assert file.read(size) == DATA[start : start + size]


def test_ranges_read_side_by_side_are_fetched_once_and_not_far_ahead(small_limits):
    store = Store(DATA)
    file = store.open()
    with file.reading_ahead([Wanted(0, 50_000, 0), Wanted(50_000, 100_000, 0)]):
        for done in range(0, 50_000, 250):
            for start in (done, 50_000 + done):
                file.seek(start)
                assert file.read(250) == DATA[start : start + 250]
            assert 1000 * len(store.requests) <= 2 * done + 7000
    assert sorted(store.requests) == [(at, at + 1000) for at in range(0, 100_000, 1000)]


def test_every_other_column_of_short_row_groups_takes_few_requests():
    rng, sink = np.random.default_rng(0), io.BytesIO()
    table = pa.table({f"x{number}": rng.random(20_000) for number in range(40)})
    pq.write_table(table, sink, row_group_size=1000)
    store, names = Store(sink.getvalue()), table.column_names[::2]
    reader = ParquetReader(store.open(tail=1 << 19))
    tables = reader.tables(names, Piece(InputFile("", len(store.data), "")), 4096)
    assert pa.concat_tables(some for _, some in tables).equals(table.select(names))
    assert len(store.requests) == 4


def test_a_request_that_fails_ahead_of_time_fails_its_read():
    def refuse(*_):
        raise RunError("denied")

    store = Store(DATA)
    store.read_range = refuse
    file = store.open()
    with file.reading_ahead([Wanted(0, 10, 0)]), pytest.raises(RunError, match="denied"):
        file.read(5)
    assert isinstance(file.failure, RunError)
