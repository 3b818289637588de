"""Load a model of any supported format, from a file or a trained object, as a `Forest`."""

import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from silvic_ray.errors import ModelError
from silvic_ray.model.forest import Forest
from silvic_ray.model.formats import detect
from silvic_ray.storage import Location

MAX_MODEL_BYTES = 16 << 30

# What a reader raises when a field of the model is absent or has the wrong type or value.
_READER_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
    *(RecursionError, EOFError, zipfile.BadZipFile, zlib.error),
)


def load_forest(
    model: Any,
    *,
    iterations: int | None = None,
    missing: float | None = None,
    storage: Mapping[str, Any] | None = None,
) -> Forest:
    """Load a path, a URI, a model file's bytes or a trained object.

    `iterations` is how many boosting rounds to use, in place of the model's best round.
    `missing` is a number to read as a missing value, in place of the one that the model records.
    """
    place = type(model).__name__
    if isinstance(model, str | os.PathLike):
        location = Location.parse(model, storage)
        place, model = str(location), _read_file(location)
    try:
        forest = _as_forest(model).with_missing(missing)
        _check_missing(forest)
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from None
    if iterations is None and forest.best_rounds:
        iterations = min(forest.best_rounds, forest.round_count)
    return forest if iterations is None else forest.first_rounds(iterations)


def _read_file(location: Location) -> bytes:
    info = location.info()
    if info is None or info["type"] == "directory":
        raise ModelError(f"{location}: there is no such model file; check the path")
    if (info["size"] or 0) > MAX_MODEL_BYTES:
        raise ModelError(f"{location}: the file is over the limit of {MAX_MODEL_BYTES >> 30} GiB")
    return location.read()


def _as_forest(model: Any) -> Forest:
    if isinstance(model, Forest):
        return model
    if not isinstance(model, bytes | bytearray):
        return _run_reader(detect.read_object, model)
    try:
        return _run_reader(detect.read_bytes, bytes(model))
    except ModelError:
        _refuse_copying_damage(bytes(model))
        raise


def _refuse_copying_damage(data: bytes) -> None:
    """If the file loads without its terminal colours and no-break spaces, blame them for the error.

    The cleaned model is never used, because a feature's name or a category may really have them.
    """
    damage = detect.copying_damage(data)
    if damage is None:
        return
    try:
        _run_reader(detect.read_bytes, damage.cleaned)
    except ModelError:
        return
    raise ModelError(
        f"line {damage.line} has {damage.what}, as text copied from a screen often does; "
        "use the file that the training library saved"
    )


def _run_reader(reader: Callable[[Any], Forest], model: Any) -> Forest:
    try:
        # No warning is needed for a number that overflows: `Forest` refuses it with a message.
        with np.errstate(all="ignore"):
            return reader(model)
    except ModelError:
        raise
    except _READER_ERRORS as error:
        raise ModelError(
            f"the model is damaged ({type(error).__name__}: {error!s:.200}); copy or save it again"
        ) from None


def _check_missing(forest: Forest) -> None:
    """Refuse an XGBoost model whose missing value is also one of its category codes.

    XGBoost compares `missing` with the category codes of the data frame that it is scoring. Only
    then does it convert them to the category codes used in training. So which category counts as
    missing depends on the frame.
    """
    value = forest.rules.missing_value
    if forest.format != "XGBoost" or value is None or not value.is_integer():
        return
    for feature in forest.features:
        if 0 <= value < len(feature.levels or ()):
            raise ModelError(
                f"the missing value {value:g} is also a category code of {feature.name!r}, so "
                "XGBoost's scores depend on the order of a frame's categories; "
                "train with NaN for missing values"
            )
