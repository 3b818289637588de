"""`silvic-ray verify`: each way in which an output, its input or its model can go bad."""

import json
import re
import shutil
import uuid

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import silvic_ray
from silvic_ray.arrays import as_column
from silvic_ray.sinks import staging
from silvic_ray.sources import files, sizing
from silvic_ray.worker import score as scoring
from tests.commandline import command
from tests.customers import booster, night, run, saved_model, write_input
from tests.nights import forge_last_part


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    model = saved_model(folder, classes=3)
    run(folder, night(300), files=3, model=model, keep="id", outputs="score,raw_score,class")
    return folder / "out"


@pytest.fixture
def output(published, tmp_path):
    return shutil.copytree(published, tmp_path / "copy")


def last_part(output):
    return max(output.glob("*.parquet"))


def forge(output, change):
    forge_last_part(output, change(pq.read_table(last_part(output))))


def with_column(table, name, column):
    return table.set_column(table.column_names.index(name), name, column)


def nudged(name, ulps):
    def change(table):
        scores = np.array(table[name].to_pylist(), np.float32)
        scores.view(np.uint32)[7, -1] += ulps
        return with_column(table, name, as_column(scores))

    return change


def replaced(name, value):
    def change(table):
        values = table[name].to_pylist()
        return with_column(table, name, pa.array([*values[:7], value, *values[8:]]))

    return change


def test_a_sound_output_passes_and_is_left_as_it_was(output, capsys, monkeypatch):
    monkeypatch.setattr(staging, "_HASHED_BYTES", 1000)
    (output / ".part.crc").write_text("readers skip this")
    before = {file: file.stat().st_mtime_ns for file in output.rglob("*")}
    code, said, _ = command(capsys, "verify", output)
    assert code == 0
    assert [line.split(":")[0] for line in said.splitlines()] == [
        "Files",
        "Model",
        "Scores",
        "Input",
    ]
    assert "300 of 300 rows, from 3 of 3 shards" in said
    assert {file: file.stat().st_mtime_ns for file in output.rglob("*")} == before


def flip_a_bit(part):
    data = bytearray(part.read_bytes())
    data[100] ^= 1
    part.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (flip_a_bit, "{} was altered: its SHA-256 differs"),
        (lambda part: part.write_bytes(b"PAR1"), "{} was altered: it has 4 bytes"),
        (lambda part: part.unlink(), "{} is missing"),
        (lambda part: shutil.copy(part, part.with_name("more.parquet")), "more.parquet is extra"),
        (lambda part: flip_a_bit(part.with_name("_report.json")), "_report.json was altered"),
        (lambda part: part.with_name("_report.html").unlink(), "_report.html is missing"),
        (lambda part: part.with_name("_SUCCESS").unlink(), "_SUCCESS is missing"),
        (lambda part: part.with_name("_manifest.json").unlink(), "_manifest.json is missing"),
        (
            lambda part: part.with_name("_manifest.json").write_text("{"),
            "_manifest.json is damaged",
        ),
    ],
)
def test_a_damaged_folder_exits_3(output, capsys, damage, fault):
    part = last_part(output)
    damage(part)
    code, _, error = command(capsys, "verify", output)
    assert code == 3
    assert fault.format(part.name) in error


def test_a_shard_that_left_both_the_folder_and_the_manifest_is_missed(output, capsys):
    manifest = json.loads((output / "_manifest.json").read_text())
    (output / manifest["shards"].pop()["parts"][0]["name"]).unlink()
    (output / "_manifest.json").write_text(json.dumps(manifest))
    code, _, error = command(capsys, "verify", output)
    assert code == 3
    assert "200 of its 300 rows" in error


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (nudged("raw_score", 1), "2.parquet, row 7, .* the written raw_score is .* output 2"),
        (nudged("score", 2), "2.parquet, row 7, .* the written score is"),
        (replaced("class", 9), "row 7, .* class is 9"),
        (
            replaced("id", "someone"),
            "row 7, .* column 'id' is .someone., but should be .customer-1-207",
        ),
        (replaced("score", [0.5, 0.25, 0.25]), "has other columns"),
        (lambda table: table.drop_columns("id"), "has other columns"),
        (lambda table: with_column(table, "id", pa.array(range(100))), "'id' is of type int64"),
        (
            lambda table: with_column(table, "score", as_column(np.ones((100, 2), "f"))),
            r"score is \[1.0, 1.0\], but",
        ),
        (
            lambda table: with_column(table, "score", pa.nulls(100, table["score"].type)),
            "score is None, but",
        ),
        (lambda table: table.slice(1), "has 99 rows, not 100"),
        (lambda table: b"text", "is not Parquet"),
    ],
)
def test_a_wrong_part_is_caught_though_its_checksum_was_fixed_up(output, capsys, change, fault):
    forge(output, change)
    code, _, error = command(capsys, "verify", output)
    assert code == 3
    assert re.search(f"{last_part(output).name}.*{fault}", error)


def test_two_shards_that_share_a_part_are_counted_as_a_reader_would(output, capsys):
    manifest = json.loads((output / "_manifest.json").read_text())
    last_part(output).unlink()
    manifest["shards"][2]["parts"] = manifest["shards"][1]["parts"]
    (output / "_manifest.json").write_text(json.dumps(manifest))
    code, _, error = command(capsys, "verify", output)
    assert code == 3
    assert "is listed 2 times" in error
    assert "a reader would see 200 of its 300 rows" in error


def test_a_linked_score_may_differ_in_the_last_place(output, capsys):
    forge(output, nudged("score", 1))
    assert command(capsys, "verify", output)[0] == 0


def test_each_audit_reads_a_fresh_sample_of_the_shards(published, capsys, monkeypatch):
    batches, opened = files.FileSource.batches, []

    def spy(source, pieces, *others):
        opened.append(pieces[0].file.uri)
        return batches(source, pieces, *others)

    monkeypatch.setattr(files.FileSource, "batches", spy)
    flags = ["verify", published, "--rows", 10, "--shards", 1]
    first, second = (command(capsys, *flags)[1] for _ in range(2))
    assert "10 of 300 rows, from 1 of 3 shards" in first
    assert first != second
    assert command(capsys, *flags, "--seed", re.search(r"seed (\d+)", first)[1])[1] == first
    assert (len(opened), opened[2]) == (3, opened[0])
    for seed in range(8):
        command(capsys, *flags, "--seed", seed)
    assert len(set(opened[3:])) > 1


@pytest.mark.parametrize("keep", ["", "id"])
def test_rejected_rows_and_many_parts_keep_their_places(tmp_path, capsys, monkeypatch, keep):
    monkeypatch.setattr(scoring, "PART_BYTES", 1)
    monkeypatch.setattr(sizing, "_MOST_ROWS", 8192)
    # The logarithm of a score that rounds to 0 is not finite.
    options = {"transform": "round,log", "max_bad_rows": 10**6, "outputs": "score,raw_score"}
    options |= {"model": saved_model(tmp_path), "keep": keep, "shard_mb": 8}
    report = run(tmp_path, night(15_000), files=5, **options)
    assert report["rows_rejected"] > 1000
    assert len(list((tmp_path / "out").glob("*.parquet"))) > report["inputs"]["shards"]
    for rows in (50, 15_000):
        code, said, _ = command(capsys, "verify", tmp_path / "out", "--rows", rows)
        assert code == 0
        assert f"Scores: {min(rows, report['rows']):,} of" in said

    next((tmp_path / "out/_rejected").iterdir()).write_text("")
    assert "jsonl was altered" in command(capsys, "verify", tmp_path / "out")[2]


def test_the_options_of_the_job_are_used_again(tmp_path, capsys):
    table = night(100, age=[-1.0, 50.0] * 50).rename_columns({"spend": "paid"})
    options = {"iterations": 3, "missing": -1, "features": "spend=paid", "categories": "plan"}
    run(tmp_path, table, model=saved_model(tmp_path), transform="log", **options)
    assert command(capsys, "verify", tmp_path / "out")[0] == 0


def test_a_model_that_moved_changed_or_was_an_object_must_be_named(tmp_path, capsys):
    model = saved_model(tmp_path)
    run(tmp_path / "file", night(50), model=model)
    run(tmp_path / "object", night(50), model=booster())
    moved = model.rename(tmp_path / "moved.txt")

    def assert_needs_the_model(output, cause):
        code, _, error = command(capsys, "verify", output)
        assert code == 2
        assert re.search(f"{cause}.* --model", error)
        assert command(capsys, "verify", output, "--model", moved)[0] == 0

    assert_needs_the_model(tmp_path / "object/out", "a model in memory")
    assert_needs_the_model(tmp_path / "file/out", "no such model file")
    saved_model(tmp_path, classes=3)
    assert_needs_the_model(tmp_path / "file/out", "is a different model")


def test_changed_inputs_are_named_and_the_rest_is_still_checked(tmp_path, capsys):
    run(tmp_path, night(300), files=3, model=saved_model(tmp_path))
    write_input(tmp_path / "in", night(10, seed=5))
    (tmp_path / "in/1.parquet").rename(tmp_path / "in/9.parquet")
    code, said, error = command(capsys, "verify", tmp_path / "out")
    assert code == 3
    assert "from 1 of 3 shards, match" in said
    assert re.search("0.parquet was rewritten\n.*1.parquet is gone\n.*9.parquet is new", error)

    shutil.rmtree(tmp_path / "in")
    code, _, error = command(capsys, "verify", tmp_path / "out")
    assert code == 2
    assert "without its input" in error


def test_the_job_file_opens_a_remote_output(tmp_path, capsys):
    class Locked(type(fsspec.filesystem("memory"))):
        protocol = "locked"

        def __init__(self, token=None, **options):
            if token != "open-sesame":
                raise ValueError("no token")
            super().__init__(**options)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("locked://"))

    fsspec.register_implementation("locked", Locked, clobber=True)
    job, output = tmp_path / "job.toml", f"locked://{uuid.uuid4().hex}"
    job.write_text('engine = "inline"\ndevice = "cpu"\n[storage.locked]\ntoken = "open-sesame"')
    source = write_input(tmp_path / "in", night(50))
    silvic_ray.score(config=job, model=saved_model(tmp_path), input=source, output=output)
    assert command(capsys, "verify", output)[0] == 2
    assert command(capsys, "verify", output, "--config", job)[0] == 0
