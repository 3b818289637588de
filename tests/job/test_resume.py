"""Reruns, overwrites, crashes and rivals: each ends with every row exactly once."""

import errno
import itertools
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

from silvic_ray import InputError, RunError
from silvic_ray.job import finish
from silvic_ray.sinks.folder.commit import FolderSink
from silvic_ray.state import lease
from silvic_ray.storage import Location
from silvic_ray.worker.score import ShardScorer
from tests.nights import Night, make_rows


@pytest.fixture(params=["disk", "store"])
def place(request, tmp_path):
    """A local disk has file locks and renames; an object store has leases and copies."""
    return tmp_path if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def scored(monkeypatch):
    """The names of the files whose shards get scored."""
    names = []

    def spy(self, shard, score=ShardScorer.score):
        names.extend(Path(piece.file.uri).name for piece in shard.pieces)
        return score(self, shard)

    monkeypatch.setattr(ShardScorer, "score", spy)
    return names


def before_commit(monkeypatch, action, owner=finish, step="check_complete"):
    proceed = getattr(owner, step)

    def once(*arguments):
        monkeypatch.setattr(owner, step, proceed)
        action()
        return proceed(*arguments)

    monkeypatch.setattr(owner, step, once)


def test_a_finished_job_is_left_untouched(place, scored):
    night = Night(place)
    first, files = night.run(), night.output.files()
    scored.clear()
    assert night.run() == night.run(overwrite=True) == first
    assert scored == []
    files = {name: info for name, info in files.items() if not lease.LEASE_FILE.fullmatch(name)}
    assert {name: night.output.files()[name] for name in files} == files


def test_a_rerun_scores_only_what_is_missing(night, scored, monkeypatch):
    def failing(self, shard, score=ShardScorer.score):
        if shard.number >= 2:
            raise RunError("the store is down")
        return score(self, shard)

    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(ShardScorer, "score", failing)
        night.run(max_workers=1)
    night.assert_nothing_published()
    scored.clear()
    assert night.run()["inputs"]["shards_reused"] == 2
    assert sorted(scored) == ["2.parquet", "3.parquet"]
    night.assert_exact()


@pytest.mark.parametrize(
    "changes",
    [{"iterations": 5}, {"keep": "id,mean area"}, {"transform": "log"}, {"missing": 0.0}],
)
def test_other_options_never_reuse_scores(night, scored, changes):
    night.run()
    with pytest.raises(InputError, match="another model or other options; add --overwrite"):
        night.run(**changes)
    night.assert_exact()
    night.run(**changes, overwrite=True)
    assert (len(scored), len(night.read())) == (8, 1200)


def test_a_higher_verify_rate_scores_again(night, monkeypatch):
    monkeypatch.setattr("silvic_ray.job.prepare.LEAST_ROWS_A_JOB", 0)
    monkeypatch.setattr(finish, "LEAST_ROWS_A_JOB", 0)
    assert night.run()["verification"]["rows"] < 200
    assert night.run(verify_rate=1)["verification"]["rows"] == 1200
    night.assert_exact()


def test_overwrite_follows_changed_added_and_removed_files(place, scored):
    night = Night(place)
    night.run()
    night.put("1.parquet", make_rows(300, 300, seed=1))
    night.put("4.parquet", make_rows(300, 1200))
    night.drop("2.parquet")
    with pytest.raises(InputError, match="other input files"):
        night.run()
    scored.clear()
    night.run(overwrite=True)
    assert sorted(scored) == ["1.parquet", "4.parquet"]
    night.assert_exact()


def test_a_file_delivered_twice_is_scored_twice_and_in_order(place, scored):
    night = Night(place)
    night.run()
    for name in ("0-again.parquet", "1x.parquet"):
        night.put(name, night.tables["1.parquet"])
    scored.clear()
    assert night.run(overwrite=True)["rows"] == 1800
    assert sorted(scored) == ["0-again.parquet", "1x.parquet"]
    night.assert_exact()


def test_a_new_file_among_those_of_one_shard_keeps_its_place(place):
    night = Night(place)
    night.run(shard_mb=8)
    night.put("1x.parquet", make_rows(300, 5000))
    night.run(shard_mb=8, overwrite=True)
    night.assert_exact()


def test_a_part_is_narrow_again_once_the_wide_file_is_repaired(night):
    rows = night.tables["1.parquet"]
    night.put("1.parquet", rows.set_column(0, "id", rows["id"].cast(pa.float64())))
    night.run()
    assert night.read()["id"].type == pa.float64()
    night.put("1.parquet", make_rows(300, 2**60))
    night.run(overwrite=True)
    assert night.read()["id"].type == pa.int64()
    night.assert_exact()


def test_a_failed_overwrite_does_not_block_the_whole_result(place, monkeypatch, scored):
    def fail():
        raise RunError("the store is down")

    night = Night(place)
    first = night.run()
    before_commit(monkeypatch, fail)
    with pytest.raises(RunError):
        night.run(overwrite=True, iterations=2)
    scored.clear()
    assert (night.run(), scored) == (first, [])
    night.assert_exact()


def test_a_rewrite_that_keeps_size_and_time_is_noticed(night):
    plain = {"compression": None, "use_dictionary": False}
    rows, path = make_rows(300, 300), Path(night.input.path, "1.parquet")
    night.put("1.parquet", rows, **plain)
    night.run()
    before = path.stat()
    night.put("1.parquet", rows.set_column(0, "id", rows["id"][::-1]), **plain)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    night.run(overwrite=True)
    night.assert_exact()


def test_a_lost_part_is_made_again(night, scored):
    night.run()
    (night.output / night.names()[-1]).remove()
    night.run()
    assert len(scored) == 5
    night.assert_exact()


def test_an_input_that_changes_mid_run(night, monkeypatch):
    before_commit(monkeypatch, lambda: night.put("0.parquet", make_rows(300, seed=1)))
    with pytest.raises(InputError, match=r"0\.parquet: the input changed during the run"):
        night.run()
    night.assert_nothing_published()
    night.run()
    night.assert_exact()


def test_files_of_others_are_never_deleted(night):
    (night.output / "notes.txt").write(b"mine")
    with pytest.raises(InputError, match=r"did not write, such as notes\.txt"):
        night.run()
    assert night.names() == ["notes.txt"]
    night.run(overwrite=True)
    night.run(overwrite=True, iterations=2)
    assert (night.output / "notes.txt").read() == b"mine"
    (night.output / "000000_0").write((night.input / "0.parquet").read())
    with pytest.raises(InputError, match="000000_0 would pass for part of the result"):
        night.run(overwrite=True)
    (night.output / "000000_0").remove()
    lookalike = night.output / "part-000009-0000-0123456789abcdef.parquet"
    lookalike.write(b"theirs")
    with pytest.raises(InputError, match="would pass for part of the result"):
        night.run(overwrite=True)
    assert lookalike.read() == b"theirs"


class Crash(BaseException):
    pass


def crash_after(patch, changes):
    """Let storage change this many times, and then never again, as if the process had died."""
    count = itertools.count()
    for name in ("write", "copy_to", "remove"):

        def mortal(self, *arguments, change=getattr(Location, name)):  # noqa: B008
            if "/_lease/" not in self.path and next(count) >= changes:
                raise Crash
            return change(self, *arguments)

        patch.setattr(Location, name, mortal)


@pytest.mark.parametrize("over_an_old_result", [False, True])
def test_a_crash_at_every_step(place, monkeypatch, over_an_old_result):
    for changes in itertools.count():
        night, results = Night(f"{place}/{changes}", files=2), []
        if over_an_old_result:
            night.run()
            results.append(night.expected()[0])
        # The new file's ids have a wider type, so the commit rewrites the other parts too.
        rows = make_rows(310, 300, seed=1)
        night.put("1.parquet", rows.set_column(0, "id", rows["id"].cast(pa.float64())))
        results.append(night.expected()[0])
        with monkeypatch.context() as patch:
            crash_after(patch, changes)
            try:
                night.run(overwrite=over_an_old_result)
                break
            except Crash:
                pass
        if "_SUCCESS" in night.names():
            assert sorted(night.read()["id"].to_pylist()) in results
        night.run(overwrite=over_an_old_result)
        night.assert_exact()
        assert not [name for name in night.names() if name.startswith("_staging")]
    assert changes > 12


def test_the_old_result_stays_whole_until_the_commit(night, monkeypatch):
    night.run()
    before_commit(monkeypatch, night.assert_exact, FolderSink, "commit")
    night.run(overwrite=True, iterations=2)
    night.assert_exact(iterations=2)


def test_a_second_run_is_turned_away(place, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 3.0)
    night = Night(place)

    def rival():
        with pytest.raises(RunError, match="another run is writing here"):
            night.run(iterations=2, overwrite=True)

    before_commit(monkeypatch, rival)
    night.run()
    night.assert_exact()


def test_runs_that_start_at_once(s3_night, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 6.0)
    together = threading.Barrier(3)

    def attempt(_):
        together.wait()
        try:
            return s3_night.run()["rows"]
        except RunError as error:
            return str(error).partition(": ")[2]

    with ThreadPoolExecutor(3) as pool:
        outcomes = set(pool.map(attempt, range(3)))
    assert outcomes - {"another run is writing here; let it finish, or stop it"} == {1200}
    s3_night.assert_exact()


def test_a_stalled_run_loses_its_lease_and_commits_nothing(s3_night, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 0.5)
    monkeypatch.setattr(lease._Lease, "_keep_alive", lambda self: None)
    before_commit(monkeypatch, lambda: s3_night.run(iterations=2, overwrite=True))
    with pytest.raises(RunError, match="another run took over"):
        s3_night.run()
    s3_night.assert_exact(iterations=2)


def test_a_full_disk(night, monkeypatch):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 2000:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="the disk is full"):
        patch.setattr(os, "fsync", full)
        night.run()
    assert not [name for name in night.names() if name.endswith(".partial")]
    night.run()
    night.assert_exact()
