"""Find the model in a folder that MLflow or Spark saved, and the settings recorded beside it."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from silvic_ray.errors import ModelError
from silvic_ray.model.forest import Forest
from silvic_ray.model.formats.composites import with_column_names
from silvic_ray.storage import Location

# MLflow's flavors, each with the key that names its model's file.
_FLAVORS = {"lightgbm": "data", "xgboost": "data", "catboost": "data", "sklearn": "pickled_model"}
_HIDDEN = re.compile(r"(^|/)[._]")
_SPARK_MODEL = re.compile(r"model/[^/]+")


class Saved(NamedTuple):
    """A model's file, and the settings that its folder records."""

    file: Location
    missing: float | None = None
    names: tuple[str, ...] = ()
    uses_all_rounds: bool = False
    offset_column: str | None = None

    def apply(self, forest: Forest) -> Forest:
        if self.uses_all_rounds:
            forest = replace(forest, best_rounds=None)
        if self.offset_column:
            forest = replace(forest, offset_column=self.offset_column)
        forest = with_column_names(forest, self.names)
        inputs = forest.inputs
        if not inputs.named and len(self.names) == len(inputs.features):
            features = (replace(f, name=name) for f, name in zip(inputs.features, self.names))
            forest = forest.with_inputs(features=tuple(features), named=True)
        return forest.with_missing(self.missing)


def in_folder(folder: Location) -> Saved:
    names = sorted(name for name in folder.files() if not _HIDDEN.search(name))
    if "MLmodel" in names:
        return _by_mlflow(folder, names)
    if saved := _by_spark(folder, names):
        return saved
    if len(names) == 1:  # As SynapseML's `saveNativeModel` writes.
        return Saved(folder / names[0])
    raise ModelError(
        f"it is a folder of {len(names):,} files, and not a model of MLflow, xgboost.spark or "
        "SynapseML's saveNativeModel; name the model's own file or folder"
    )


def spark_settings_for(file: Location) -> Saved | None:
    """The settings in the Spark folder that this XGBoost file is in. None if it is not in one."""
    if not (match := re.fullmatch(r"(.+)/(model/part-[^/]+)", file.path)):
        return None
    folder_path, model_name = match.groups()
    folder = file.at(folder_path)
    metadata = [f"metadata/{name}" for name in (folder / "metadata").files()]
    saved = _by_spark(folder, [*metadata, model_name])
    return saved._replace(names=()) if saved else None


def _by_mlflow(folder: Location, names: Collection[str]) -> Saved:
    import yaml

    try:
        described = yaml.safe_load((folder / "MLmodel").read())
    except yaml.YAMLError as error:
        raise ValueError(f"MLmodel is not YAML: {error}") from None
    flavors = described["flavors"]
    kind = next((kind for kind in _FLAVORS if kind in flavors), None)
    if kind is None:
        raise ModelError(
            f"it has the MLflow flavors {', '.join(flavors)}, whose code may do more than add up "
            f"trees; only {', '.join(_FLAVORS)} are supported"
        )
    flavor = flavors[kind]
    name = flavor[_FLAVORS[kind]]
    if name not in names:
        raise ModelError(f"its MLmodel names the file {name!r}, which is not there; copy it again")
    signature = described.get("signature") or {}
    columns = json.loads(signature.get("inputs") or "[]")
    is_booster = kind == "xgboost" and flavor.get("model_class", "Booster").endswith("Booster")
    return Saved(
        folder / name,
        names=tuple(str(c["name"]) for c in columns if "name" in c and c["type"] != "tensor"),
        # The `predict` of XGBoost's Booster does not stop at the best round.
        uses_all_rounds=is_booster,
    )


def _by_spark(folder: Location, names: Collection[str]) -> Saved | None:
    metadata = [name for name in names if name.startswith("metadata/part-")]
    if len(metadata) != 1:
        return None
    described = json.loads((folder / metadata[0]).read())
    models = list(filter(_SPARK_MODEL.fullmatch, names))
    if not described["class"].startswith("xgboost.spark.") or len(models) != 1:
        raise ModelError(
            f"it is Spark's {described['class']}, which is not supported; give the folder of an "
            "xgboost.spark model, or one from SynapseML's saveNativeModel"
        )
    settings: dict[str, Any] = described.get("defaultParamMap", {}) | described["paramMap"]
    missing = settings.get("missing")
    return Saved(
        folder / models[0],
        missing=None if missing is None else float(missing),
        names=tuple(settings.get("features_cols") or ()),
        offset_column=settings.get("base_margin_col") or None,
    )
