"""Formats, partitions and mixed shards, scored as whole jobs."""

import uuid

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from silvic_ray import InputError
from silvic_ray.columns.binding import bind
from silvic_ray.model import load_forest
from silvic_ray.sources.formats.detect import can_split
from silvic_ray.storage import Location
from tests.forests import assert_same_bits
from tests.people import assert_scores, encoded, model, people, put, read_batches, score

KINDS = ["parquet", "arrow", "feather", "arrows", "csv", "tsv", "csv.gz", "tsv.bz2", "csv.zst"]


@pytest.mark.parametrize("name", ["{0}.{1}", "{0}"])
@pytest.mark.parametrize("remote", [False, True])
def test_every_format_gives_the_same_bits(tmp_path, name, remote):
    rows = people()
    source = f"memory://{uuid.uuid4()}" if remote else tmp_path / "in"
    for number, kind in enumerate(KINDS):
        with fsspec.open(f"{source}/{name.format(number, kind)}", "wb") as file:
            file.write(encoded(kind, rows))
    got = score(source, tmp_path / "out")
    assert_scores(got, pd.concat([rows] * len(KINDS)))
    scores = got["score"].to_numpy().reshape(len(KINDS), -1)
    assert_same_bits(scores, np.tile(scores[0], (len(KINDS), 1)))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.parquet.gz", "parquet"), ("a.arrow", "arrows"), ("a.csv.gz", "csv"), ("a.CSV", "tsv")],
)
def test_a_loosely_named_file_is_read(tmp_path, name, kind):
    assert_scores(score(put(tmp_path / name, encoded(kind, people())), tmp_path / "out"), people())


@pytest.mark.parametrize("kind", ["parquet", "feather", "arrows", "csv"])
def test_each_row_of_a_split_file_is_scored_once_under_its_number(tmp_path, kind):
    source = put(tmp_path / "rows", encoded(kind, people()))
    got = score(source, tmp_path / "out", keep=[], shard_mb=max(source.stat().st_size / 3e6, 1e-3))
    assert got["source_row"].to_pylist() == list(range(60))
    assert_scores(got.append_column("id", pa.array(people()["id"])), people())
    parts = len(list((tmp_path / "out").glob("*.parquet")))
    assert (parts > 1) == (kind in ("parquet", "feather"))


def test_readers_of_one_file_in_memory_keep_their_own_positions():
    place = Location.parse(f"memory://{uuid.uuid4()}/a.parquet")
    place.write(encoded("parquet", people()))
    binding = bind(load_forest(model()), pa.Schema.from_pandas(people()))
    shared = place.store.fs.open(place.path)
    assert sum(batch.rows for batch in read_batches(place, binding)) == 60
    assert shared.tell() == 0


def test_only_files_with_an_index_are_planned_in_pieces():
    assert all(map(can_split, ["/a.parquet", "s3://b/000000_0", "/a.feather"]))
    assert not any(map(can_split, ["/a.csv", "/a.TSV.gz", "/a.arrows", "s3://b/a.feather"]))


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrows", "csv.gz", "tsv.bz2", "csv.zst"])
def test_a_file_that_is_cut_off_is_named(tmp_path, kind):
    # The last 8 bytes hold no rows, so only the format's own ending can tell.
    source = put(tmp_path / f"cut.{kind}", encoded(kind, people())[:-8])
    with pytest.raises(InputError, match=f"cut.{kind}: the file is corrupt"):
        score(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.arrows", encoded("arrows", people()) * 2, "more follows the end"),
        ("a.csv.gz", b"", "no bytes"),
        ("a.csv", b"PK\3\4\0\0 a workbook", "not Parquet, Arrow, or a CSV"),
        ("notes.txt", b"Exported on Monday\n", "not Parquet, Arrow, or a CSV"),
        ("headerless.csv", b"001,30,1.5,true,NA\n", "seems to have no header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_one_table_is_named(tmp_path, name, data, message):
    put(tmp_path / "in/good.csv", encoded("csv", people()))
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        score(put(tmp_path / "in" / name, data).parent, tmp_path / "out")


def test_empty_shards_are_fine_unless_all_are_empty(tmp_path):
    for kind in KINDS:
        put(tmp_path / f"in/empty.{kind}", encoded(kind, people()[:0]))
    put(tmp_path / "in/nothing.csv", b"")
    put(tmp_path / "in/unended.csv", "id,age")
    with pytest.raises(InputError, match="no rows"):
        score(tmp_path / "in", tmp_path / "out")
    put(tmp_path / "in/one.csv", encoded("csv", people(1)))
    assert_scores(score(tmp_path / "in", tmp_path / "out"), people(1))


def test_shards_may_differ_in_column_order_and_numeric_type(tmp_path):
    rows = people()
    put(tmp_path / "in/a.parquet", encoded("parquet", rows.astype({"age": "int8"})))
    put(tmp_path / "in/b.arrow", encoded("arrow", rows.astype({"age": "float32"}).iloc[:, ::-1]))
    got = score(tmp_path / "in", tmp_path / "out", keep=["id", "age"], shard_mb=0.006)
    assert_scores(got, pd.concat([rows, rows]))
    schemas = [pq.read_schema(part) for part in (tmp_path / "out").glob("*.parquet")]
    assert len(schemas) > 1
    assert {schema.field("age").type for schema in schemas} == {pa.float32()}


def test_partition_keys_are_features_and_kept_columns(tmp_path):
    rows = people(12).assign(age=[7.0, -2.5, np.nan] * 4)
    rows.loc[0, "city"] = np.nan
    keys = ["age", "member", "city"]
    pq.write_to_dataset(pa.Table.from_pandas(rows), tmp_path / "in/day=01", partition_cols=keys)
    got = score(tmp_path / "in/day=01", tmp_path / "out", keep=["id", "day", "age", "city"])
    got = got.sort_by("id")
    assert_scores(got, rows)
    assert got["day"].to_pylist() == ["01"] * 12
    assert got["age"].to_pylist() == ["7", "-2.5", None] * 4
    assert got["city"].to_pylist() == [None, *rows["city"][1:]]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
@pytest.mark.parametrize("spelled", [str.lower, str.upper])
def test_a_column_wins_over_a_key_of_its_name(tmp_path, kind, spelled):
    put(tmp_path / f"in/age=5/id=x/a.{kind}", encoded(kind, people().rename(columns=spelled)))
    assert_scores(score(tmp_path / "in", tmp_path / "out"), people())


def test_a_job_can_name_both_a_key_and_a_column_that_differ_in_case(tmp_path):
    put(tmp_path / "in/day=01/a.parquet", encoded("parquet", people(1).assign(Day="Monday")))
    got = score(tmp_path / "in", tmp_path / "out", keep=["Day", "day"])
    assert got.select(["Day", "day"]).to_pylist() == [{"Day": "Monday", "day": "01"}]


def test_a_key_that_is_no_number_makes_bad_rows(tmp_path):
    for age, rows in [("3", people()), ("old", people(2))]:
        put(tmp_path / f"in/age={age}/a.csv", encoded("csv", rows.drop(columns="age")))
    with pytest.raises(InputError, match=r"age=old/a.csv, row 0: column 'age' holds 'old'"):
        score(tmp_path / "in", tmp_path / "out")
    assert_scores(score(tmp_path / "in", tmp_path / "out", max_bad_rows=2), people().assign(age=3))


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrows", "csv"])
def test_names_in_another_case_match_where_only_one_column_fits(tmp_path, kind):
    source = put(tmp_path / f"a.{kind}", encoded(kind, people().rename(columns=str.upper)))
    assert_scores(score(source, tmp_path / "out"), people())
    twice = people().rename(columns={"age": "Age"}).assign(AGE=1)
    with pytest.raises(InputError, match=r"\['Age', 'AGE'\] all match the feature 'age'"):
        score(put(source, encoded(kind, twice)), tmp_path / "other")


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrows"])
@pytest.mark.parametrize("rows_in_it", [5, 500])
@pytest.mark.parametrize(
    ("column", "empty"),
    [
        ("city", pa.scalar(None, pa.float64())),
        ("city", pa.scalar(np.nan)),
        ("age", pa.scalar(None, pa.string())),
        ("age", pa.scalar(None, pa.timestamp("us"))),
    ],
    ids=str,
)
def test_a_wholly_empty_column_may_have_any_type(tmp_path, kind, rows_in_it, column, empty):
    odd = people(rows_in_it)
    blank = pd.Series(pa.repeat(empty, rows_in_it), dtype=pd.ArrowDtype(empty.type))
    put(tmp_path / f"in/a.{kind}", encoded(kind, odd.assign(**{column: blank})))
    put(tmp_path / f"in/b.{kind}", encoded(kind, people()))
    odd[column] = odd[column].where(np.zeros(rows_in_it, bool))
    assert_scores(score(tmp_path / "in", tmp_path / "out"), pd.concat([odd, people()]))


def test_one_value_of_the_wrong_type_is_refused_by_file_and_column(tmp_path):
    put(tmp_path / "in/a.parquet", encoded("parquet", people().assign(age=[None] * 59 + ["old"])))
    put(tmp_path / "in/b.parquet", encoded("parquet", people(100)))
    with pytest.raises(InputError, match=r"a\.parquet: column 'age' is \w*string"):
        score(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("data_type", [pa.binary(), pa.dictionary(pa.int32(), pa.binary())])
def test_text_that_is_not_marked_as_text(tmp_path, data_type):
    table = pa.table(people())
    cities = table["city"].cast(pa.string()).cast(pa.binary()).cast(data_type)
    pq.write_table(table.set_column(4, "city", cities), tmp_path / "a.parquet")
    assert_scores(score(tmp_path / "a.parquet", tmp_path / "out"), people())


def test_dictionaries_that_overflow_their_index_when_joined(tmp_path):
    """Small files share a batch, and each has a hundred cities of its own in an int8."""
    parts = [people(100).assign(city=[f"{k}-{row}" for row in range(100)]) for k in range(4)]
    for k, rows in enumerate(parts):
        put(tmp_path / f"in/{k}.parquet", encoded("parquet", rows.astype({"city": "category"})))
    got, rows = score(tmp_path / "in", tmp_path / "out", keep="id,city"), pd.concat(parts)
    assert got["city"].to_pylist() == list(rows["city"])
    assert_scores(got, rows.astype({"city": "category"}))
