"""Output columns, transforms, and the rows whose scores cannot be written."""

import json
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from silvic_ray import InputError
from silvic_ray.model.links import Link
from silvic_ray.scoring.outputs.classes import Class
from silvic_ray.scoring.outputs.scores import Score
from silvic_ray.scoring.outputs.transforms import TRANSFORMS
from tests.forests import assert_same_bits, random_forest
from tests.nights import ROOT, example_forest


def transformed(values, *chain):
    return Score("raw_scores", 1, Link(), chain).compute(np.array(values, np.float32)[:, None])


def documented_table():
    text = (ROOT / "docs" / "output.md").read_text().partition("| Transform |")[2]
    rows = [re.findall(r"[-+\w.]+", line) for line in text.partition("\n\n")[0].splitlines()]
    return [float(cell) for cell in rows[0]], {row[0]: row[1:] for row in rows[2:]}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_documented_table(name):
    arguments, results = documented_table()
    got, want = transformed(arguments, name)[:, 0], np.array(results[name], np.float32)
    np.testing.assert_allclose(got, want, rtol=5e-3)
    zeros = want == 0
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


def test_a_chain_rounds_once():
    values = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    want = np.sqrt(np.abs(np.expm1(values.astype(np.float64)))).astype(np.float32)
    assert_same_bits(transformed(values, "expm1", "abs", "sqrt")[:, 0], want)


def test_round_away_just_below_a_half():
    assert TRANSFORMS["round-away"](np.array([np.nextafter(0.5, 0), 0.5])).tolist() == [0, 1]


def test_classes(night):
    night.run(outputs="class,score", transform="neg")
    got = night.read()
    assert got["class"].to_pylist() == [int(-score > 0.5) for score in got["score"].to_pylist()]
    raw = np.array([[0, 2, 1], [3, 3, 0]], np.float32)
    output = Class("raw_scores", pa.array(["a", "b", "c"]), Link("softmax"))
    assert output.arrays(output.compute(raw)) == [pa.array(["b", "a"])]
    assert output.reference(raw) == ["b", "a"]


def test_a_regressor_has_no_class(night):
    with pytest.raises(InputError, match="has no classes"):
        night.run(model=random_forest(), outputs="class")


@pytest.fixture
def rooted(night):
    """Options that take the square root of raw scores, and the ids for which that gives NaN."""
    ids, raw = night.expected()
    forest = replace(example_forest(), link=Link())
    options = {"model": forest, "transform": "sqrt", "outputs": "score", "max_workers": 1}
    return options, [row for row in ids if raw[row, 0] < 0]


def test_the_first_bad_row_fails_the_job(night, rooted):
    options, bad = rooted
    words = rf"0\.parquet, row {bad[0]}: column 'score' comes out NaN or infinite"
    with pytest.raises(InputError, match=words):
        night.run(**options)
    night.assert_nothing_published()


def test_bad_rows_are_set_aside_up_to_the_limit(night, rooted):
    options, bad = rooted
    with pytest.raises(InputError, match=f"more than {len(bad) - 1} rows are bad"):
        night.run(**options, max_bad_rows=len(bad) - 1)
    night.assert_nothing_published()

    report = night.run(**options, max_bad_rows=len(bad), verify_rate=1)
    assert (report["rows"], report["rows_rejected"]) == (1200 - len(bad), len(bad))
    assert sorted(night.read()["id"].to_pylist() + bad) == list(range(1200))
    files = [(night.output / name).read() for name in night.names() if name.startswith("_rejected")]
    rejected = [json.loads(line) for data in files for line in data.splitlines()]
    assert [row["kept"]["id"] for row in rejected] == bad
    assert [row["source_row"] for row in rejected] == [row % 300 for row in bad]

    with pytest.raises(InputError, match="set such rows aside"):
        night.run(**options)


def test_a_job_of_only_bad_rows_fails(night):
    with pytest.raises(InputError, match="every row is bad"):
        night.run(transform="neg,log", max_bad_rows=10_000)
