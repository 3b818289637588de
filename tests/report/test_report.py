"""The report's statistics, its warnings and the drift gate, through whole jobs."""

import json
import re
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import silvic_ray
from silvic_ray.model.forest import Feature
from silvic_ray.report import schema
from silvic_ray.report.build import wrong_rate_bound
from silvic_ray.report.summary import summarise
from silvic_ray.scoring.bins import score_bin_bounds
from silvic_ray.scoring.statistics import profile_share
from silvic_ray.worker.score import ShardScorer
from tests.customers import PLANS, booster, night, run, write_input
from tests.forests import random_forest


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    run(folder, night())
    return folder / "out"


def assert_describes(report, table, output, tolerance=1e-5):
    assert report["rows"] == len(table)
    features = {feature["name"]: feature for feature in report["features"]}
    plans = table["plan"].to_pylist()
    codes = [np.nan if p is None else PLANS.index(p) if p in PLANS else -1 for p in plans]
    stores = table["store"].to_numpy()
    columns = {name: (table[name].to_numpy(), False) for name in ("spend", "age")}
    columns |= {"plan": (np.array(codes), np.array(codes) < 0), "store": (stores, stores == 5)}
    assert list(features) == list(columns)
    for name, (values, unseen) in columns.items():
        feature, missing = features[name], np.isnan(values)
        bins = np.digitize(values[~(missing | unseen)], feature["edges"], right=True)
        want = [*np.bincount(bins, minlength=len(feature["edges"]) + 1) / len(table)]
        got = [*feature["shares"], feature["missing_rate"], feature["unseen_rate"] or 0]
        assert got == pytest.approx([*want, missing.mean(), np.mean(unseen)], abs=tolerance), name

    scores = np.array(pq.read_table(output)["score"].to_pylist()).reshape(len(table), -1)
    for got, column in zip(report["scores"], scores.T, strict=True):
        assert (got["min"], got["max"]) == (column.min(), column.max())
        assert got["mean"] == pytest.approx(column.mean(), rel=1e-12)
        want = [
            ((low <= column) & (column <= high)).mean()
            for low, high in score_bin_bounds(got["bins"])
        ]
        assert got["shares"] == pytest.approx(want, abs=tolerance)
        assert sum(got["shares"]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("classes", "files", "transform"), [(2, 1, ""), (2, 5, "log"), (3, 4, "")])
def test_statistics_equal_numpy_however_the_rows_are_sharded(tmp_path, classes, files, transform):
    report = run(tmp_path, night(), files, model=booster(classes), transform=transform)
    assert (report["inputs"]["shards"], report["rows_profiled"]) == (files, 3000)
    assert_describes(report, night(), tmp_path / "out")
    assert report["features"][2]["labels"] == PLANS
    assert [warning[:7] for warning in report["warnings"]] == ["'plan' ", "'store'"]
    assert json.loads((tmp_path / "out/_report.json").read_text()) == report


def test_statistics_add_up_over_a_resumed_run(tmp_path):
    last = write_input(tmp_path / "in", night(), files=4) / "3.parquet"
    score = ShardScorer.score

    def fail_last(self, shard):
        if shard.pieces[0].file.uri == str(last):
            raise silvic_ray.RunError("the worker was lost")
        return score(self, shard)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(silvic_ray.RunError):
        patch.setattr(ShardScorer, "score", fail_last)
        run(tmp_path, max_workers=1)
    report = run(tmp_path)
    assert report["inputs"]["shards_reused"] == 3
    assert_describes(report, night(), tmp_path / "out")


def test_a_large_job_is_sampled_and_says_so(tmp_path):
    table = night(60_000).sort_by("spend")
    report = run(tmp_path, table, files=2)
    assert 10_000 < report["rows_profiled"] < 20_000
    assert_describes(report, table, tmp_path / "out", tolerance=0.015)
    assert (
        f"a sample of {report['rows_profiled']:,} rows"
        in (tmp_path / "out/_report.html").read_text()
    )


def test_wide_rows_and_huge_jobs_are_sampled_less():
    assert [profile_share(1e5, width) * 1e5 for width in (1, 64, 5000)] == [16_000, 8192, 4000]
    assert (profile_share(10), profile_share(1e10)) == (1, 1 / 1024)


def test_float32_values_fall_on_the_right_side_of_float64_edges(tmp_path):
    forest = random_forest(features=1, thresholds=12, leaves=9)
    with np.errstate(over="ignore"):
        values = np.append(forest.threshold, [np.inf, -np.inf]).astype(np.float32)
    (feature,) = run(tmp_path, pa.table({"x0": values}), model=forest)["features"]
    bins = np.digitize(values.astype(np.float64), feature["edges"], right=True)
    assert feature["shares"] == pytest.approx(np.bincount(bins) / len(values), abs=1e-5)


def test_no_raw_row_is_in_the_report(tmp_path):
    spend, plans = np.arange(50) ** 2 + 7_654_321, [f"private-{row % 6}" for row in range(50)]
    report = run(tmp_path, night(50, spend=spend, plan=plans), keep="id")
    assert len(report["features"][0]["points"]) == 5
    for name in ("_report.json", "_report.html"):
        text = (tmp_path / "out" / name).read_text().replace(",", "")
        assert "spend" in text
        assert not re.search("|".join(["customer-", "private-", *map(str, spend)]), text)


@pytest.mark.parametrize("rows", [500, 3000])
def test_an_unshifted_night_passes(tmp_path, baseline, rows):
    report = run(tmp_path, night(rows, seed=2), baseline=baseline, max_drift=0.1, max_row_change=9)
    assert (report["status"], report["warnings"]) == ("committed", [])
    assert 0 < max(report["drift"]["features"].values()) < 0.05
    assert "baseline: nothing" in summarise(msgspec.convert(report, schema.Report))


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("spend", np.random.default_rng(3).lognormal(3.4, 0.5, 3000)),
        ("age", pa.nulls(3000, pa.float64())),
        ("plan", [plan and plan.replace("plus", "Plus") for plan in night()["plan"].to_pylist()]),
    ],
    ids=["shifted", "emptied", "renamed"],
)
def test_a_changed_feature_is_caught_and_named(tmp_path, baseline, name, column):
    with pytest.raises(silvic_ray.HeldError, match=rf"over 0.25 for .*{name} \(") as caught:
        run(tmp_path, night(seed=2, **{name: column}), baseline=baseline, max_drift=0.25)
    others = {"spend", "age", "plan", "store"} - {name}
    assert not [other for other in others if f"{other} (" in str(caught.value)]
    assert (caught.value.limit, caught.value.baseline) == (0.25, str(baseline))
    assert caught.value.shifted[name] > 0.25
    assert Path(caught.value.page).is_file()
    cause = json.loads((tmp_path / "out/_failure.json").read_text())
    assert (cause["kind"], cause["retryable"], cause["exit_code"]) == ("held", False, 3)
    assert not (tmp_path / "out/_SUCCESS").exists()
    assert json.loads((tmp_path / "out/_staging/_report.json").read_text())["status"] == "held"
    assert "<h1>Held" in (tmp_path / "out/_staging/_report.html").read_text()


def test_the_index_is_the_textbook_one(tmp_path):
    forest = random_forest(features=1, thresholds=1, trees=1, leaves=2)
    forest = replace(forest, threshold=[0.5], features=(Feature("x"),))
    run(tmp_path / "a", pa.table({"x": [0.0] * 500 + [1.0] * 500}), model=forest)
    table = pa.table({"x": [0.0] * 800 + [1.0] * 200})
    drift = run(tmp_path / "b", table, model=forest, baseline=tmp_path / "a/out")["drift"]
    want = pytest.approx(0.3 * np.log(0.8 / 0.5) - 0.3 * np.log(0.2 / 0.5), abs=1e-6)
    assert (drift["features"], drift["scores"]) == ({"x": want}, {"score": want})


def test_features_without_a_usable_value_are_called_out_with_no_baseline(tmp_path):
    table = night(100, age=[None] * 100, plan=["Basic"] * 100, store=[9, None] * 50)
    report = run(tmp_path, table)
    assert report["warnings"] == [
        "'age' is missing in every row",
        "'plan' holds an unseen category in every row",
        "'store' holds an unseen category or nothing in every row",
    ]
    assert "Warning: 'age' is missing" in summarise(msgspec.convert(report, schema.Report))
    assert "3 features had no usable value" in (tmp_path / "out/_report.html").read_text()


def test_the_bound_is_where_wrong_rows_escape_one_time_in_twenty(tmp_path):
    assert (1 - 0.01) ** (wrong_rate_bound(0.01, 10**6) * 10**6) == pytest.approx(0.05)
    assert (wrong_rate_bound(0, 100), wrong_rate_bound(1e-4, 100)) == (None, 1)
    verification = run(tmp_path, night(200), verify_rate=1)["verification"]
    assert verification == {"rows": 200, "rate": 1, "wrong_rate_bound": 0}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"format_version": 2}', "upgrade"),
        (b'{"format_version": 1}', "damaged"),
        (b"<", "damaged"),
    ],
)
def test_another_version_or_a_damaged_report_is_refused(data, cause):
    with pytest.raises(silvic_ray.InputError, match=f"^there .*{cause}"):
        schema.decode_report(data, "there")


def field_paths(kind, prefix=""):
    if isinstance(kind, msgspec.inspect.StructType):
        for field in kind.fields:
            yield from list(field_paths(field.type, f"{prefix}{field.name}.")) or [
                prefix + field.name
            ]
    elif isinstance(kind, msgspec.inspect.ListType):
        yield from field_paths(kind.item_type, prefix[:-1] + "[].")
    elif isinstance(kind, msgspec.inspect.UnionType):
        yield from field_paths(kind.types[0], prefix)


def test_the_manual_lists_just_the_fields_of_the_schema():
    manual = (Path(__file__).parents[2] / "docs/report.md").read_text()
    section = manual.split("## The JSON report")[1].split("\n## ")[0]
    documented = re.findall(r"^\| `([^`]+)` \|", section, re.MULTILINE)
    assert documented == list(field_paths(msgspec.inspect.type_info(schema.Report)))
    assert f"version {schema.REPORT_VERSION}" in section
