"""Dated paths: which night a run is for, and which night it is compared with."""

import datetime as dt

import pytest

from silvic_ray import CheckError, InputError
from silvic_ray.job import dates
from silvic_ray.spec import Job


@pytest.fixture
def clock(monkeypatch):
    def set_to(text):
        moment = dt.datetime.fromisoformat(f"{text}Z").timestamp()
        monkeypatch.setattr(dates, "time", type("Clock", (), {"time": lambda: moment}))

    return set_to


def test_placeholders():
    paths = {"model": "m-{date:%Y}", "input": "in/{date-1:%Y/%m/%d}", "output": "{date}_{date+1}"}
    job = Job.parse(paths).with_date(dt.date(2024, 3, 1))
    assert (job.model, job.input, job.output) == (
        "m-2024",
        "in/2024/02/29",
        "2024-03-01_2024-03-02",
    )


@pytest.mark.parametrize(
    ("first", "retry", "date"),
    [
        ({"keep": "absent"}, "2024-05-02T00:10", "2024-05-01"),
        ({"keep": "absent"}, "2024-05-02T23:50", "2024-05-02"),
        ({}, "2024-05-02T00:10", "2024-05-02"),
    ],
)
def test_only_a_retry_after_midnight_keeps_its_date(night, clock, first, retry, date):
    output = f"{night.output}/{{date}}"
    clock("2024-05-01T23:50")
    try:
        night.run(output=output, **first)
    except InputError:
        assert first
    clock(retry)
    report = night.run(output=output)
    assert (report["date"], report["output"]) == (date, f"{night.output}/{date}")


def test_a_failed_backfill_does_not_capture_tonight(night, clock):
    clock("2024-05-02T01:00")
    with pytest.raises(InputError):
        night.run(output=f"{night.output}/{{date}}", date="2024-05-01", keep="absent")
    assert night.run(output=f"{night.output}/{{date}}")["date"] == "2024-05-02"


def test_a_dated_baseline_is_the_last_good_night(night):
    def run(day, **changes):
        paths = {"output": f"{night.output}/{{date}}", "baseline": f"{night.output}/{{date-1}}"}
        return night.run(**paths, date=f"2024-05-{day:02}", max_drift=0.5, **changes)

    first = run(1)
    assert first["drift"] is None
    assert "drift was not measured" in first["warnings"][0]
    for name, table in list(night.tables.items()):
        night.put(name, table.set_column(21, "worst radius", [[99.0] * len(table)]))
    for day in (2, 3):
        with pytest.raises(CheckError, match=r"drift from .*2024-05-01 is over"):
            run(day)
    with pytest.raises(CheckError, match=r"drift from .*2024-05-01 is over"):
        run(4, iterations=9)


def test_a_fixed_baseline_must_exist(night):
    with pytest.raises(InputError, match="not a finished output"):
        night.run(baseline="/absent")
