"""Load a model of any supported format, from a file or a trained object, as a `Forest`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from silvic_ray.errors import ModelError
from silvic_ray.model import lightgbm
from silvic_ray.model.forest import Forest
from silvic_ray.storage import Location

MAX_MODEL_BYTES = 16 << 30


def load_forest(
    model: Any,
    *,
    iterations: int | None = None,
    missing: float | None = None,
    storage: Mapping[str, Any] | None = None,
) -> Forest:
    """Load a path, a URI, a model file's bytes or a trained object."""
    place = type(model).__name__
    if isinstance(model, str | os.PathLike):
        location = Location.parse(model, storage)
        place, model = str(location), _read(location)
    try:
        forest = _lower(model)
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from None
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise ModelError(
            f"{place}: the model is damaged ({type(error).__name__}: {error}); save it again"
        ) from error
    if missing is not None:
        forest = replace(forest, rules=replace(forest.rules, missing_value=missing))
    return forest if iterations is None else forest.first_rounds(iterations)


def _read(location: Location) -> bytes:
    info = location.info()
    if info is None or info["type"] == "directory":
        raise ModelError(f"{location}: there is no such model file; check the path")
    if (info["size"] or 0) > MAX_MODEL_BYTES:
        raise ModelError(f"{location}: the file is over the limit of {MAX_MODEL_BYTES >> 30} GiB")
    return location.read()


def _lower(model: Any) -> Forest:
    if isinstance(model, Forest):
        return model
    if not isinstance(model, bytes):
        return lightgbm.read(getattr(model, "booster_", model).model_to_string().encode())
    if re.match(rb"(\xef\xbb\xbf)?\s*tree\s*\n", model):
        return lightgbm.read(model)
    raise ModelError("not a model in a supported format")
