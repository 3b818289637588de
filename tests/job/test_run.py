"""A job from files to a committed folder, and the input that it refuses."""

import datetime as dt
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import silvic_ray
from silvic_ray import InputError
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from silvic_ray.worker import score
from tests.commandline import command
from tests.forests import SHAPES, assert_same_bits, random_forest
from tests.nights import MODEL, Night, make_rows, raw_scores


def test_every_reader_takes_the_folder_as_it_is(night):
    report = night.run()
    night.assert_exact()
    folder = str(night.output)
    assert report == night.json("_report.json")
    assert report["rows"] == len(pq.read_table(folder)) == len(pd.read_parquet(folder)) == 1200
    assert duckdb.sql(f"select count(*) from '{folder}/**/*.parquet'").fetchall() == [(1200,)]
    assert not Path(folder, "_staging").exists()


def test_rows_are_named_by_file_and_number_without_keep(night):
    night.put("big.parquet", make_rows(5000), row_group_size=700)
    night.run(keep=None, outputs="raw_score", shard_mb=0.1)
    got = night.read()
    assert got.schema.names == ["source_file", "source_row", "raw_score"]
    assert got.schema.types == [pa.string(), pa.int64(), pa.float32()]
    for name, table in night.tables.items():
        mine = got.filter(pa.compute.equal(got["source_file"], str(night.input / name)))
        mine = mine.sort_by("source_row")
        assert mine["source_row"].to_pylist() == list(range(len(table)))
        assert_same_bits(mine["raw_score"].to_numpy(), raw_scores(table)[:, 0])


@pytest.mark.parametrize("shard_mb", [0.001, 0.2, None])
def test_any_shard_layout_gives_the_same_bits(night, shard_mb, monkeypatch):
    monkeypatch.setattr(score, "PART_BYTES", 20_000)
    night.put("big.parquet", make_rows(9000, 10_000), row_group_size=1100)
    night.put("empty.parquet", make_rows(0))
    night.run(shard_mb=shard_mb)
    night.assert_exact()


@pytest.mark.parametrize("shape", ["only_leaves", "categorical", "outputs"])
def test_jobs_on_every_device(device, shape, tmp_path):
    forest = random_forest(**SHAPES[shape])
    values = probe_values(forest, 700)
    pq.write_table(
        pa.table(list(values), [f.name for f in forest.features]), tmp_path / "in.parquet"
    )
    report = silvic_ray.score(
        model=forest,
        input=tmp_path / "in.parquet",
        output=tmp_path / "out",
        device=device,
        verify_rate=1,
    )
    got = np.array(pq.read_table(tmp_path / "out")["score"].to_pylist(), np.float32)
    assert_same_bits(got.reshape(700, -1), reference.raw_scores(forest, values))
    assert report["verification"]["rows"] == 700
    assert next(iter(report["devices"])).startswith(device)


def test_kept_columns_of_any_type_come_out_unchanged(tmp_path):
    night, rows = Night(tmp_path, files=0), make_rows(3)
    extras = {
        "text": pa.array(["007", None, "ü"]),
        "view": pa.array(["a", "b", None], pa.string_view()),
        "level": pa.array(["x", "y", "x"]).dictionary_encode(),
        "when": pa.array([dt.datetime(2020, 1, 1), None, None], pa.timestamp("ns", "UTC")),
        "money": pa.array([Decimal("1.10"), None, Decimal("2")]),
        "nested": pa.array([{"a": [1, 2]}, None, {"a": []}]),
        "a.b": pa.array([1, 2, 3], pa.uint64()),
        "nothing": pa.nulls(3),
    }
    for name, column in extras.items():
        rows = rows.append_column(name, column)
    night.put("a.parquet", rows)
    night.run(keep=["id", "mean area", *extras])
    kept = ["id", "mean area", *extras]
    assert night.read().select(kept).to_pylist() == rows.select(kept).to_pylist()


def test_a_dry_run_plans_and_writes_nothing(night):
    plan = night.run(dry_run=True)
    assert (plan["files"], plan["shards_to_score"]) == (4, 4)
    assert not Path(night.output.path).exists()


def test_iterations(night):
    night.run(iterations=3)
    night.assert_exact(iterations=3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "absent.txt"}, "absent.txt"),
        ({"input": "/absent"}, "no such input"),
        ({"keep": "id,nope"}, "'nope' to keep is absent"),
        ({"keep": "score"}, "two columns named 'score'"),
        ({"outputs": "scores"}, "choose from score, raw_score, class"),
        ({"transform": "cube"}, "no transform 'cube'"),
        ({"iterations": 41}, "40"),
        ({"verify_rate": 2}, "option `verify_rate` is 2, but it must be a number from 0 to 1"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"colour": "red"}, "no option `colour`"),
        ({"max_worker": 2}, "is `max_workers` meant"),
        ({"engine": "spark"}, "is 'spark', but it must be auto, ray or inline"),
        ({"date": "31.1.2027"}, "the form YYYY-MM-DD"),
        ({"keep": 5}, "a list of names"),
        ({"features": {"a": 1}}, "FEATURE=COLUMN"),
        ({"output": "out/{day}"}, "{day} is no placeholder"),
        ({"output": "out", "engine": "ray", "address": "127.0.0.1:1"}, "relative path"),
    ],
)
def test_bad_options(night, changes, words):
    with pytest.raises(InputError) as refusal:
        night.run(**changes)
    assert words in str(refusal.value)
    night.assert_nothing_published()


@pytest.mark.parametrize("case", ["no folder", "no files", "no _SUCCESS", "_temporary"])
def test_a_late_input_is_told_apart_from_a_bad_one(tmp_path, case):
    night = Night(tmp_path, files=int("_" in case))
    if case in ("no files", "_temporary"):
        (night.input / ("_temporary/0/a" if "_" in case else "_started")).write(b"")
    with pytest.raises(silvic_ray.InputNotReadyError) as late:
        night.run(require_success=case == "no _SUCCESS")
    assert late.value.uri == str(night.input)
    cause = night.json("_failure.json")
    assert (cause["kind"], cause["retryable"], cause["exit_code"]) == ("input_not_ready", True, 2)
    assert cause["facts"] == {"uri": str(night.input)}


@pytest.mark.parametrize(
    ("key", "value"), [("2027-01-01", dt.date(2027, 1, 1)), ("07", 7), ("a%2Fb", "a/b")]
)
def test_a_kept_partition_key_of_the_output_is_left_to_the_path(tmp_path, key, value, capsys):
    night = Night(tmp_path, files=0)
    night.put("a.parquet", make_rows(5).append_column("day", pa.array([value] * 5)))
    night.run(keep="id,day", output=f"{tmp_path}/table/day={key}")
    assert list(pd.read_parquet(tmp_path / "table")["day"].astype(str)) == [str(value)] * 5
    assert len(ds.dataset(tmp_path / "table", partitioning="hive").to_table()) == 5
    assert command(capsys, "verify", f"{tmp_path}/table/day={key}")[0] == 0
    with pytest.raises(InputError, match=r"a\.parquet: the kept column 'day' holds .* says day=8"):
        night.run(keep="id,day", output=f"{tmp_path}/table/day=8")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reason_1", {"outputs": "reasons", "keep": "id,reason_1"}),
        ("model_version", {"stamp": "model"}),
    ],
)
def test_a_key_of_the_outputs_path_cannot_be_written_too(tmp_path, name, options):
    night = Night(tmp_path, files=0)
    night.put("a.parquet", make_rows(5).append_column("reason_1", pa.array(["q"] * 5)))
    with pytest.raises(InputError, match=f"column.* '{name}'; drop"):
        night.run(output=f"{tmp_path}/table/{name}=q", **options)


@pytest.mark.parametrize("files", [40, 600])
def test_clashing_kept_types_are_refused_by_file(tmp_path, files):
    """With few files, planning finds the clash. With many, it shows once both types are scored."""
    night, rows = Night(tmp_path, files=0), make_rows(1)
    for number in range(files):
        night.put(f"{number:03}.parquet", rows.set_column(0, "id", [["x" if number == 31 else 1]]))
    with pytest.raises(InputError, match=r"(?=.*'id')(?=.*031\.parquet).*no one type holds"):
        night.run(dry_run=files == 40)
    night.assert_nothing_published()


def test_the_output_may_not_lie_in_the_input(night):
    with pytest.raises(InputError, match="overlap"):
        night.run(output=str(night.input / "scores"))


def test_no_rows_at_all(tmp_path):
    night = Night(tmp_path, files=2, rows=0)
    with pytest.raises(InputError, match="has no rows"):
        night.run()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows.drop_columns("worst radius"), "worst.radius"),
        (lambda rows: rows.set_column(21, "worst radius", [["x"] * 9]), "'worst radius' is string"),
    ],
)
def test_a_late_file_with_a_wrong_column_is_named(tmp_path, change, words):
    night = Night(tmp_path, files=20, rows=9)
    night.put("11.parquet", change(make_rows(9)))
    with pytest.raises(InputError, match=rf"11\.parquet: .*{words}"):
        night.run()
    night.assert_nothing_published()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:4] + bytes(9000) + data[9004:]]
)
def test_a_corrupt_shard_is_named_and_the_same_command_finishes_after_repair(night, damage):
    shard = night.input / "3.parquet"
    shard.write(damage(shard.read()))
    with pytest.raises(InputError, match=r"3\.parquet: the file is corrupt") as failure:
        night.run()
    night.assert_nothing_published()
    cause = night.json("_failure.json")
    assert (cause["kind"], cause["retryable"]) == ("bad_input", False)
    assert (cause["exit_code"], cause["message"]) == (2, str(failure.value))
    night.put("3.parquet", night.tables["3.parquet"])
    night.run()
    night.assert_exact()


def test_a_job_file_with_flags_over_it(night, tmp_path):
    (tmp_path / "job.toml").write_text(
        f"model = '{MODEL}'\ninput = '{night.input}'\noutput = '/absent'\nverify-rate = 1\n"
        "keep = ['id']\noutputs = ['score', 'raw_score']\n"
    )
    report = silvic_ray.score(config=tmp_path / "job.toml", output=night.output.path)
    assert (report["verification"]["rows"], report["engine"]) == (1200, "inline")
    night.assert_exact()


@pytest.mark.parametrize("options", [{"keep": "score"}, {"outputs": "score,score"}])
def test_a_repeated_column_is_refused_before_the_output_is_touched(tmp_path, options):
    with pytest.raises(InputError, match="two columns named 'score'"):
        silvic_ray.score(model="absent", input="absent", output=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
