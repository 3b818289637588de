"""What release 0.1.0 wrote still verifies, resumes and serves as a baseline.

Each `stored/version-1*` folder is the example as that release left it: finished, held for drift,
interrupted after two of its three shards, or cut short in its commit.
"""

import datetime as dt
import json
import shutil

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import silvic_ray
from tests.commandline import command
from tests.nights import MODEL, ROOT, forge_last_part

STORED = ROOT / "tests" / "stored"
FINISHED = STORED / "version-1"
MANIFEST = json.loads((FINISHED / "_manifest.json").read_text())
JOB = {
    "model": "memory:///model.txt",
    "input": "memory:///shards",
    "keep": "id",
    "outputs": "score,raw_score",
    "engine": "inline",
}


@pytest.fixture(autouse=True)
def the_same_input():
    """The model and the files, with the places and the times that they had then."""
    memory = fsspec.filesystem("memory")
    memory.pipe_file("/model.txt", MODEL.read_bytes())
    for piece in MANIFEST["shards"][0]["shard"]["pieces"]:
        path = piece["file"]["uri"].removeprefix("memory://")
        memory.pipe_file(path, (MODEL.parent / path[1:]).read_bytes())
        made = dt.datetime.fromtimestamp(float(piece["file"]["version"]), dt.UTC)
        memory.store[path].created = made


@pytest.fixture
def finished(tmp_path):
    output = shutil.copytree(FINISHED, tmp_path / "scores")
    (output / "_report.html").write_text("The page is not stored with the tests.")
    return output


def assert_sound(output, capsys):
    assert pq.read_table(output) == pq.read_table(FINISHED)
    assert json.loads((output / "_manifest.json").read_text())["key"] == MANIFEST["key"]
    assert command(capsys, "verify", output)[0] == 0


def test_a_finished_output_verifies_and_is_left_alone(finished, capsys):
    report = silvic_ray.score(**JOB, output=finished)
    assert report == json.loads((FINISHED / "_report.json").read_text())
    assert_sound(finished, capsys)


def test_it_serves_as_a_baseline(tmp_path):
    report = silvic_ray.score(**JOB, output=tmp_path, baseline=FINISHED, max_drift=0)
    assert set(report["drift"]["features"].values()) == {0}


@pytest.mark.parametrize(("state", "reused"), [("held", 3), ("interrupted", 2), ("cut-commit", 3)])
def test_unfinished_work_is_resumed(tmp_path, capsys, state, reused):
    output = shutil.copytree(STORED / f"version-1-{state}", tmp_path / "scores")
    report = silvic_ray.score(**JOB, output=output, shard_mb=0.06)
    assert (report["inputs"]["shards_reused"], report["verification"]["rows"]) == (reused, 569)
    assert not (output / "_staging").exists()
    assert_sound(output, capsys)


def test_overwrite_verifies_it_again_and_reuses_it(finished, capsys):
    report = silvic_ray.score(**JOB, output=finished, overwrite=True)
    assert (report["engine"], report["verification"]["rows"]) == ("none", 569)
    assert_sound(finished, capsys)


def test_overwrite_mends_a_value_that_the_release_wrote_wrongly(finished, capsys):
    (part,) = finished.glob("*.parquet")
    table = pq.read_table(part)
    forge_last_part(finished, table.set_column(0, "id", table["id"][::-1]))
    assert silvic_ray.score(**JOB, output=finished, overwrite=True)["inputs"]["shards_reused"] == 0
    assert_sound(finished, capsys)


def test_its_nanosecond_timestamps_are_never_reused(night):
    """Release 0.1.0 misread far-off INT96 dates, in rows too rare for a sample to find."""
    rows = night.tables["0.parquet"].append_column("end", pa.array([0] * 300, pa.timestamp("ns")))
    for name in list(night.tables):
        night.put(name, rows)
    with pytest.MonkeyPatch.context() as as_released:
        as_released.setattr("silvic_ray.scoring.identity.portable", lambda table: table)
        night.run(keep="id,end")
    manifest = night.json("_manifest.json")
    for record, key in [(manifest, "checksum"), (manifest, "reports")]:
        del record[key]
    for receipt in manifest["shards"]:
        del receipt["extents"]
    (night.output / "_manifest.json").write(json.dumps(manifest).encode())
    assert night.run(keep="id,end", overwrite=True)["inputs"]["shards_reused"] == 0
    assert night.read()["end"].type == pa.timestamp("us")


def test_overwrite_knows_its_parts_without_their_manifest(finished, capsys):
    (finished / "_manifest.json").write_text("{")
    silvic_ray.score(**JOB, output=finished, overwrite=True)
    assert_sound(finished, capsys)
