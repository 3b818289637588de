"""The page: what it says, what it draws, and that users' names stay text."""

import re
from dataclasses import replace
from html.parser import HTMLParser

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from silvic_ray.model.forest import Feature
from silvic_ray.report import charts, schema, words
from silvic_ray.report.drift import compare
from silvic_ray.report.page import render_page
from silvic_ray.report.summary import summarise
from tests.customers import night, run
from tests.forests import random_forest

HOSTILE = '"><script>alert(_)</script>{{7*7}}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._texts = set(), set(), []
        html = html.replace("<wbr>", "")
        self.feed(html)
        self.text = " ".join(" ".join(self._texts).split())
        self.captions = re.findall(r"<figcaption><bdi>(.*?)</bdi>", html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)


def page_of(folder):
    return Page((folder / "out/_report.html").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return msgspec.convert(run(tmp_path_factory.mktemp("page"), night()), schema.Report)


def test_the_page_opens_with_four_answers(report):
    text = Page(render_page(report, None)).text
    answers = (
        r"Published and verified .*Did it finish\? Yes 3,000 rows published .*"
        rf"Was it verified\? Yes {report.verification.rows:,} rows matched .*"
        r"Did anything shift\? No baseline .*Where did the time go\? \d.* Scores "
    )
    assert re.search(answers, text)


def test_the_feature_that_moved_is_named_and_charted_first(tmp_path):
    run(tmp_path / "a", night())
    run(tmp_path / "b", night(seed=2, store=[4] * 3000), baseline=tmp_path / "a/out")
    page = page_of(tmp_path / "b")
    assert re.search(r"needs a look .*Did anything shift\? \d shifted store", page.text)
    assert page.captions[:2] == ["score", "store"]


def test_a_first_night_says_that_drift_was_not_measured(tmp_path):
    run(tmp_path, night(100), baseline=f"{tmp_path}/{{date-1}}")
    text = page_of(tmp_path).text
    assert re.search("Published and verified .*No baseline .*drift was not measured", text)
    assert "no usable value" not in text


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    names = [HOSTILE, "red\x1b[31m\u202e", "n" * 10_000]
    features = (Feature(names[0], True, (f"{HOSTILE}a", "b")), Feature(names[1]), Feature(names[2]))
    forest = random_forest(features=3, categorical=1, outputs=2)
    forest = replace(forest, features=features, classes=(HOSTILE, "<b>"), objective=HOSTILE)
    first, second = tmp_path / "<img src=x>", tmp_path / "<iframe>"
    reasons = {"outputs": "score,reasons", "reason_groups": {"<b>all</b>": names[2:]}}
    run(first, pa.table([["b"] * 500, [1.0] * 500, [1.0] * 500], names), model=forest, **reasons)
    table = pa.table([[HOSTILE] * 500, [None] * 500, [None] * 500], names)
    report = run(second, table, model=forest, baseline=first / "out", **reasons)

    html, page = (second / "out/_report.html").read_text(encoding="utf-8"), page_of(second)
    assert not page.tags & {"script", "img", "iframe", "b", "link", "a"}
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"url\(|@import|https?:", html)
    for shown in (
        HOSTILE,
        f"score[{HOSTILE}]",
        "<img src=x>",
        "<iframe>",
        "<b>all</b>",
        r"red\x1b[31m\u202e",
    ):
        assert shown in page.text
    for text in (html, summarise(msgspec.convert(report, schema.Report))):
        assert not re.search("\x1b|\u202e|n{200}", text)


def test_the_page_stays_small_for_5000_features(report):
    def widened(empty):
        gone = {"missing_rate": 1.0, "shares": [0.0] * len(report.features[0].shares)}
        features = [
            msgspec.structs.replace(report.features[0], name=f"f{n}", **gone if n < empty else {})
            for n in range(5000)
        ]
        return msgspec.structs.replace(report, features=features)

    before, now = widened(0), widened(2000)
    now.features[-1].points = [2 * point for point in now.features[-1].points]
    now.drift, now.warnings = compare(before, now, None), ["'f' is missing in every row"] * 2000
    html = render_page(now, before)
    assert len(html) < 50_000
    # Only three empty features get charts, which leaves room for the one that shifted.
    assert Page(html).captions[1:5] == ["f0", "f1", "f2", "f4999"]


def test_the_page_stays_small_for_1000_classes(tmp_path):
    forest = random_forest(outputs=1000, leaf_width=1000, trees=3, leaves=8, features=1)
    run(tmp_path, pa.table({"x0": forest.threshold.clip(-1e9, 1e9)}), model=forest)
    assert (tmp_path / "out/_report.html").stat().st_size < 50_000
    assert "of the first 64 of 1,000" in page_of(tmp_path).text


@pytest.mark.parametrize("shape", [{"leaves": 1}, {"categorical": 1}], ids=["constant", "codes"])
def test_one_row_of_a_bare_model_renders(tmp_path, shape):
    forest, table = random_forest(features=1, **shape), pa.table({"x0": [1.0]})
    run(tmp_path / "a", table, model=forest)
    run(tmp_path / "b", table, model=forest, baseline=tmp_path / "a/out")
    assert "Did anything shift? No No score" in page_of(tmp_path / "b").text


def columns_of(chart):
    found = re.findall(r"M([\d.]+) 100V([\d.]+)H([\d.]+)", chart.columns)
    left, level, right = np.array(found, float).T
    return (left + right) / 2, (100 - level) / 100 * chart.top


@pytest.mark.parametrize("shift", [0.0, -3.0, 1000.0])
def test_the_score_chart_puts_shares_where_its_axis_says(shift):
    bins = [shift - 8, shift + 0.0, shift + 16]
    chart = charts.score_histogram(
        schema.Scores("", bins[0], bins[2], 0, bins, [0.5, 0.3, 0.2]), None, 5
    )
    places, shares = columns_of(chart)
    (first, low), *_, (last, high) = [
        (at, float(text.replace(",", ""))) for at, text in chart.ticks
    ]
    values = low + (places - first) * (high - low) / (last - first)
    near = [shares[np.abs(values - score) < 2.5].sum() for score in bins]
    assert near == pytest.approx([0.5, 0.3, 0.2], abs=0.01)


def test_scores_that_are_not_finite_get_no_chart(report):
    report = msgspec.structs.replace(report, scores=[schema.Scores("s", None, None, None, [], [])])
    assert "Mean not finite" in Page(render_page(report, None)).text


def test_words():
    shares = [0, 1e-7, 0.00042, 0.25, 0.9996, 1]
    assert list(map(words.percent, shares)) == ["0%", "0.00001%", "0.042%", "25%", ">99.9%", "100%"]
    times = ["12 ms", "1.0 s", "1 min 0 s", "2 h 1 min"]
    assert list(map(words.duration, [0.012, 0.9996, 59.97, 7260])) == times
    assert list(map(words.number, [-0.0, 0.12345, 999.7, 2e12])) == ["0", "0.123", "1,000", "2e+12"]
