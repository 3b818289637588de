"""Load a model of any supported format, from a file or a trained object, as a `Forest`."""

import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from silvic_ray.errors import ModelError
from silvic_ray.model import folders
from silvic_ray.model.forest import Forest, Level
from silvic_ray.model.formats import detect
from silvic_ray.model.formats.composites import with_column_names
from silvic_ray.model.formats.packed import MAX_MODEL_BYTES
from silvic_ray.model.pipeline.derivation import Pipeline
from silvic_ray.storage import Location

_REGISTRY_URIS = ("models:/", "runs:/")

# What a reader raises when a field of the model is absent or has the wrong type or value.
_READER_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
)


def load_forest(
    model: Any,
    *,
    iterations: int | None = None,
    missing: float | None = None,
    levels: Mapping[str, Sequence[Level]] | None = None,
    columns: Sequence[str] = (),
    trust_model: bool = False,
    storage: Mapping[str, Any] | None = None,
) -> Forest:
    """Load a path, a URI, a model file's bytes or a trained object.

    `iterations` is how many boosting rounds to use, in place of the model's best round.
    `missing` is a number to read as a missing value, in place of the one that the model records.
    `levels` lists the categories, from code 0 on, of features for which the model stores none.
    `columns` names the columns that a pipeline was fitted on, if its first step records none.
    `trust_model` allows a file that runs code as it loads.
    """
    is_path = isinstance(model, str | os.PathLike)
    shown_name = model_uri(model, storage) if is_path else type(model).__name__
    try:
        if is_path:
            with _fetched(os.fspath(model), storage) as location:
                forest = _read_file_or_folder(location, trust_model)
        else:
            forest = _as_forest(model, trust_model)
        forest = with_column_names(forest, columns)
        if isinstance(forest.inputs.derivation, Pipeline):
            _check_pipeline(forest, missing)
        forest = _with_levels(forest, levels or {}).with_missing(missing)
        _check_missing(forest)
    except ModelError as error:
        raise ModelError(f"{shown_name}: {error}") from None
    return forest.up_to_best_round() if iterations is None else forest.first_rounds(iterations)


def model_uri(model: str | os.PathLike[str], storage: Mapping[str, Any] | None) -> str:
    """The model's URI, in the form that is shown to users and stored."""
    uri = os.fspath(model)
    return uri if uri.startswith(_REGISTRY_URIS) else str(Location.parse(uri, storage))


def model_bytes(uri: str, storage: Mapping[str, Any] | None) -> bytes:
    """The bytes of the model's file. `uri` must be one that `load_forest` has accepted."""
    with _fetched(uri, storage) as location:
        info = location.info()
        if info is not None and info["type"] == "directory":
            return folders.in_folder(location).file.read()
        return location.read()


@contextmanager
def _fetched(uri: str, storage: Mapping[str, Any] | None) -> Iterator[Location]:
    if not uri.startswith(_REGISTRY_URIS):
        yield Location.parse(uri, storage)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            import mlflow.artifacts

            path = mlflow.artifacts.download_artifacts(uri, dst_path=folder)
        except Exception as error:  # Each of MLflow's stores has its own exception types.
            raise ModelError(
                f"MLflow did not fetch it ({error}); install MLflow, and check its tracking URI"
            ) from None
        yield Location.parse(path)


def _read_file_or_folder(location: Location, is_trusted: bool) -> Forest:
    if (info := location.info()) is None:
        raise ModelError("there is no such model file; check the path")
    if info["type"] == "directory":
        saved = _run_reader(folders.in_folder, location)
        return saved.apply(_read_file_or_folder(saved.file, is_trusted))
    if (info["size"] or 0) > MAX_MODEL_BYTES:
        raise ModelError(f"the file is over the limit of {MAX_MODEL_BYTES >> 30} GiB")
    forest = _as_forest(location.read(), is_trusted)
    if forest.format != "XGBoost":
        return forest
    spark_settings = _run_reader(folders.spark_settings_for, location)
    return spark_settings.apply(forest) if spark_settings else forest


def _as_forest(model: Any, is_trusted: bool) -> Forest:
    if isinstance(model, Forest):
        return model
    if not isinstance(model, bytes | bytearray):
        return _run_reader(detect.read_object, model)
    try:
        return _run_reader(partial(detect.read_bytes, is_trusted=is_trusted), bytes(model))
    except ModelError:
        _refuse_copying_damage(bytes(model))
        raise


def _check_pipeline(forest: Forest, missing: float | None) -> None:
    if not forest.inputs.features:
        raise ModelError(
            "its first step does not record the columns that it was fitted on; "
            "list them all, in order, with --features"
        )
    if missing is not None:
        raise ModelError("its own steps say which values are missing; leave --missing out")


def _with_levels(forest: Forest, levels: Mapping[str, Sequence[Level]]) -> Forest:
    if not levels:
        return forest
    features = {feature.name: feature for feature in forest.inputs.features}
    for name, listed in levels.items():
        feature = features.get(name)
        if feature is None or not feature.categorical:
            raise ModelError(f"`levels` names {name!r}, but it has no such categorical feature")
        if feature.levels is not None or forest.unpaired_levels or forest.derived_from:
            raise ModelError(f"it stores its own categories; take {name!r} out of `levels`")
        if len(set(listed)) < len(listed):
            raise ModelError(f"`levels` lists a category of {name!r} twice; list each once")
        highest = _highest_code(forest, forest.features.index(feature))
        if len(listed) <= highest:
            raise ModelError(
                f"it splits {name!r} on code {highest}, but `levels` lists only {len(listed)}; "
                "list every category, from code 0 on"
            )
    listed_features = (
        replace(f, levels=tuple(levels[f.name])) if f.name in levels else f for f in forest.features
    )
    return replace(forest, features=tuple(listed_features))


def _highest_code(forest: Forest, feature: int) -> int:
    sets = forest.category_set[(forest.feature == feature) & (forest.category_set >= 0)]
    return max((int(forest.categories(index).max(initial=0)) for index in sets), default=0)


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


def _run_reader[T](reader: Callable[[Any], T], model: Any) -> T:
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
