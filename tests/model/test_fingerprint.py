"""Fingerprints and raw scores stay what version 0.1.0 gave, so that its outputs stay valid.

`tests/stored/models` holds tiny models trained on random numbers. The expected values were
computed by commit 351ac3b. If one differs, fix the code: never update the value.
"""

import hashlib
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from silvic_ray import Predictor
from silvic_ray.model import fingerprint, load_forest
from silvic_ray.model.forest import Feature, Forest, InputRules
from silvic_ray.model.links import Link

STORED = Path(__file__).parents[1] / "stored" / "models"

# File, options, fingerprint, and the start of the SHA-256 of the raw scores.
PINNED = [
    (
        "catboost-lossguide.json",
        {},
        "5585dec82c5fbe620ca75975bc8a9a2305243c1c3efcec52b892ced674711eb0",
        "59b661b804d7b92c",
    ),
    (
        "catboost-symmetric.json",
        {},
        "9a06420f8a6c007feb9d3f9d052fc030c96994a8a88925e5545eff0189509ec0",
        "f77b02755c6b119b",
    ),
    (
        "catboost-symmetric.json",
        {"missing": np.nan},
        "9a06420f8a6c007feb9d3f9d052fc030c96994a8a88925e5545eff0189509ec0",
        "f77b02755c6b119b",
    ),
    (
        "lightgbm-averaged.txt",
        {},
        "ff24837eab7044cb618c75f5867a59669f9b82238cd0d462400315c0dba6da02",
        "535b83990092813b",
    ),
    (
        "lightgbm-averaged.txt",
        {"iterations": 2},
        "5b56c94e088fc6a3e3bdaf40fa683af0d27915c6ffea2433424a07371e76187a",
        "0c7392b91a6c4944",
    ),
    (
        "lightgbm-averaged.txt",
        {"iterations": np.int64(2)},
        "97b474e2edcf1513c924e59dcf9bb243fb2585a39919c6472d5b3cdb5a86ffda",
        "0c7392b91a6c4944",
    ),
    (
        "lightgbm-levels.txt",
        {},
        "0eb6dfa6f5f0037a7a9bbf12c57ea1e166cfe665a618e56f29da998778d68788",
        "d7a2eaa52159cb8b",
    ),
    (
        "lightgbm-levels.txt",
        {"missing": 0},
        "c0632b11109051a24f0469b550c8ec9a333db86d05ab87bc8f0eb7d8f2beb0be",
        "74c8d5da3b1aa630",
    ),
    (
        "sklearn-forest.skops",
        {},
        "6f4223b50102128fbc45745f87bb5a01c35c885603a2cb4327b26561a702fd93",
        "11029e408660be28",
    ),
    (
        "sklearn-forest.skops",
        {"iterations": 2},
        "04a016f7c35806fdfa63b00ccd9f85323c5ceaf55b1d887240794643a28ced52",
        "2d48a577845b44ba",
    ),
    (
        "sklearn-histogram.skops",
        {},
        "076dd4a1e4a09291bf9430a00cd71a6b2a0727f6e6138439a9296ae5db7c5878",
        "edd07bd1828f2596",
    ),
    (
        "xgboost-stopped.json",
        {},
        "b3fa33cf5bfb85e835d73269784379808e3ac3dce9b3c716476af59242699a59",
        "f9d699f3ee4b4364",
    ),
    (
        "xgboost-stopped.json",
        {"iterations": 3},
        "4bcc7c27338fa365330e957f8ae504e3e4ad876586b304a685f22db89a7379b2",
        "433af8e75937f937",
    ),
    (
        "xgboost-vectors.ubj",
        {},
        "6de773826e340b717e03d49c0393b8aac7be549d95abd63f3375f8b21c666c65",
        "9351a6536b946ed9",
    ),
    (
        "xgboost-vectors.ubj",
        {"missing": -999},
        "c886134ade61bdf6fdc8c8b5045424feb193d4ecae55a41c412212b05478e9ac",
        "c573dc3d966c3886",
    ),
    (
        "xgboost-vectors.ubj",
        {"missing": np.float32(0.1), "iterations": 1},
        "64aa2f5a895deac759d21e344066b7dc05571786f8538d7bdad5a9e30c6c0d8a",
        "5825ef4ffc13ecc8",
    ),
]
# Values that only a trained object can supply. Each is set on the forest of xgboost-vectors.ubj.
UNUSUAL_VALUES = [
    (
        {"classes": (1, 1.0, True)},
        "548b7a20508cb743ccb3bac772494ac225fd4ed07019abf0f1eaac7841cacc24",
    ),
    (
        {"unpaired_levels": ((np.nan, -0.0, np.inf, 1e22), ("\n\xa0\\",), ())},
        "85f85ae96d10a2f2033741f3e76d0d8413094779a733a0e05f99f729e12c8019",
    ),
    (
        {"best_rounds": np.int32(2)},
        "60ed945cf3394ada568c0ee844020652dfb6270c96fe4a3d81603595027ec7a3",
    ),
]
ENCODINGS = {
    Forest: fingerprint.FOREST,
    Feature: fingerprint.FEATURE,
    InputRules: fingerprint.INPUT_RULES,
    Link: fingerprint.LINK,
}


def fixed_rows(forest):
    """Rows on and beside every threshold, made with no random generator that could change."""
    columns = []
    for index, feature in enumerate(forest.features):
        if feature.categorical:
            values = np.arange(len(feature.levels or range(8)))
        else:
            cuts = forest.threshold[forest.feature == index].clip(-1e30, 1e30)
            values = np.concatenate([cuts, np.nextafter(cuts, np.inf), cuts + 0.01, [0, -999]])
        picks = np.frombuffer(hashlib.shake_128(bytes([index])).digest(500), np.uint8)
        columns.append(np.append(values, np.nan)[picks % (len(values) + 1)])
    return np.column_stack(columns)


def score_digest(forest):
    raw = Predictor(forest, threads=1).predict(fixed_rows(forest), raw=True)
    return hashlib.sha256(raw.tobytes()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("name", "options", "want_fingerprint", "want_scores"),
    PINNED,
    ids=[f"{name}{options}" for name, options, *_ in PINNED],
)
def test_a_stored_model_keeps_its_fingerprint_and_bits(
    name, options, want_fingerprint, want_scores
):
    forest = load_forest(STORED / name, **options)
    assert forest.fingerprint == want_fingerprint
    assert score_digest(forest) == want_scores


@pytest.mark.parametrize(("changes", "want"), UNUSUAL_VALUES)
def test_unusual_values_keep_their_encoding(changes, want):
    assert replace(load_forest(STORED / "xgboost-vectors.ubj"), **changes).fingerprint == want


@pytest.mark.parametrize("kind", ENCODINGS)
def test_every_field_is_encoded_or_listed_as_left_out(kind):
    encoding = ENCODINGS[kind]
    listed = [*encoding.original, *encoding.added, *encoding.left_out]
    assert sorted(listed) == sorted(field.name for field in fields(kind)), (
        "list the new field in silvic_ray/model/fingerprint.py, as its docstring describes"
    )


def test_class_names_and_field_order_do_not_count():
    def copy(item, **changes):
        values = {field.name: getattr(item, field.name) for field in reversed(fields(item))}
        return SimpleNamespace(**values | changes)

    forest = load_forest(STORED / "lightgbm-levels.txt")
    features = tuple(map(copy, forest.features))
    other = copy(forest, features=features, link=copy(forest.link), rules=copy(forest.rules))
    assert fingerprint.FOREST.digest(other) == forest.fingerprint


@pytest.mark.parametrize("method", ["encode", "digest"])
def test_an_added_field_counts_only_when_it_is_set(method):
    before = getattr(fingerprint.LINK, method)
    after = getattr(replace(fingerprint.LINK, added={"a": str.encode, "b": str.encode}), method)

    def link(a=None, b=None):
        return SimpleNamespace(**vars(Link()), a=a, b=b)

    assert after(link()) == before(Link())
    links = [link(), link(""), link("x"), link(None, "x"), link("x", "y"), link("xy", "")]
    assert len(set(map(after, links))) == len(links)
