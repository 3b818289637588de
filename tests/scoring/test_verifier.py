"""Plant faults from the reader to the written bytes, and see each stop the job."""

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from silvic_ray import CheckError, WrongScoreError, devices
from silvic_ray.columns.cells import CellParser
from silvic_ray.columns.conversion import Converter
from silvic_ray.columns.levels import LevelIndex
from silvic_ray.job import finish, prepare
from silvic_ray.scoring.joint_scorer import ScoredBatch
from silvic_ray.sinks import staging
from silvic_ray.sources.formats.csv.reader import CsvReader
from silvic_ray.sources.formats.parquet.reader import ParquetReader
from silvic_ray.sources.open_file import OpenFile
from silvic_ray.storage import Location
from silvic_ray.verify import sample
from silvic_ray.worker import score
from tests import people
from tests.nights import Night, example_forest, make_rows


def after(monkeypatch, owner, name, change):
    """Pass what a function gives through `change`."""
    healthy = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: change(healthy(*given, **named)))


def plant_in_device(monkeypatch, device, row, batch_rows):
    """Flip the lowest bit of one row's raw score, in batches of `batch_rows`."""

    def flip(scores):
        if len(scores) == batch_rows:
            scores.view(np.uint32)[row] ^= 1
        return scores

    after(monkeypatch, type(devices.backend(device).load(example_forest())), "raw_scores", flip)


def test_one_wrong_bit_names_file_row_device_and_both_values(night, device, monkeypatch):
    night.put("odd.parquet", make_rows(333, 5000))
    plant_in_device(monkeypatch, device, -1, batch_rows=333)
    bits = r"\S+ \(0x[0-9a-f]{8}\)"
    words = rf"odd\.parquet, row 332, on device {device} .*is {bits}, but should be {bits}"
    with pytest.raises(WrongScoreError, match=words) as failure:
        night.run(device=device, outputs="score")
    night.assert_nothing_published()
    assert (failure.value.file, failure.value.row) == (str(night.input / "odd.parquet"), 332)
    cause = night.json("_failure.json")
    assert (cause["exit_code"], cause["kind"], cause["retryable"]) == (3, "wrong_score", False)
    assert cause["facts"]["device"].startswith(device)


def test_rate_one_finds_any_row(tmp_path, monkeypatch):
    plant_in_device(monkeypatch, "cpu", 13_579, batch_rows=30_000)
    # The sample depends on the file's URI, which must therefore be the same in every run.
    night = Night("memory://rate-one", files=1, rows=30_000)
    night.run(shard_mb=100, output=f"{tmp_path}/missed")
    with pytest.raises(WrongScoreError, match="row 13579,"):
        night.run(shard_mb=100, verify_rate=1)


def test_a_faulty_kernel_fails_its_self_test(night, monkeypatch):
    def spoil(kernels):
        return {name: lambda values, k=kernel: -k(values) for name, kernel in kernels.items()}

    after(monkeypatch, type(devices.backend("cpu").load(example_forest())), "kernels", spoil)
    with pytest.raises(WrongScoreError, match="failed its self-test"):
        night.run()
    night.assert_nothing_published()


@pytest.fixture
def fails(tmp_path):
    """Runs a job that verifies a tenth of its rows, and expects it to fail with `words`."""

    def run(words, kind="parquet", **options):
        rows = people.people(30_000)
        data = people.encoded(kind, rows, group_rows=len(rows))
        with pytest.raises(CheckError, match=words):
            people.score(people.put(tmp_path / f"a.{kind}", data), tmp_path / "out", **options)
        assert not [*tmp_path.glob("out/*.parquet"), *tmp_path.glob("out/_SUCCESS")]

    return run


@pytest.mark.parametrize("column", ["id", "score", "raw_score", "source_row"])
def test_a_writer_that_reverses_a_column(fails, monkeypatch, column):
    def reverse(table, *others, encode=staging.encode_part):
        at = table.column_names.index(column)
        return encode(table.set_column(at, column, table[column][::-1]), *others)

    monkeypatch.setattr(staging, "encode_part", reverse)
    keep = [] if column == "source_row" else ["id"]
    fails(f"row 0, .* the written .*{column}", keep=keep, outputs="score,raw_score")


def test_a_writer_that_drops_a_row(fails, monkeypatch):
    encode = staging.encode_part
    monkeypatch.setattr(staging, "encode_part", lambda table, *others: encode(table[:-1], *others))
    fails("has 29,999 rows, not 30,000")


def test_a_store_that_changes_a_byte(fails, monkeypatch):
    def write(place, data, healthy=Location.write):
        healthy(place, data[:500] + b"!" + data[501:] if "/part-" in place.path else data)

    monkeypatch.setattr(Location, "write", write)
    fails("was altered")


@pytest.mark.parametrize(("kind", "reader"), [("parquet", ParquetReader), ("csv", CsvReader)])
def test_a_reader_that_drops_a_row(fails, monkeypatch, kind, reader):
    def drop(tables):
        return ((first, pa.concat_tables([table[:5], table[6:]])) for first, table in tables)

    after(monkeypatch, reader, "tables", drop)
    fails("the input has 30,000 rows, but 29,999 were read", kind)


def test_a_reader_that_repeats_a_batch(fails, monkeypatch):
    after(monkeypatch, OpenFile, "batches", lambda batches: list(batches) * 2)
    fails("the input has 30,000 rows, but 60,000 were read")


def test_pieces_that_overlap(tmp_path, monkeypatch):
    def first_piece(file, piece, *others, batches=OpenFile.batches):
        return batches(file, msgspec.structs.replace(piece, index=0), *others)

    night, extent = Night(tmp_path, files=0), ParquetReader.extent
    night.put("a.parquet", make_rows(600), row_group_size=300)
    monkeypatch.setattr(OpenFile, "batches", first_piece)
    monkeypatch.setattr(
        ParquetReader, "extent", lambda self, p: extent(self, msgspec.structs.replace(p, index=0))
    )
    with pytest.raises(CheckError, match=r"the pieces of .*a\.parquet do not add up"):
        night.run(shard_mb=(night.input / "a.parquet").info()["size"] / 2.5 / 2**20)


def test_a_null_that_is_read_as_zero(fails, monkeypatch):
    after(monkeypatch, Converter, "describe", lambda column: column._replace(validity=0))
    fails("the device's result is")


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_category_that_is_off_by_one(fails, monkeypatch, kind):
    after(monkeypatch, LevelIndex, "of_texts", lambda positions: positions + 1)
    fails("the device's result is", kind)


def test_a_cell_that_is_parsed_wrongly(fails, monkeypatch):
    def negate(parsed):
        column, bad = parsed
        return pa.compute.negate(column) if pa.types.is_floating(column.type) else column, bad

    after(monkeypatch, CellParser, "__call__", negate)
    fails("the device's result is", "csv")


def test_a_part_that_is_widened_wrongly(tmp_path, monkeypatch):
    night, rows = Night(tmp_path, files=1), make_rows(300, 300)
    night.put("1.parquet", rows.set_column(0, "id", rows["id"].cast(pa.int16())))
    after(monkeypatch, finish, "conform", lambda t: t.set_column(0, "id", t["id"][::-1]))
    with pytest.raises(CheckError, match="in a wider type, the column 'id' is"):
        night.run()
    night.assert_nothing_published()


def test_samples_that_go_missing(night, monkeypatch):
    monkeypatch.setattr(score, "Staged", lambda receipt, _, kind=score.Staged: kind(receipt, []))
    with pytest.raises(CheckError, match="only 0 rows reached the verifier"):
        night.run()


def test_a_shard_scored_twice_or_never(night, monkeypatch):
    seen, check = [], finish.check_complete
    monkeypatch.setattr(finish, "check_complete", lambda *given: seen.extend(given))
    night.run()
    pieces, receipts = seen
    for wrong, times in ((receipts[1:], 0), (receipts + receipts[:1], 2)):
        with pytest.raises(CheckError, match=rf"0\.parquet was scored {times} times"):
            check(pieces, wrong)


def test_large_samples_travel_through_staging(night, monkeypatch):
    monkeypatch.setattr(score, "_MOST_SAMPLE_BYTES_CARRIED", 100)
    assert night.run(verify_rate=1)["verification"]["rows"] == 1200
    assert not [name for name in night.names() if name.startswith("_staging")]


@pytest.mark.parametrize("kind", ["parquet", "feather", "arrows", "csv", "csv.gz"])
def test_a_job_checks_about_3000_rows_for_a_bound_of_a_thousandth(tmp_path, kind):
    rows = people.people(40_000)
    data = people.encoded(kind, rows, group_rows=10_000)
    people.score(people.put(tmp_path / f"a.{kind}", data), tmp_path / "out")
    checked = msgspec.json.decode((tmp_path / "out/_report.json").read_bytes())["verification"]
    assert 3000 <= checked["rows"] < 4000
    assert checked["wrong_rate_bound"] <= 0.001


@pytest.mark.parametrize("why", ["the rows were overestimated", "most files are gone"])
def test_a_sample_that_falls_short_is_drawn_again(tmp_path, monkeypatch, why):
    night = Night(tmp_path, files=3, rows=4000)
    if why == "most files are gone":
        night.run()
        night.drop("0.parquet"), night.drop("2.parquet")
    else:
        after(monkeypatch, prepare, "survey_files", lambda found: (10 * found[0], found[1]))
    checked = night.run(overwrite=True)["verification"]
    assert (checked["rows"], checked["wrong_rate_bound"] <= 0.001) == (3000, True)


@pytest.mark.parametrize(("rows", "least"), [(5, 5), (300, 32), (1_000_000, 100)])
def test_the_sample_of_one_batch(rows, least):
    drawn, _ = sample.rows_to_verify(sample.generator(0), rows, 1e-4, at_least=32)
    assert least <= len(set(drawn)) <= least + 2
    assert (drawn[0], drawn[-1]) == (0, rows - 1)


def test_the_seed_and_the_shard_choose_the_rows(tmp_path, monkeypatch):
    drawn, night = [], Night(tmp_path, files=2, rows=4000)
    after(
        monkeypatch, ScoredBatch, "sample", lambda taken: drawn.append(tuple(taken.rows)) or taken
    )
    for run, seed in enumerate([0, 0, 1]):
        night.run(seed=seed, output=f"{tmp_path}/out-{run}", max_workers=1)
    assert drawn[:2] == drawn[2:4]
    assert len(set(drawn)) == 4
