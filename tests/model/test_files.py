"""Models as people ship them: compressed, pickled, wrapped, and in MLflow's and Spark's folders."""

import bz2
import gzip
import json
import lzma
import sys
from functools import partial
from types import SimpleNamespace

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import skops.io
import xgboost
import yaml
from sklearn import ensemble, model_selection, pipeline

import silvic_ray
from silvic_ray import InputError, Predictor, cli
from silvic_ray.errors import ModelError
from silvic_ray.model import load_forest
from silvic_ray.model.formats import packed

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.standard_normal((300, 3)).clip(0), columns=["a", "b", "c"])
Y = ROWS["a"] - ROWS["b"] + (ROWS["c"] == 0)
CATBOOST = {"iterations": 4, "depth": 3, "verbose": 0, "allow_writing_files": False}
CLASSIFIERS = {
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=4, verbose=-1, n_jobs=1),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=4, missing=0, n_jobs=1),
    "catboost": lambda: catboost.CatBoostClassifier(**CATBOOST, thread_count=1),
    "search": lambda: model_selection.GridSearchCV(
        pipeline.Pipeline([("trees", ensemble.RandomForestClassifier(4, random_state=0))]),
        {"trees__max_depth": [1, 4]},
        cv=2,
    ),
}


def assert_scores(path, want, rows=ROWS, **options):
    np.testing.assert_allclose(Predictor(path, **options).predict(rows), want, atol=1e-6)


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def lightgbm_text():
    model = CLASSIFIERS["lightgbm"]().fit(ROWS, Y > 0.5)
    return model.booster_.model_to_string().encode()


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress]
COMPRESSORS += [lambda data, c=c: pa.compress(data, c, asbytes=True) for c in ("zstd", "lz4")]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_compressed_file(compress, monkeypatch):
    text = lightgbm_text()
    assert load_forest(compress(text)).fingerprint == load_forest(text).fingerprint
    with pytest.raises(ModelError, match="damaged"):
        load_forest(compress(text)[:-20])
    monkeypatch.setattr(packed, "MAX_MODEL_BYTES", len(text) - 1)
    with pytest.raises(ModelError, match="over the limit"):
        load_forest(compress(text))


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_wrapper_in_skops_or_in_a_trusted_pickle(name, tmp_path):
    model = CLASSIFIERS[name]().fit(ROWS, Y > 0.5)
    want = model.predict_proba(ROWS)[:, 1]
    assert_scores(skops.io.dumps(model), want)
    for level in (0, 3):
        joblib.dump(model, tmp_path / "model", compress=level)
        assert_scores(tmp_path / "model", want, trust_model=True)
        with pytest.raises(ModelError, match="--trust-model"):
            load_forest(tmp_path / "model")


def test_no_library_parses_the_model_in_a_skops_file(monkeypatch):
    model = CLASSIFIERS["lightgbm"]().fit(ROWS, np.where(Y > 0.5, "yes", "no"))
    assert load_forest(skops.io.dumps(model)).fingerprint == load_forest(model).fingerprint
    # LightGBM's own parser would abort the process.
    text = model.booster_.model_to_string().replace("leaf_value=", "leaf_valuf=", 1)
    monkeypatch.setattr(lightgbm.Booster, "model_to_string", lambda *_, **__: text)
    with pytest.raises(ModelError, match="leaf_value"):
        load_forest(skops.io.dumps(model))

    model = CLASSIFIERS["xgboost"]().fit(ROWS, Y > 0.5)
    model.get_booster = partial(xgboost.Booster, model_file="other.ubj")
    with pytest.raises(ModelError, match="not trusted"):
        load_forest(skops.io.dumps(model))


def test_an_audit_does_not_take_trust_from_the_manifest(tmp_path, capsys):
    joblib.dump(CLASSIFIERS["lightgbm"]().fit(ROWS, Y > 0.5), tmp_path / "model")
    ROWS.to_parquet(tmp_path / "rows.parquet")
    places = {"model": tmp_path / "model", "input": tmp_path / "rows.parquet"}
    silvic_ray.score(**places, output=tmp_path / "out", trust_model=True)
    assert cli.run(["verify", str(tmp_path / "out"), "--trust-model"]) == 0
    assert cli.run(["verify", str(tmp_path / "out")]) == 2
    assert "--trust-model" in capsys.readouterr().err
    assert "trust" not in (tmp_path / "out" / "_manifest.json").read_text().replace(
        str(tmp_path), ""
    )


def test_catboosts_own_format(tmp_path):
    model = CLASSIFIERS["catboost"]().fit(ROWS, Y > 0.5)
    model.save_model(path := tmp_path / "model.cbm")
    assert_scores(path, model.predict_proba(ROWS)[:, 1])
    with pytest.raises(ModelError, match="CatBoost cannot read it"):
        load_forest(path.read_bytes()[:200])


def test_expectiles():
    rows, settings = xgboost.DMatrix(ROWS, Y), {"objective": "reg:expectileerror", "nthread": 1}
    model = xgboost.train(settings | {"expectile_alpha": 0.8}, rows, 4)
    np.testing.assert_array_equal(Predictor(model).predict(ROWS), model.predict(rows))
    for seed in range(20):
        alphas = np.sort(np.random.default_rng(seed).random(4)).tolist()
        rows.set_label(Y * 3.0 ** (seed - 12))
        predictor = Predictor(
            model := xgboost.train(settings | {"expectile_alpha": alphas}, rows, 2)
        )
        want = model.predict(rows, output_margin=True)
        np.testing.assert_array_equal(predictor.predict(ROWS, raw=True), want)
        want = model.predict(rows)
        np.testing.assert_allclose(predictor.predict(ROWS), want, atol=1e-6 * abs(want).max())


def mlflow_folder(folder, flavors, data, **more):
    return put(folder, {"MLmodel": yaml.dump({"flavors": flavors, **more}), "model.bin": data})


def test_an_mlflow_booster_uses_every_round_and_its_signatures_names(tmp_path, monkeypatch):
    rows = xgboost.DMatrix(ROWS.to_numpy(), Y)
    model = xgboost.train({"nthread": 1}, rows, 6)
    model.set_attr(best_iteration="1")
    inputs = json.dumps([{"type": "double", "name": name} for name in ROWS])
    flavors = {"xgboost": {"data": "model.bin", "model_class": "xgboost.core.Booster"}}
    mlflow_folder(tmp_path, flavors, model.save_raw(), signature={"inputs": inputs})
    assert_scores(tmp_path, model.predict(rows), ROWS[["c", "a", "b"]])

    artifacts = SimpleNamespace(
        download_artifacts=lambda uri, dst_path: {"models:/m/1": tmp_path}[uri]
    )
    monkeypatch.setitem(sys.modules, "mlflow", SimpleNamespace(artifacts=artifacts))
    monkeypatch.setitem(sys.modules, "mlflow.artifacts", artifacts)
    assert_scores("models:/m/1", model.predict(rows))
    with pytest.raises(ModelError, match="models:/m/2: MLflow did not fetch it"):
        load_forest("models:/m/2")


@pytest.mark.parametrize(
    ("flavors", "message"),
    [
        ({"python_function": {}}, "flavors python_function, whose code"),
        ({"lightgbm": {"data": "../model.bin"}}, "which is not there"),
        ({"lightgbm": None}, "damaged"),
    ],
)
def test_an_mlflow_folder_is_refused_for_its_cause(flavors, message, tmp_path):
    put(tmp_path, {"model.bin": lightgbm_text()})
    with pytest.raises(ModelError, match=message):
        load_forest(mlflow_folder(tmp_path / "saved", flavors, lightgbm_text()))


def spark_folder(folder, model, name="xgboost.spark.estimator.SparkXGBRegressorModel", **settings):
    notes = {"class": name, "paramMap": settings, "defaultParamMap": {"missing": float("nan")}}
    files = {"model/part-00000": model.save_raw("json") + b"\n", "model/.part-00000.crc": "x"}
    return put(folder, files | {"metadata/part-0.txt": json.dumps(notes), "metadata/_SUCCESS": ""})


def test_a_spark_folder_and_its_part_file_keep_the_missing_value(tmp_path):
    rows = xgboost.DMatrix(ROWS.to_numpy(), Y, missing=0)
    model = xgboost.train({"nthread": 1}, rows, 4)
    spark_folder(tmp_path, model, missing=0.0, features_cols=list(ROWS))
    assert_scores(tmp_path, model.predict(rows))
    assert_scores(tmp_path / "model" / "part-00000", model.predict(rows), features=list(ROWS))
    assert load_forest(tmp_path, missing=-1).rules.missing_value == -1
    assert load_forest(spark_folder(tmp_path, model)).rules.missing_value is None
    spark_folder(tmp_path, model, base_margin_col="exposure", features_cols=list(ROWS), missing=0)
    rows = xgboost.DMatrix(ROWS.to_numpy(), missing=0, base_margin=Y)
    np.testing.assert_array_equal(
        Predictor(tmp_path).predict(ROWS.assign(exposure=Y)), model.predict(rows)
    )
    with pytest.raises(ModelError, match=r"Spark's org\.other"):
        load_forest(spark_folder(tmp_path, model, "org.other"))


def test_a_folder_of_one_part_file(tmp_path):
    put(tmp_path, {"_SUCCESS": "", "part-00000.txt": lightgbm_text()})
    assert load_forest(tmp_path).format == "LightGBM"
    with pytest.raises(ModelError, match="a folder of 2 files"):
        load_forest(put(tmp_path, {"other.txt": ""}))


def test_levels_for_a_model_that_stores_none(tmp_path):
    codes, regions = RNG.integers(0, 4, len(ROWS)), ["north", "east", "west", "south"]
    names = {"feature_names": ["a", "region"], "feature_types": ["q", "c"]}
    rows = xgboost.DMatrix(np.column_stack([ROWS["a"], codes]), Y + 3 * (codes == 3), **names)
    model = xgboost.train({"nthread": 1}, rows, 4)
    model.save_model(path := tmp_path / "model.json")
    table = pa.table({"a": ROWS["a"], "region": np.array(regions)[codes]})
    with pytest.raises(InputError, match=r"counted from 0.*`levels`"):
        Predictor(path).predict(table)
    pq.write_table(table, tmp_path / "rows.parquet")
    places = {"input": tmp_path / "rows.parquet", "output": tmp_path / "out"}
    silvic_ray.score(model=path, **places, levels={"region": regions})
    np.testing.assert_array_equal(pq.read_table(tmp_path / "out")["score"], model.predict(rows))
    assert cli.run(["verify", str(tmp_path / "out")]) == 0
    faults = {"no such": {"a": regions}, "twice": {"region": 2 * regions}}
    for message, levels in (faults | {"only 2": {"region": regions[:2]}}).items():
        with pytest.raises(ModelError, match=message):
            load_forest(path, levels=levels)
