"""Reasons, contributions and leaves in whole jobs: written, verified, resumed and reported."""

import re
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from silvic_ray import InputError, Predictor, WrongScoreError, devices
from silvic_ray.devices.cpu import CpuDevice
from silvic_ray.job import finish
from silvic_ray.model.forest import InputRules
from silvic_ray.scoring.outputs import reasons as reasons_output
from silvic_ray.verify import reference
from silvic_ray.verify.compare import written_lists
from tests import customers
from tests.commandline import command
from tests.nights import MODEL, Night, example_forest, forge_last_part, make_rows
from tests.report.test_page import page_of
from tests.scoring.test_verifier import after

ALL = "score,reasons,contributions,leaves"


def assert_as_in_memory(got, rows, predictor):
    reasons = predictor.reasons(rows)
    assert got.select(reasons.column_names) == reasons
    assert got["contributions"].to_pylist() == predictor.contributions(rows).tolist()
    assert got["leaves"].to_pylist() == predictor.leaves(rows).tolist()


def test_a_job_writes_what_a_predictor_gives(tmp_path, device):
    night = Night(tmp_path, files=2, rows=150)
    options = {"reasons": 2, "reasons_beyond": 0.4, "iterations": 3}
    night.run(outputs=ALL, device=device, **options)
    rows = pa.concat_tables(night.tables.values())
    assert_as_in_memory(night.read(), rows, Predictor(MODEL, device, **options))
    plan = night.run(outputs=ALL, device=device, dry_run=True, **options)["workers"]
    is_on_host = "contributions" not in devices.backend(device).QUANTITIES
    assert ("no kernel for contributions" in plan) == is_on_host


def test_several_classes_in_any_layout_and_from_sql(tmp_path):
    rows, model = customers.night(900), customers.booster(3)
    for name, files, threads in (("a", 1, 1), ("b", 7, 3)):
        options = {"model": model, "outputs": ALL, "max_workers": threads, "keep": "id"}
        customers.run(tmp_path / name, rows, files, **options)
        assert_as_in_memory(pq.read_table(tmp_path / name / "out"), rows, Predictor(model))
    query = (
        "select reason_1, reason_1_value, len(contributions[3]), len(leaves) from '{}/*.parquet'"
    )
    first = Predictor(model).reasons(rows).to_pylist()[0]
    got = duckdb.sql(query.format(tmp_path / "b" / "out")).fetchall()[0]
    assert got == (first["reason_1"], first["reason_1_value"], 5, 24)


def test_a_job_in_which_no_row_needs_reasons(night):
    report = night.run(outputs="reasons", reasons_beyond=2)
    assert night.read()["reason_1"] == pa.chunked_array([pa.nulls(1200, pa.string())])
    assert report["explanation"] == {"rows": 0, "toward": "high", "beyond": 2, "factors": []}


def test_bad_rows_get_none_and_are_not_counted(night):
    forest = replace(
        example_forest(), rules=InputRules(names_lose_spaces=True, refuses_missing=True)
    )
    rows = pa.concat_tables(night.tables.values()).drop_null()
    for outputs in ("contributions", ALL):
        report = night.run(model=forest, outputs=outputs, max_bad_rows=1000, overwrite=True)
        assert report["explanation"]["rows"] == len(rows) < 1200
        means = [factor["mean_absolute"] for factor in report["explanation"]["factors"]]
        want = np.abs(Predictor(forest).contributions(rows)).mean(axis=0)[:-1]
        np.testing.assert_allclose(means, want, rtol=1e-4)
    assert_as_in_memory(night.read(), rows, Predictor(forest))


def test_a_stopped_job_resumes_with_the_same_report(night, tmp_path):
    whole = night.run(outputs=ALL, output=str(tmp_path / "whole"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finish, "check_complete", lambda *_: 1 / 0)
        with pytest.raises(Exception, match="division"):
            night.run(outputs=ALL)
    report = night.run(outputs=ALL)
    assert report["inputs"]["shards_reused"] == report["inputs"]["shards"]
    assert report["explanation"] == whole["explanation"]
    assert night.read() == pq.read_table(tmp_path / "whole")


def other_extra(name):
    forest = example_forest()
    arrays = {
        "leaf_covers": forest.leaf_covers * 0.5,
        "float64_leaf_values": forest.exact_leaf_values + 1e-12,
        "leaf_numbers": np.arange(len(forest.leaf_values)),
    }
    return {"model": replace(forest, **{name: arrays[name]})}


@pytest.mark.parametrize(
    ("outputs", "change", "is_reused"),
    [
        ("reasons", {"reasons": 4, "reasons_toward": "high"}, True),
        ("reasons", {"reasons": 3}, False),
        ("reasons", {"reasons_toward": "low"}, False),
        ("reasons", {"reasons_beyond": 0.0}, False),
        ("reasons", {"reason_groups": {"size": ["worst area"]}}, False),
        ("reasons", "leaf_covers", False),
        ("contributions", "float64_leaf_values", False),
        ("contributions", "leaf_numbers", True),
        ("leaves", "leaf_numbers", False),
        ("leaves", "leaf_covers", True),
        ("score", "leaf_covers", True),
    ],
    ids=str,
)
def test_work_is_reused_only_if_it_would_be_the_same(tmp_path, outputs, change, is_reused):
    night = Night(tmp_path, files=1, rows=40)
    night.run(outputs=outputs)
    key = night.json("_manifest.json")["key"]
    change = other_extra(change) if isinstance(change, str) else change
    night.run(outputs=outputs, overwrite=True, **change)
    assert (night.json("_manifest.json")["key"] == key) == is_reused


def swap_features(result):
    result[:, :, :-1] = result[:, :, -2::-1].copy()


def shift_one_row(result):
    result[137, 0, 3] += 0.01


def shift_leaves(result):
    result[-1, 5] ^= 1


@pytest.mark.parametrize(
    ("outputs", "quantity", "fault", "words"),
    [
        ("reasons", "contributions", shift_one_row, "row 137, .* the contributions come to"),
        ("reasons", "contributions", swap_features, "the written reasons is .* but"),
        ("contributions", "contributions", swap_features, "for feature .* but should be"),
        ("leaves", "leaves", shift_leaves, r"row 299, .* is leaf \d+ in tree 5"),
    ],
)
def test_a_fault_that_the_self_test_misses_fails_the_job(
    night, monkeypatch, outputs, quantity, fault, words
):
    def plant(result):
        if len(result) == 300:
            fault(result)
        return result

    after(monkeypatch, CpuDevice, quantity, plant)
    with pytest.raises(WrongScoreError, match=words):
        night.run(outputs=outputs, shard_mb=0.1)
    night.assert_nothing_published()


def test_reasons_for_a_row_that_is_not_beyond_the_limit_fail_the_job(night, monkeypatch):
    compute = reasons_output.Reasons.compute
    monkeypatch.setattr(
        reasons_output.Reasons,
        "compute",
        lambda self, rows: compute(replace(self, beyond=None), rows),
    )
    with pytest.raises(WrongScoreError, match=r"the score is not beyond 0\.9"):
        night.run(outputs="reasons", reasons_beyond=0.9)


@pytest.mark.parametrize(
    "row", [None, [[1, 2]], [[1, 2], None], [[1, 2], [3]], [[1, 2], [3, None]]]
)
def test_a_written_list_of_another_shape_is_a_difference(row):
    whole = [[1, 2], [3, 4]]
    column = pa.chunked_array([[whole, whole], [row]], pa.list_(pa.list_(pa.int32())))
    assert written_lists(column, (2, 2)) == (2, "not 2 lists of 2 numbers")
    assert written_lists(column[1:2], (2, 2)).tolist() == [whole]


@pytest.mark.parametrize(("rate", "rows"), [(1e-4, 4), (0.01, 20), (1, 2000)])
def test_the_slow_reference_sees_the_rate_that_was_asked_for(tmp_path, monkeypatch, rate, rows):
    counts, night = [], Night(tmp_path, files=1, rows=2000)
    after(monkeypatch, reference, "contributions", lambda got: counts.append(len(got)) or got)
    night.run(outputs="reasons", verify_rate=rate, shard_mb=10)
    assert sorted(counts) == sorted([14, rows])  # The self-test explains 14 rows.


def test_the_audit_covers_them(tmp_path, capsys):
    night, model = Night(tmp_path, files=1, rows=100), tmp_path / "recounted.txt"
    (job := tmp_path / "job.toml").write_text('[reason_groups]\nSize = ["worst area", "mean_area"]')
    flags = night.flags(
        outputs=ALL, reasons=2, reasons_toward="low", reasons_beyond=0.9, config=job
    )
    assert command(capsys, "score", *flags)[0] == command(capsys, "verify", night.output)[0] == 0
    table = night.read()
    assert "Size" in table["reason_1"].to_pylist()

    model.write_text(re.sub(r"leaf_count=\d", "leaf_count=0", MODEL.read_text(), count=1))
    code, _, error = command(capsys, "verify", night.output, "--model", model)
    assert (code, "has other covers" in error) == (2, True)
    for name in ("reason_1", "reason_2_value", "contributions", "leaves"):
        place = table.column_names.index(name)
        forge_last_part(tmp_path / "out", table.set_column(place, name, table[name][::-1]))
        code, _, error = command(capsys, "verify", night.output)
        assert (code, f"the written {name[:6]}" in error) == (3, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reasons_beyond": 0}, "`reasons_beyond` changes only `reasons`"),
        ({"outputs": "reasons", "keep": "reason_2"}, "two columns named 'reason_2'"),
        ({"outputs": "reasons", "reason_groups": {"a": ["id"]}}, "the model does not read"),
        (
            {"outputs": "contributions", "model": example_forest().without_extras()},
            "LightGBM model",
        ),
    ],
)
def test_the_plan_refuses(night, options, words):
    night.put("0.parquet", make_rows(9).append_column("reason_2", pa.array(range(9))))
    with pytest.raises(InputError, match=words):
        night.run(dry_run=True, **options)


def test_the_report_has_means_and_first_reasons_beside_the_baselines(tmp_path):
    options = {"outputs": "score,reasons", "reasons_beyond": 0.5}
    before = customers.run(tmp_path / "a", customers.night(), **options)["explanation"]
    rows, baseline = customers.night(seed=2, store=[1] * 3000), tmp_path / "a" / "out"
    now = customers.run(tmp_path / "b", rows, 3, baseline=baseline, **options)["explanation"]

    frame = rows.drop_columns("id").to_pandas().astype({"plan": "category"})
    frame = frame[customers.booster().predict(frame) > 0.5]
    shap = customers.booster().predict(frame, pred_contrib=True)[:, :-1]
    firsts = np.bincount(shap.argmax(axis=1)[shap.max(axis=1) > 0], minlength=4) / len(frame)
    names, means, shares = zip(*(factor.values() for factor in now["factors"]))
    assert (now["rows"], names) == (len(frame), tuple(frame))
    np.testing.assert_allclose([means, shares], [np.abs(shap).mean(axis=0), firsts], rtol=1e-4)
    was = before["factors"][3]["mean_absolute"]
    assert f"store {means[3]:.3g} {was:.3g} " in page_of(tmp_path / "b").text

    customers.run(tmp_path / "c", rows, baseline=baseline, outputs="reasons")
    assert "The baseline has none that were made in the same way" in page_of(tmp_path / "c").text
