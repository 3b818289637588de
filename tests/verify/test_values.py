"""The verifier's own conversion gives the values that the scorer's does, for every column type."""

from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from silvic_ray.columns.batches import batch_features
from silvic_ray.columns.binding import name_columns
from silvic_ray.model.forest import Feature, InputRules
from silvic_ray.sources.base import Batch, Span
from silvic_ray.sources.decoding import take_rows
from silvic_ray.verify.values import feature_values
from tests.forests import random_forest

WHOLE = [0, 1, 7, None, 100]
LEVELS = [None, (7, 1, 2.5), (True, False), (2**60 + 1, 2**60), (1, 2**60 + 1)]
TEXT_LEVELS = ("NA", "New York", "São Paulo", "")
NUMBERS = [
    *(pa.array(WHOLE, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    pa.array([2**60 + 2**36 + 1, 2**60 + 1, 2**60, None, -(2**63)]),
    pa.array([2**64 - 1, None], pa.uint64()),
    pa.array(np.float16([0.1, 7, np.nan, np.inf])),
    pa.array([0.1, 2.5, None, np.nan, -np.inf], pa.float32()),
    pa.array([0.1, 1e300, -0.0, None, 7.0, 1e-50]),
    pa.array([True, None, False]),
    pa.array([Decimal("0.1"), Decimal("2.5"), Decimal(7), None, Decimal("12345678901234567.89")]),
    pa.array([Decimal(2**60), Decimal(2**60 + 1), Decimal(2**60 + 2), Decimal(7), None]),
    pa.array([2.0**60, 2.0**61]),
    pa.array(WHOLE).dictionary_encode(),
    pa.nulls(2),
]
NUMBER_CELLS = ["7", " 2.5 ", "1e-3", "TRUE", "false", "n/a", "", '"1"', "\N{MINUS SIGN}4", "inf"]
TEXT_CELLS = ["NA", "null", " New York\0", "Sa\N{COMBINING TILDE}o Paulo", "", " ", "Rome", None]


def assert_agree(column, levels, untyped=None, **rules):
    forest = replace(
        random_forest(features=1),
        features=(Feature("x", levels=levels),),
        rules=InputRules(**rules),
    )
    rows, binding = len(column), name_columns(forest)
    batch = Batch(pa.table({"x": column}), [Span("a", 0, rows)], untyped or {})
    scored = batch_features(binding, batch)
    assert not scored.bad
    sampled = take_rows(batch.columns, np.arange(rows))
    verified = feature_values(forest, binding.features, sampled, batch.untyped, rows)
    np.testing.assert_array_equal(verified, np.array(scored.values, np.float64))


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("missing", [None, 0.1, 7.0])
def test_numbers(precision, missing):
    for column in NUMBERS:
        assert_agree(column, None, precision=precision, missing_value=missing)


@pytest.mark.parametrize("levels", LEVELS[1:], ids=str)
def test_numbers_as_categories(levels):
    for column in NUMBERS:
        assert_agree(column, levels)


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.binary(), pa.large_binary()])
def test_texts(kind):
    assert_agree(pa.array(TEXT_CELLS).cast(kind), TEXT_LEVELS)


@pytest.mark.parametrize("levels", LEVELS, ids=str)
@pytest.mark.parametrize("mark", [".", ","])
def test_cells_of_numbers(levels, mark):
    cells = [cell.replace(".", mark) for cell in [*NUMBER_CELLS, str(2**60 + 1), f"1.{'0' * 25}1"]]
    assert_agree(pa.array([*cells, None]), levels, {"x": mark})


def test_cells_of_categories():
    assert_agree(pa.array(TEXT_CELLS), TEXT_LEVELS, {"x": "."})
