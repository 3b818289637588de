"""The Parquet reader gives every row of a sound file as its writer meant it."""

import base64
import io
import json
from datetime import timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest

from silvic_ray import InputError
from silvic_ray.columns.kept import portable
from silvic_ray.sources.formats.parquet.reader import ParquetReader
from silvic_ray.sources.pieces import Extent, InputFile, Piece

FILE = InputFile("a", 1000, "")
LARGE_FILE = InputFile("a", 10**8, "")


def written(columns, marks=None, **options):
    table, sink = pa.table(columns), io.BytesIO()
    row_group_size = options.pop("row_group_size", None)
    with pq.ParquetWriter(sink, table.schema, **options) as writer:
        writer.write_table(table, row_group_size)
        writer.add_key_value_metadata(marks or {})
    return sink.getvalue()


def by_duckdb(tmp_path, columns):
    duckdb.sql(f"copy (select 7 id, {columns}) to '{tmp_path}/duck.parquet'")
    return (tmp_path / "duck.parquet").read_bytes()


def edited(data, old, new):
    """Replace Thrift bytes that occur once in the footer."""
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    assert data[start:].count(old) == 1
    footer = data[start:-8].replace(old, new)
    return data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def spark_marks(version="3.5.0", **marks):
    return {f"org.apache.spark.{key}": text for key, text in (marks | {"version": version}).items()}


def opened(data):
    return ParquetReader(pa.BufferReader(data))


def read(data, *names):
    tables = opened(data).tables(names, Piece(FILE), 1000)
    return pa.concat_tables(table for _, table in tables)


def values(data, name="v"):
    return read(data, name)[name].to_pylist()


@pytest.mark.parametrize("count", [1, 2, 3, 9])
@pytest.mark.parametrize("file", [FILE, LARGE_FILE])
def test_pieces_tile_the_file(count, file):
    table, sink = pa.table({"v": range(10)}), io.BytesIO()
    with pq.ParquetWriter(sink, table.schema) as writer:
        for start, length in [(0, 0), (0, 4), (4, 0), (4, 1), (5, 5), (10, 0)]:
            writer.write_table(table.slice(start, length))
    end = 0
    for index in range(count):
        reader, piece = ParquetReader(sink), Piece(file, index, count)
        start = end
        for first_row, got in reader.tables(["v"], piece, 3):
            assert got["v"].to_pylist() == list(range(first_row, first_row + len(got)))
            assert first_row == end
            end += len(got)
        assert reader.extent(piece) == Extent(start, end - start, end == 10)
    assert end == reader.rows == reader.estimate_rows() == 10


@pytest.mark.parametrize("as_integers", [False, True])
def test_decimals_read_as_bare_digits_keep_their_values(as_integers):
    rng, columns = np.random.default_rng(0), {}
    for digits in range(1, 21):
        most = 10**digits - 1
        some = [most, -most, 0, -1, *rng.integers(-(10 ** min(digits, 18)) + 1, 1, 20).tolist()]
        cells = [None, *(Decimal(f"{number}e-{digits // 2}") for number in some)]
        columns["a" * digits] = pa.array(cells * 500, pa.decimal128(digits, digits // 2))
    columns |= {"kept": columns["aaa"], "nested": [{"a": Decimal("1.5")}] * 12_500}
    data = written(columns, store_decimal_as_integer=as_integers)
    del columns["a"]  # `nested` also has a field "a". This column is read separately below.
    tables = ParquetReader(pa.BufferReader(data), ["kept"]).tables(list(columns), Piece(FILE), 5001)
    got = pa.concat_tables(table for _, table in tables)
    assert [t.bit_width for t in got.schema.types[:-1]] == 17 * [64] + 3 * [128]
    assert got.cast(pa.schema(pa.table(columns).schema)).equals(pa.table(columns))
    assert values(data, "a")[:5] == [None, 9, -9, 0, -1]


def test_a_piece_is_not_held_whole(tmp_path):
    numbers = np.random.default_rng(0).random(4_000_000)
    pq.write_table(pa.table({"v": numbers}), tmp_path / "a", 100_000, use_dictionary=False)
    before = pa.total_allocated_bytes()
    tables = ParquetReader(pa.OSFile(str(tmp_path / "a"))).tables(["v"], Piece(LARGE_FILE), 50_000)
    assert max(pa.total_allocated_bytes() for _ in tables) - before < numbers.nbytes / 3


def test_a_name_with_a_dot_is_not_a_nested_field():
    data = written({"a": [{"b": 1, "c": 2}], "a.b": [3], "ab": [4], "a.b.c": [5]})
    assert read(data, "a.b").to_pylist() == [{"a.b": 3}]
    got = read(data, "ab", "a.b.c", "a")
    assert list(got.to_pylist()[0].items()) == [("ab", 4), ("a.b.c", 5), ("a", {"b": 1, "c": 2})]


def with_total(total):
    """A file of 50 rows whose footer claims `total` rows.

    In Thrift the total comes just before the list of row groups.
    """
    return edited(written({"v": range(50)}), b"\x16\x64\x19\x1c", b"\x16%c\x19\x1c" % (2 * total))


@pytest.mark.parametrize("total", [0, 49])
def test_a_total_that_is_too_low_loses_no_row(total):
    assert opened(with_total(total)).rows == 50
    assert values(with_total(total)) == list(range(50))


def test_a_total_that_is_too_high_is_damage():
    with pytest.raises(pa.ArrowInvalid, match="counts 51 rows, but its row groups hold 50"):
        opened(with_total(51))


def test_enum_and_json_are_text_and_binary_is_not(tmp_path):
    data = by_duckdb(tmp_path, "{'raw': 'r'::blob, 'kind': 'gold'::blob} v, ['{}'::json] doc")
    data = edited(data, b"\x18\x04kind", b"\x18\x04kind\x25\x08")  # The converted type ENUM.
    got = read(data, "v", "doc")
    assert got.to_pylist() == [{"v": {"raw": b"r", "kind": "gold"}, "doc": ["{}"]}]
    assert got.schema == opened(data).schema.remove(0)
    assert got["doc"].type == pa.list_(pa.string())


def test_a_map_with_optional_keys_stops_only_a_job_that_wants_it(tmp_path):
    data = by_duckdb(tmp_path, "null::map(varchar, int) tags, map {1: [2]} v, 8 z")
    data = edited(data, b"\x0c\x25\x00\x18\x03key", b"\x0c\x25\x02\x18\x03key")
    assert read(data, "z", "v", "id").to_pylist() == [{"z": 8, "v": [(1, [2])], "id": 7}]
    with pytest.raises(InputError, match="column 'tags' holds a map with optional keys"):
        values(data, "tags")


@pytest.mark.parametrize("wide", [pl.lit(5, pl.Int128), pl.concat_list(pl.lit(5, pl.UInt128))])
def test_128_bit_integers_stop_only_a_job_that_wants_them(wide):
    sink = io.BytesIO()
    pl.select(wide=wide, v=timedelta(days=1)).write_parquet(sink)
    assert values(sink.getvalue()) == [timedelta(days=1)]
    with pytest.raises(InputError, match="column 'wide' holds 128-bit integers"):
        values(sink.getvalue(), "wide")


def test_a_decimal_too_wide_for_arrow_stops_only_a_job_that_wants_it():
    data = written({"wide": [b"1"], "v": [1]}, store_schema=False)
    # Mark the column as a decimal of 99 digits.
    data = edited(data, b"\x02\x18\x04wide", b"\x02\x18\x04wide\x25\x0a\x15\0\x15\xc6\x01")
    assert values(data) == [1]
    with pytest.raises(InputError, match="column 'wide' holds decimals of over 76 digits"):
        values(data, "wide")


def test_a_name_that_looks_like_a_type_is_only_a_name():
    columns = {"gap (Interval)": [1.5], "size (JSON)": [2]}
    assert read(written(columns), *columns).to_pydict() == columns


@pytest.mark.parametrize("stored", [b"", b"not base64!", base64.b64encode(b"\xff" * 4 + b"x" * 40)])
def test_a_broken_stored_schema_is_passed_over(stored):
    assert values(written({"v": [1]}, {"ARROW:schema": stored}, store_schema=False)) == [1]


def test_a_broken_extension_type_is_read_as_its_storage():
    label = {"ARROW:extension:name": "arrow.fixed_shape_tensor", "ARROW:extension:metadata": "?"}
    schema = pa.schema([pa.field("odd", pa.int64(), metadata=label), ("v", pa.duration("s"))])
    stored = {"ARROW:schema": base64.b64encode(schema.serialize())}
    data = written({"odd": [1], "v": [2]}, stored, store_schema=False)
    assert read(data, "odd", "v").to_pylist() == [{"odd": 1, "v": timedelta(seconds=2)}]


@pytest.mark.parametrize(
    ("column", "content"),
    [
        ("[interval 1 month]", "Parquet intervals"),
        ("1::variant", "variants"),
        ("'POINT(1 2)'::geometry", "geometries"),
    ],
)
def test_a_type_that_would_come_out_as_bare_bytes_is_named(tmp_path, column, content):
    path = tmp_path / "a.parquet"
    duckdb.sql(f"copy (select {column} v, 7 id) to '{path}' (geoparquet_version 'none')")
    assert values(path.read_bytes(), "id") == [7]
    with pytest.raises(InputError, match=f"column 'v' holds {content}"):
        values(path.read_bytes())
    with pytest.raises(InputError, match=f"column 'v' holds {content}"):
        portable(pa.Table.from_batches([], opened(path.read_bytes()).schema))


def test_a_number_or_time_that_would_lose_its_meaning_is_read_but_not_kept(tmp_path):
    fields = [{"name": "v", "type": "interval year to month"}]
    marks = spark_marks(**{"sql.parquet.row.metadata": json.dumps({"fields": fields})})
    months = read(written({"v": [14]}, marks), "v")
    assert months["v"].to_pylist() == [14]
    with pytest.raises(InputError, match="'v' holds Spark intervals"):
        portable(months)
    with pytest.raises(InputError, match="'v' holds times of day with a time zone"):
        portable(read(by_duckdb(tmp_path, "timetz '10:00:00+02' v"), "v"))


def test_an_unsupported_codec_is_named_with_its_column():
    data = edited(written({"id": [7], "v": [1]}), b"\x18\x01v\x15\x02", b"\x18\x01v\x15\x06")  # LZO
    assert values(data, "id") == [7]
    with pytest.raises(InputError, match=r"(?i)column 'v' uses .*lzo"):
        read(data, "id", "v")


class ClearKeys(encryption.KmsClient):
    def wrap_key(self, key, _):
        return base64.b64encode(key)


def encrypted(plaintext_footer):
    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["v"]}, plaintext_footer=plaintext_footer
    )
    properties = encryption.CryptoFactory(lambda _: ClearKeys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    return written({"id": [7], "v": [1]}, encryption_properties=properties)


def test_encryption_is_not_called_damage():
    with pytest.raises(InputError, match="the file is encrypted"):
        opened(encrypted(plaintext_footer=False))
    assert values(encrypted(plaintext_footer=True), "id") == [7]
    with pytest.raises(InputError, match="column 'v' is encrypted"):
        read(encrypted(plaintext_footer=True), "id", "v")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-60] + b"\xff" * 52 + data[-8:],
        lambda data: data.replace(b"needle", b"noodle", 1),
    ],
)
def test_damage_is_called_damage(damage):
    options = {"compression": "none", "write_page_checksum": True, "store_schema": False}
    with pytest.raises(pa.ArrowInvalid):
        values(damage(written({"v": ["needle"]}, **options)))


def indexed(index):
    return pa.Table.from_pandas(pd.DataFrame({"v": range(len(index))}, index))


def test_a_range_index_is_a_column_in_every_piece():
    data = written(indexed(pd.RangeIndex(50, 20, -3, name="customer")), row_group_size=3)
    reader = opened(data)
    assert reader.schema.names == ["v", "customer"]
    pieces = (reader.tables(["customer", "v"], Piece(FILE, i, 3), 2) for i in range(3))
    got = pa.concat_tables(table for piece in pieces for _, table in piece)
    assert got.to_pydict() == {"customer": list(range(50, 20, -3)), "v": list(range(10))}
    assert values(data, "customer") == list(range(50, 20, -3))


@pytest.mark.parametrize(
    "table",
    [
        indexed(pd.RangeIndex(5, 9, name="customer")).slice(1),
        indexed(pd.RangeIndex(5, 9)),
        indexed(pd.RangeIndex(5, 9, name="v")),
    ],
    ids=["filtered", "unnamed", "also a column"],
)
def test_a_range_index_that_names_no_rows_is_left_out(table):
    assert opened(written(table)).schema.names == ["v"]


@pytest.mark.parametrize("text", [b"{", b"[]", b"\xff", b'{"columns": [{}]}', b'{"columns": 1}'])
def test_broken_pandas_metadata_is_dropped(text):
    data = written(pa.table({"v": [1]}, metadata={"pandas": text}))
    assert opened(data).schema.pandas_metadata is None
    assert values(data) == [1]


def test_sound_pandas_metadata_stays():
    frame = pd.DataFrame({"v": pd.Categorical([1, 2])}, pd.RangeIndex(2, name="id"))
    frame.attrs["fill"] = float("nan")
    schema = opened(written(pa.Table.from_pandas(frame))).schema
    assert schema.names == ["v", "id"]
    assert schema.pandas_metadata["columns"][0]["pandas_type"] == "categorical"
