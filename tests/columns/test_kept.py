"""Kept columns come out with their values, in types that others read, or the job is refused."""

import io
import uuid
from datetime import date, datetime, time
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from silvic_ray import InputError
from silvic_ray.columns.kept import KeptTypes, common_schema, conform, portable, unportable
from silvic_ray.sinks.parquet import decode_part, encode_part
from silvic_ray.sources.decoding import take_rows
from tests.nights import Night, make_rows


def column(value, data_type=None):
    return pa.array([value, None, value], data_type)


def table_of(*chunks):
    return pa.table({"v": pa.chunked_array(chunks)})


def in_list(array):
    return pa.ListArray.from_arrays([0, 2, 2, 3], array, mask=pa.array([False, True, False]))


NESTINGS = {
    "flat": lambda array: array,
    "list": in_list,
    "struct": lambda array: pa.StructArray.from_arrays([array], ["inner"]),
    "map": lambda array: pa.MapArray.from_arrays([0, 1, 2, 3], list("abc"), array),
}
NANOS, MICROS = pa.timestamp("ns"), pa.timestamp("us")
# A column, the type that it is written in, and words of its warning.
WRITTEN_TYPES = [
    (column(2**64 - 1, pa.uint64()), pa.uint64(), ""),
    (column(np.float16(1.5), pa.float16()), pa.float32(), ""),
    (pa.nulls(3), pa.null(), ""),
    (column(1000, NANOS), MICROS, ""),
    (column(1001, NANOS), NANOS, "Spark cannot"),
    (column(1, pa.timestamp("s", "Asia/Tokyo")), pa.timestamp("ms", "Asia/Tokyo"), ""),
    (column(86_400_000, pa.date64()), pa.date32(), ""),
    (column(time(1, 2, 3), pa.time32("s")), pa.time64("us"), "Spark cannot"),
    (column(1000, pa.time64("ns")), pa.time64("us"), "Spark cannot"),
    (column(5, pa.duration("ms")), pa.duration("ms"), "bare integers"),
    (column(Decimal("1.5"), pa.decimal32(5, 2)), pa.decimal128(5, 2), ""),
    (column(Decimal("1500"), pa.decimal128(5, -2)), pa.decimal128(7, 0), ""),
    (column(Decimal("1.5"), pa.decimal256(50, 2)), pa.decimal128(38, 2), ""),
    (column(Decimal("1" * 45), pa.decimal256(50, 2)), pa.decimal256(50, 2), "DuckDB rounds"),
    (column("x", pa.string_view()), pa.large_string(), ""),
    (column(b"", pa.binary(0)), pa.binary(), ""),
    (column(uuid.UUID(int=7).bytes, pa.uuid()), pa.uuid(), "Spark cannot"),
    (column("{}", pa.json_()), pa.string(), ""),
    (column("x").dictionary_encode(), pa.string(), ""),
    (pa.DictionaryArray.from_arrays(column(0), pa.array([[1]])), pa.list_(pa.int64()), ""),
    (pc.run_end_encode(column(4)), pa.int64(), ""),
    (column(["x"], pa.list_view(pa.string_view())), pa.large_list(pa.large_string()), ""),
    (column([1, 2], pa.list_(pa.int8(), 2)), pa.list_(pa.int8()), ""),
    (column({"a": 1, "A": 2}), pa.struct({"a": pa.int64(), "A": pa.int64()}), "Spark cannot"),
]


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize(
    ("array", "written_type", "warning"), WRITTEN_TYPES, ids=[str(t[0].type) for t in WRITTEN_TYPES]
)
def test_a_value_comes_out_as_it_went_in(tmp_path, nest, array, written_type, warning):
    given = table_of(nest(array), nest(array).slice(1))
    kept = portable(given)
    data = encode_part(kept, ())
    got = decode_part(data)["v"]
    assert got.type == kept["v"].type == nest(pa.nulls(3, written_type)).type
    assert got.to_pylist() == given["v"].to_pylist()
    assert take_rows(given, np.array([4, 0, 1]))["v"].cast(got.type) == got.take([4, 0, 1])
    assert [warning in sentence for sentence in unportable(kept.schema)] == [True] * bool(warning)
    assert portable(pa.Table.from_batches([], given.schema)).column_names == ["v"]
    (tmp_path / "a.parquet").write_bytes(data)
    counted = duckdb.sql(f"select count(v::text) from '{tmp_path}/a.parquet'").fetchall()
    assert counted == [(len(got) - got.null_count,)]
    if (written_type, nest) != (pa.uuid(), in_list):
        assert len(pd.read_parquet(io.BytesIO(data))) == 5
    if "DuckDB rounds" not in warning:
        assert len(pl.read_parquet(data)) == 5


def test_a_date_with_a_time_of_day_keeps_it():
    stored = pa.array([86_400_001]).view(pa.date64())
    assert portable(table_of(stored))["v"].to_pylist() == [datetime(1970, 1, 2, 0, 0, 0, 1000)]


def test_values_outside_a_slice_do_not_decide_its_type():
    times = pa.array([[1], [1000], [1]], pa.list_(NANOS))
    assert portable(table_of(times.slice(1, 1)))["v"].type == pa.list_(MICROS)


def test_pandas_reads_back_its_periods_and_intervals():
    months = pd.period_range("2020-01", periods=2, freq="M")
    frame = pd.DataFrame({"month": months, "band": pd.interval_range(0, 2, closed="left")})
    kept = portable(pa.Table.from_pandas(frame))
    pd.testing.assert_frame_equal(pd.read_parquet(io.BytesIO(encode_part(kept, ()))), frame)
    assert (
        "pandas.period values, which Spark and DuckDB read as int64" in unportable(kept.schema)[0]
    )
    days = portable(pa.Table.from_pandas(frame.assign(month=months.asfreq("D"))))
    with pytest.raises(InputError, match=r'"M".* in a and .*"D".* in b'):
        common_schema({KeptTypes.of(kept): "a", KeptTypes.of(days): "b"})


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize(
    "array",
    [
        column((1, 2, 3), pa.month_day_nano_interval()),
        column({}, pa.struct([])),
        pa.UnionArray.from_sparse(pa.array([0, 0, 0], pa.int8()), [column(1)]),
    ],
    ids=["interval", "struct", "union"],
)
def test_a_type_that_parquet_lacks_is_refused(array, nest):
    with pytest.raises(InputError, match=r"column 'v' is .* cannot be written"):
        portable(table_of(nest(array)))


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize("rows", [[], [299], [5, 200, 5, 0], list(range(299, 0, -2))])
def test_rows_are_taken_from_dictionaries_that_overflow_when_joined(nest, rows):
    codes = pa.array([0, 1, 2], pa.int8())
    levels = [pa.array([f"{chunk}-{code}" for code in range(3)]) for chunk in range(100)]
    table = table_of(*(nest(pa.DictionaryArray.from_arrays(codes, names)) for names in levels))
    got = take_rows(table.replace_schema_metadata({"a": "b"}), np.array(rows, np.int64))
    assert got["v"].to_pylist() == [table["v"][row].as_py() for row in rows]
    assert (got["v"].type, got.schema.metadata) == (nest(column("x")).type, None)


@pytest.mark.parametrize("data_type", [pa.string(), pa.string_view()])
def test_taking_rows_copies_no_whole_column(data_type):
    chunk = pa.array(map(str, range(100_000)), data_type)
    table, before = table_of(chunk, chunk), pa.default_memory_pool().total_bytes_allocated()
    got = take_rows(table, np.array([199_999, 3, 5, 7, 9]))
    assert pa.default_memory_pool().total_bytes_allocated() - before < 20_000
    assert got["v"].to_pylist() == ["99999", "3", "5", "7", "9"]


def joined(*arrays):
    tables = [portable(table_of(array)) for array in arrays]
    schema = common_schema({KeptTypes.of(t): f"{n}.parquet" for n, t in enumerate(tables)})
    return pa.concat_tables(conform(table, schema) for table in tables)["v"]


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize(
    ("first", "second", "widest"),
    [
        (column(-1, pa.int8()), column(255, pa.uint8()), pa.int16()),
        (column(-1), column(2**64 - 1, pa.uint64()), pa.decimal128(20, 0)),
        (column(2**24 + 1, pa.int32()), column(0.5, pa.float32()), pa.float64()),
        (column(Decimal("999.25")), column(2**63 - 1), pa.decimal128(21, 2)),
        (column(Decimal("9" * 38)), column(Decimal("0.5")), pa.decimal256(39, 1)),
        (column("a"), column("b", pa.large_string()), pa.large_string()),
        (column(1, pa.timestamp("ms")), column(1, NANOS), NANOS),
        (column(datetime(9999, 12, 31)), column(1000, NANOS), MICROS),
        (
            column(1, pa.timestamp("ms", "Asia/Tokyo")),
            column(1, pa.timestamp("us", "Europe/Oslo")),
            pa.timestamp("us", "UTC"),
        ),
        (column([]), column(["a"]), pa.list_(pa.string())),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_files_get_the_narrowest_type_that_holds_all(nest, first, second, widest):
    for arrays in ([nest(first), nest(second)], [nest(second), nest(first)]):
        got = joined(*arrays)
        assert got.type == nest(pa.nulls(3, widest)).type
        assert got.to_pylist() == arrays[0].to_pylist() + arrays[1].to_pylist()


def test_a_date_is_midnight_and_a_field_that_a_file_lacks_is_null():
    got = joined(pa.array([{"a": date(2025, 1, 1)}]), pa.array([{"b": 2, "a": datetime.min}]))
    assert got.to_pylist() == [{"a": datetime(2025, 1, 1), "b": None}, {"a": datetime.min, "b": 2}]


@pytest.mark.parametrize("empty_type", [pa.float64(), pa.null(), pa.list_(MICROS)])
@pytest.mark.parametrize("value", ["a", 2**60 + 1, {"a": [1]}])
def test_a_wholly_empty_column_never_clashes(empty_type, value):
    got = joined(pa.nulls(1, empty_type), pa.array([value]))
    assert (got.type, got.to_pylist()) == (pa.array([value]).type, [None, value])
    assert joined(pa.nulls(1, empty_type), pa.nulls(1, pa.string())).null_count == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (column(1), column("a")),
        (column(1), column(True)),
        (column(Decimal("1.5")), column(1.5)),
        (column(1, MICROS), column(1, pa.timestamp("us", "UTC"))),
    ],
)
def test_a_clash_names_the_column_and_both_files_and_types(first, second):
    with pytest.raises(InputError) as raised:
        joined(pa.nulls(1), first, second)
    assert (
        f"'v' is {first.type} in 1.parquet and {second.type} in 2.parquet, and no one type holds"
        in str(raised.value)
    )


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize(
    ("array", "data_type"),
    [
        (column(2**53 + 1), pa.float64()),
        (column(datetime(9999, 12, 31)), NANOS),
        (column(date(9999, 12, 31)), NANOS),
        (column(0.1), pa.float32()),
        (column(Decimal(10**18 + 1)), pa.float64()),
    ],
)
def test_a_value_that_does_not_fit_is_refused(nest, array, data_type):
    with pytest.raises(InputError, match=r"column 'v' .* no one type holds"):
        conform(table_of(nest(array)), table_of(nest(pa.nulls(3, data_type))).schema)


def test_a_part_spends_no_effort_on_scores_or_distinct_text():
    rows = range(3000)
    table = pa.table(
        {
            "source_file": pa.array(["a"] * len(rows)).dictionary_encode(),
            "id": [f"id-{row}" for row in rows],
            "tags": [["a"]] * len(rows),
            "row": rows,
            "score": pa.array([[0.5, 0.25]] * len(rows), pa.list_(pa.float32(), 2)),
        }
    )
    data = encode_part(table, ["score"])
    chunks = pq.read_metadata(io.BytesIO(data)).row_group(0).to_dict()["columns"]
    assert [chunk["compression"] for chunk in chunks] == ["SNAPPY"] * 3 + ["UNCOMPRESSED"] * 2
    assert [chunk["has_dictionary_page"] for chunk in chunks] == [True] + [False] * 4
    assert {name for c in chunks for name in c["encodings"]} == {"PLAIN", "RLE", "RLE_DICTIONARY"}
    assert pl.read_parquet(data)["row"].to_list() == list(rows)
    assert decode_part(data) == table.set_column(0, "source_file", [["a"] * len(rows)])
    with pytest.raises(OSError, match="checksum"):
        decode_part(data.replace(np.float32([0.5, 0.25] * 9).tobytes(), bytes(72), 1))


@pytest.mark.parametrize("shard_mb", [0.001, 8])
@pytest.mark.parametrize("large", [Decimal(10**18 + 1), 10**18 + 1])
def test_a_job_never_rounds_an_id_to_fit_another_files_floats(tmp_path, large, shard_mb):
    night = Night(tmp_path, files=0)
    for name, value in (("a", large), ("b", 0.5)):
        night.put(f"{name}.parquet", make_rows(1).append_column("key", pa.array([value])))
    with pytest.raises(InputError, match="no one type holds"):
        night.run(keep="key", shard_mb=shard_mb)
    assert not (night.output / "_SUCCESS").info()


def test_a_job_on_an_arrow_file_as_polars_writes_it(tmp_path):
    night = Night(tmp_path, files=0)
    kept = pl.DataFrame(
        {
            "level": pl.Series(["x", None, "y"], dtype=pl.Categorical),
            "tags": [["a", "b"], None, []],
            "levels": pl.Series([["a"], ["b", "a"], None], dtype=pl.List(pl.Categorical)),
            "place": [{"city": "Oslo"}, None, {"city": None}],
        }
    )
    (tmp_path / "in").mkdir()
    pl.from_arrow(make_rows(3)).hstack(kept).write_ipc(tmp_path / "in" / "a.arrow")
    night.run(keep=kept.columns)
    assert night.read().select(kept.columns).to_pylist() == kept.to_dicts()
