"""Damaged, oversized and foreign models are refused at load, since kernels check no bounds."""

import contextlib
import io
import json
import re
import zipfile

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost

from silvic_ray.errors import ModelError
from silvic_ray.model import load_forest


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.standard_normal(200), rng.integers(6, size=200)])
    y = x[:, 0] + 3 * (x[:, 1] % 2)
    options = {"verbose": -1, "num_threads": 1, "num_leaves": 4, "min_data_per_group": 5}
    text = lightgbm.train(options, lightgbm.Dataset(x, y, categorical_feature=[1]), 2)
    data = xgboost.DMatrix(x, y, feature_types=["q", "c"], enable_categorical=True)
    booster = xgboost.train({"nthread": 1, "max_depth": 2}, data, 2)
    path = tmp_path_factory.mktemp("catboost") / "model.json"
    model = catboost.CatBoostRegressor(2, depth=2, verbose=False, allow_writing_files=False)
    model.fit(x, y).save_model(str(path), format="json")
    return {
        "lightgbm": text.model_to_string().encode(),
        "json": bytes(booster.save_raw("json")),
        "ubj": bytes(booster.save_raw("ubj")),
        "catboost": path.read_bytes(),
    }


@pytest.mark.parametrize("name", ["lightgbm", "json", "ubj", "catboost"])
def test_a_cut_file_is_refused_or_the_same_model(files, name):
    data = files[name]
    whole = load_forest(data).fingerprint
    refused = 0
    for end in range(0, len(data), 13):
        try:
            assert load_forest(data[:end]).fingerprint == whole
        except ModelError:
            refused += 1
    assert refused > 0.95 * len(data) / 13


@pytest.mark.parametrize("name", ["lightgbm", "json", "ubj", "catboost"])
def test_a_changed_byte_gives_a_model_error_or_whole_trees(files, name):
    rng = np.random.default_rng(0)
    for _ in range(400):
        data = bytearray(files[name])
        data[rng.integers(len(data))] = rng.choice(list(b'0129- \n"e\0\x7f\xff'))
        with contextlib.suppress(ModelError):
            forest = load_forest(data)
            shares = np.add.reduceat(0.5**forest.leaf_depths, forest.leaf_starts[:-1])
            assert (shares == 1).all()


@pytest.mark.parametrize("name", ["lightgbm", "json", "catboost"])
def test_text_as_editors_save_it(files, name, tmp_path):
    path = tmp_path / "model.bin"
    path.write_bytes(b"\xef\xbb\xbf\n" + files[name].replace(b"\n", b" \r\n") + b"\r\n")
    assert load_forest(path).fingerprint == load_forest(files[name]).fingerprint


def test_lightgbm_with_carriage_returns_alone(files):
    forest = load_forest(files["lightgbm"].replace(b"\n", b"\r"))
    assert forest.fingerprint == load_forest(files["lightgbm"]).fingerprint


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("lightgbm", " ", "\xa0", "line 8 has no-break spaces"),
        ("lightgbm", "end of trees", "end\xa0of\xa0trees", "has no-break spaces"),
        ("lightgbm", "tree\n", "\x1b[32mtree\x1b[0m\n", "line 1 has terminal colour codes"),
        ("lightgbm", "objective=", "\x1b[01;31m\x1b[Kobjective\x1b[m=", "line 7 has terminal"),
        ("catboost", "  ", "\xa0\xa0", "line 2 has no-break spaces"),
        ("json", '"learner"', '\x1b[34;1m"learner"\x1b[0m', "line 1 has terminal colour codes"),
    ],
)
def test_text_copied_from_a_screen_is_refused_by_name(files, name, old, new, message):
    with pytest.raises(ModelError, match=message):
        load_forest(files[name].replace(old.encode(), new.encode()))


@pytest.mark.parametrize("name", ["net\xa0income", "\x1b[1mincome", "net\rincome"])
def test_an_odd_character_in_a_feature_name_is_kept_and_not_blamed(files, name):
    data = files["lightgbm"].replace(b"Column_0", name.encode())
    assert load_forest(data).features[0].name == name
    with pytest.raises(ModelError, match="truncated"):
        load_forest(data[:900])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("left_child=0 -2 -3", "tree 0 has a cycle"),
        ("left_child=1 2 3", "child index out of range"),
        ("left_child=1 2 -5", "child index out of range"),
        ("left_child=1 2 4294967295", "damaged"),
        ("left_child=1 2", "wrong number of left_child"),
        ("split_feature=0 0 2", "feature index out of range"),
        ("split_feature=0 0 -1", "feature index out of range"),
        ("threshold=0 nan 0", "NaN threshold"),
        ("threshold=9 0 0", "category set index"),
        ("leaf_value=0 0 0 1e39", "not finite"),
        ("leaf_value=0 0 0 0,5", "damaged"),
        ("cat_boundaries=0 999999999", "wrong number of cat_threshold"),
        ("num_leaves=2000000000", "splits, and the limit is"),
        ("num_tree_per_iteration=2000000000", "outputs, and the limit is"),
        ("num_tree_per_iteration=3", "whole rounds"),
        ("max_feature_idx=2000000000", "number of features"),
        ("tree_sizes=1 2 3", "number of trees"),
        ("version=v5", "v5 is not supported"),
        ("objective=binary sigmoid:nan", "not finite"),
    ],
)
def test_damaged_lightgbm(files, line, message):
    key = line.partition("=")[0]
    text = re.sub(f"(?m)^{key}=.*", line, files["lightgbm"].decode(), count=1)
    with pytest.raises(ModelError, match=message):
        load_forest(text.encode())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("left_children", 0, "cycle"),
        ("left_children", 2, "shared node"),
        ("right_children", 99, "child index out of range"),
        ("split_indices", 2**32, "out of range"),
        ("split_indices", 2, "feature index out of range"),
        ("categories", 2**24, "category set is out of range"),
        ("categories_sizes", 2**40, "category set is out of range"),
        ("categories_nodes", 99, "category set is out of range"),
    ],
)
def test_damaged_xgboost(files, key, value, message):
    document = json.loads(files["json"])
    document["learner"]["gradient_booster"]["model"]["trees"][0][key][0] = value
    with pytest.raises(ModelError, match=message):
        load_forest(json.dumps(document).encode())


@pytest.mark.parametrize("key", ["num_feature", "num_class", "size_leaf_vector"])
def test_a_huge_stated_count_is_refused_before_it_is_allocated(files, key):
    data = re.sub(f'"{key}":"\\d+"', f'"{key}":"{10**12}"', files["json"].decode())
    with pytest.raises(ModelError, match="the limit is"):
        load_forest(data.encode())


def test_a_deep_oblivious_tree_is_refused_before_it_is_expanded(files):
    document = json.loads(files["catboost"])
    document["oblivious_trees"][0]["splits"] *= 20
    with pytest.raises(ModelError, match="splits, and the limit is"):
        load_forest(json.dumps(document).encode())


def empty_zip():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model.txt", "")
    return buffer.getvalue()


FOREIGN = {
    "empty": b" \n",
    "supported format": b"id,x\n1,2\n",
    "UTF-16": "tree\n".encode("utf-16"),
    "code fence": b"```json\n{}\n```\n",
    "not a skops file": empty_zip(),
    "old binary format": b"binf\0\0\0?",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "not a saved model": b'{"name": "tree"}',
    "RecursionError": b"[" * 100_000,
}


@pytest.mark.parametrize("message", FOREIGN)
def test_other_files_are_named_for_what_they_are(message, tmp_path):
    (tmp_path / "model.txt").write_bytes(FOREIGN[message])
    with pytest.raises(ModelError, match=rf"model\.txt: .*{message}"):
        load_forest(tmp_path / "model.txt")


def test_no_model_at_all(tmp_path):
    for path, message in ((tmp_path, "a folder"), (tmp_path / "absent.txt", "no such model file")):
        with pytest.raises(ModelError, match=message):
            load_forest(path)
    with pytest.raises(ModelError, match="dict: it is not a model"):
        load_forest({})
