"""Load a model with its training library, which then scores rows by itself."""

import codecs
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.errors import ModelError
from silvic_ray.model.forest import Forest
from silvic_ray.model.formats import packed, skops


class Native(NamedTuple):
    predict: Callable[[Any, NDArray[np.float64] | None], Any]
    """From rows and their offsets to the library's scores."""
    gives_raw_scores: bool
    """True for LightGBM, XGBoost and CatBoost. False for scikit-learn, which gives predictions."""


def load_native(data: bytes, forest: Forest, is_trusted: bool) -> Native:
    """`data` must be the file that `forest` was read from, so that our reader has checked it."""
    try:
        model = _load(packed.decompressed(data), forest.format, is_trusted)
    except ImportError as error:
        raise ModelError(f"--against-library needs {error.name}; install it") from None
    package = type(model).__module__.partition(".")[0]
    predict = _RAW_SCORERS.get(package, _by_estimator)
    return Native(partial(predict, model, forest), gives_raw_scores=package in _RAW_SCORERS)


def _load(data: bytes, library: str, is_trusted: bool) -> Any:
    if data.startswith(skops.MARK):
        return skops.load(data, is_trusted, whole=True)
    if packed.PICKLE.match(data):
        return packed.unpickled(data)
    if library == "LightGBM":
        import lightgbm

        # Drop `tree_sizes`: LightGBM aborts the process if CRLF has made its byte counts wrong.
        lines = data.decode("utf-8-sig").splitlines()
        text = "\n".join(line for line in lines if not line.startswith("tree_sizes="))
        return lightgbm.Booster(model_str=text + "\n")
    data = data.removeprefix(codecs.BOM_UTF8)
    if library == "XGBoost":
        import xgboost

        return xgboost.Booster(model_file=bytearray(data.lstrip()))
    import catboost

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        path.write_bytes(data)
        kind = "cbm" if data.startswith(b"CBM1") else "json"
        return catboost.CatBoost().load_model(str(path), format=kind)


def _by_lightgbm(model: Any, forest: Forest, rows: Any, offsets: Any) -> Any:
    booster = getattr(model, "booster_", model)
    scores = booster.predict(rows, raw_score=True, num_iteration=forest.round_count)
    return scores if offsets is None else scores.reshape(offsets.shape) + offsets


def _by_xgboost(model: Any, forest: Forest, rows: Any, offsets: Any) -> Any:
    import xgboost

    booster = model.get_booster() if hasattr(model, "get_booster") else model
    matrix = xgboost.DMatrix(rows, base_margin=offsets, feature_types=booster.feature_types)
    rounds = 0, forest.round_count
    return booster.predict(
        matrix, output_margin=True, iteration_range=rounds, validate_features=False
    )


def _by_catboost(model: Any, forest: Forest, rows: Any, offsets: Any) -> Any:
    import catboost

    pool = catboost.Pool(rows, cat_features=model.get_cat_feature_indices(), baseline=offsets)
    return catboost.CatBoost.predict(model, pool, "RawFormulaVal", ntree_end=forest.round_count)


def _by_estimator(model: Any, forest: Forest, rows: Any, offsets: Any) -> Any:
    if forest.classes is None:
        return model.predict(rows)
    # Of two classes, only the second has a score.
    return model.predict_proba(rows)[:, -forest.member_width :]


_RAW_SCORERS = {"lightgbm": _by_lightgbm, "xgboost": _by_xgboost, "catboost": _by_catboost}
