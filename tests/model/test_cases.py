"""Models with scores from their training libraries, from the folder that SILVIC_CASES names.

A case is a folder holding `case.json`, the model, `rows.parquet` and `expected.parquet`.
"""

import json
import os
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow.parquet as pq
import pytest

from silvic_ray import InputError, Predictor

FOLDER = os.environ.get("SILVIC_CASES")
CASES = sorted(path.parent for path in Path(FOLDER).glob("*/case.json")) if FOLDER else []


@pytest.mark.parametrize("folder", CASES, ids=[folder.name for folder in CASES])
def test_case(device, folder):
    case = json.loads((folder / "case.json").read_text())
    rows = pq.read_table(folder / "rows.parquet")
    if case.get("refuse") == "linear":  # Linear trees are supported, but these cases lack scores.
        booster = lightgbm.Booster(model_file=folder / case["model"])
        want = booster.predict(rows.select(booster.feature_name()).to_pandas())
        got = Predictor(folder / case["model"], device).predict(rows)
        fits = np.abs(want) < 1e30  # Larger sums overflow float32.
        np.testing.assert_allclose(got[fits], want[fits], rtol=1e-5, atol=1e-5)
        return
    if "refuse" in case:
        with pytest.raises(InputError) as refusal:
            Predictor(folder / case["model"], device).predict(rows)
        assert case["refuse"] in str(refusal.value).replace(str(folder), "")
        return
    predictor = Predictor(folder / case["model"], device)
    expected = pq.read_table(folder / "expected.parquet").to_pydict()
    raw, prediction = np.array(expected["raw"]), np.array(expected["prediction"])
    got_raw, got = predictor.predict(rows, raw=True), predictor.predict(rows)
    assert (got_raw.shape, got.shape) == (raw.shape, prediction.shape)
    assert np.abs(got_raw - raw).max() <= case["tolerance"]
    allowed = 2 * (case["tolerance"] + 1e-6) * np.maximum(1, np.abs(prediction))
    assert (np.abs(got - prediction) <= allowed).all()
    if folder.name.startswith("xgb"):
        np.testing.assert_array_equal(got_raw, raw.astype(np.float32))
