"""Inputs and models that are stored with a Content-Encoding header."""

import gzip
import io
import tracemalloc
import zlib

import pyarrow.parquet as pq
import pytest
from pyarrow import csv, feather

from silvic_ray import InputError
from silvic_ray.storage import version_of
from tests.nights import MODEL, Night, make_rows


def put(place, data, encoding="gzip"):
    if "s3" in place.store.fs.protocol:
        header = {"ContentEncoding": encoding}
    elif "gs" in place.store.fs.protocol:
        header = {"fixed_key_metadata": {"content_encoding": encoding}}
    else:
        header = {"content_settings": {"content_encoding": encoding}}
    place.store.fs.pipe_file(place.path, data, **header)


def add(night, name, write, pack, rows=300):
    table = night.tables[name] = make_rows(rows, 10_000 * len(night.tables))
    write(table, sink := io.BytesIO())
    put(night.input / name, pack(sink.getvalue()))


def add_every_format(night, pack):
    add(night, "a.csv", csv.write_csv, pack, rows=2000)
    add(night, "b.csv.gz", csv.write_csv, lambda data: pack(gzip.compress(data)))
    add(night, "c.parquet", pq.write_table, pack)
    add(night, "d.arrow", feather.write_feather, pack)
    put(night.root / "model.txt", pack(MODEL.read_bytes()))


def assert_each_row_once(night):
    _, raw = night.expected()
    assert night.read()["raw_score"].to_pylist() == raw[:, 0].tolist()


@pytest.mark.parametrize(
    ("folder", "pack"),
    [
        *((store, gzip.compress) for store in ("gcs", "azure")),
        *((store, bytes) for store in ("gcs", "azure", "s3")),
    ],
    indirect=["folder"],
)
def test_every_format_is_scored_whether_or_not_it_is_really_gzip(folder, pack, monkeypatch):
    monkeypatch.setattr("silvic_ray.sources.formats.base._REQUEST_BYTES", 50_000)
    night = Night(str(folder), files=0)
    add_every_format(night, pack)
    night.run(model=str(folder / "model.txt"), keep=None)
    assert_each_row_once(night)


def test_s3_scores_a_csv_and_refuses_the_rest_with_the_cause(s3):
    night = Night(s3.bucket(), files=0)
    add_every_format(night, gzip.compress)
    for name in ("b.csv.gz", "c.parquet", "d.arrow"):
        with pytest.raises(InputError, match=f"{name}: .* packed with gzip"):
            night.run(input=str(night.input / name))
        night.drop(name)
    night.run(model=str(night.root / "model.txt"))
    assert_each_row_once(night)


def test_a_file_that_is_replaced_while_it_is_open_is_not_spliced(folder):
    put(folder / "a.csv", gzip.compress(b"old,row\n"))
    with (folder / "a.csv").open() as (file, version):
        assert version == version_of(folder.files()["a.csv"])
        put(folder / "a.csv", gzip.compress(b"new,row\n"))
        with pytest.raises(FileNotFoundError):
            file.read(4)


def test_unpacking_takes_little_memory(folder):
    put(folder / "a", gzip.compress(b"PAR1" + bytes(64 << 20), 1))
    tracemalloc.start()
    try:
        with (folder / "a").open() as (file, _):
            size, peak = file.seek(0, 2), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 4 + (64 << 20)
    assert peak < 20 << 20


@pytest.mark.parametrize(
    ("data", "encoding", "cause"),
    [
        (gzip.compress(b"PAR1" * 1000)[:-9], "gzip", "its gzip encoding is damaged"),
        (zlib.compress(b"PAR1"), "deflate", "has Content-Encoding deflate"),
    ],
    ids=["cut short", "deflate"],
)
def test_an_encoding_that_cannot_be_read_is_named(folder, data, encoding, cause):
    night = Night(str(folder), files=0)
    put(night.input / "a.parquet", data, encoding)
    with pytest.raises(InputError, match=rf"a\.parquet: .*{cause}"):
        night.run()


def test_a_server_that_unpacks_all_the_same_is_not_believed(gcs):
    night, gcs.always_unpacks = Night(gcs.root, files=0), True
    add(night, "a.csv", csv.write_csv, gzip.compress)
    with pytest.raises(InputError, match=r"a\.csv: GCS does not send this file as it is stored"):
        night.run()
