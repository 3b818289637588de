"""Memory does not grow with many outputs, large kept cells or rejected rows."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv, feather

import silvic_ray
from silvic_ray import InputError, RunError
from silvic_ray.scoring.scorer import Scorer
from silvic_ray.sources import sizing
from silvic_ray.sources.formats.ipc import reader as ipc
from silvic_ray.worker import rejections
from tests.commandline import command
from tests.customers import booster, night
from tests.forests import random_forest
from tests.nights import ROOT, Night, make_rows


@pytest.fixture
def batches(monkeypatch):
    """The rows of each batch that is scored."""
    seen, score = [], Scorer.score

    def spy(self, batch, *arguments):
        seen.append(batch.rows)
        return score(self, batch, *arguments)

    monkeypatch.setattr(Scorer, "score", spy)
    return seen


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_many_outputs_make_batches_short(tmp_path, batches, name):
    forest, rows = random_forest(features=2, outputs=1000, trees=1000), 30_000
    table = pa.table({f.name: np.random.default_rng(0).random(rows) for f in forest.features})
    (pq.write_table if name == "a.parquet" else csv.write_csv)(table, tmp_path / name)
    silvic_ray.score(model=forest, input=tmp_path / name, output=tmp_path / "out", engine="inline")
    assert (sum(batches), max(batches) * 1000 <= 1 << 22) == (rows, True)


def test_small_row_groups_are_joined_into_large_batches(tmp_path, batches, monkeypatch):
    """With a column of text, Arrow gives each row group as a slice of the whole file's buffers."""
    monkeypatch.setattr(sizing, "_MOST_JOINED_BYTES", 100_000)
    pq.write_table(night(10_000).drop_columns("id"), tmp_path / "in", row_group_size=100)
    options = {"input": tmp_path / "in", "output": tmp_path / "out", "engine": "inline"}
    silvic_ray.score(model=booster(), **options)
    assert sum(batches) == 10_000 and len(batches) <= 4


@pytest.mark.parametrize("form", ["plain", "dictionary", "arrow", "nested"])
def test_large_kept_cells_make_batches_short_and_stay_in_their_rows(
    tmp_path, batches, monkeypatch, form
):
    monkeypatch.setattr(sizing, "KEPT_BYTES_A_BATCH", 1 << 20)
    monkeypatch.setattr("silvic_ray.sources.formats.parquet.batching.KEPT_BYTES_A_BATCH", 1 << 20)
    monkeypatch.setattr(ipc, "_LARGE_BATCH_BYTES", 1 << 20)
    night, rows = Night(tmp_path, files=0), 12_000
    texts = pa.array(["" if row < 9000 else f"{row % 7}" * 4096 for row in range(rows)])
    cells = {
        "dictionary": texts.dictionary_encode(),
        "nested": pa.ListArray.from_arrays(np.arange(rows + 1, dtype="i4"), texts),
    }.get(form, texts)
    night.put("a", table := make_rows(rows).append_column("text", cells), row_group_size=5000)
    if form == "arrow":
        feather.write_feather(table, f"{night.input}/a")
    night.run(keep="id,text", shard_mb=100)
    night.assert_exact()
    assert night.read()["text"].to_pylist() == cells.to_pylist()
    large_rows = np.diff(np.maximum(np.cumsum([0, *batches]), 9000))
    assert large_rows.max() * 4096 <= 2 << 20


@pytest.mark.parametrize("rows", [25_000, 2500])
def test_a_tiny_file_of_a_gigabyte_is_read_in_little_memory(tmp_path, rows):
    cells = pa.DictionaryArray.from_arrays(np.zeros(rows, "i4"), ["x" * (10**9 // rows)])
    night = Night(tmp_path, files=0)
    night.put("a.parquet", make_rows(rows).append_column("text", cells), store_schema=False)
    script = (
        f"import silvic_ray, pyarrow; silvic_ray.score(**{night.options(keep='text')!r}); "
        "print(pyarrow.default_memory_pool().max_memory())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) < 400 << 20


def test_rejected_rows_are_staged_as_they_come_and_survive_a_resume(night, monkeypatch, capsys):
    def fail(*_):
        raise RunError("stopped")

    monkeypatch.setattr(rejections, "FILE_BYTES", 5000)
    table = make_rows(600, 9000)
    texts = pa.array(["#DIV/0!" if row % 3 else "1" for row in range(600)])
    csv.write_csv(table.set_column(1, table.column_names[1], texts), f"{night.input}/a.csv")
    options = {"max_bad_rows": 400, "keep": None}
    with monkeypatch.context() as patch, pytest.raises(RunError, match="stopped"):
        patch.setattr("silvic_ray.sinks.folder.commit.FolderSink.commit", fail)
        night.run(**options)
    report = night.run(**options)
    files = [name for name in night.names() if name.startswith("_rejected/")]
    lines = b"".join((night.output / name).read() for name in files).splitlines()
    assert (len(files) > 5, report["rows_rejected"], report["engine"]) == (True, 400, "none")
    assert [json.loads(line)["source_row"] for line in lines] == [r for r in range(600) if r % 3]
    assert command(capsys, "verify", night.output)[0] == 0
    with pytest.raises(InputError, match="more than 399 rows are bad"):
        night.run(max_bad_rows=399, keep=None, output=f"{night.output}2")


@pytest.mark.parametrize(
    "place", ["scoring.scorer.Scorer.score", "job.run.build_report", "job.run.load_models"]
)
def test_running_out_of_memory_is_a_message(night, monkeypatch, capsys, place):
    monkeypatch.setattr(f"silvic_ray.{place}", lambda *_: np.empty(1 << 60, np.uint8))
    code, _, said = command(capsys, "score", *night.flags())
    assert (code, "Traceback" in said, "Error: out of memory" in said) == (1, False, True)
    assert night.json("_failure.json")["retryable"]
