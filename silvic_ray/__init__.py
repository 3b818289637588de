"""Fast, verified batch scoring of tree ensembles on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from silvic_ray.errors import (
    CheckError,
    DeviceError,
    InputError,
    ModelError,
    RunError,
    SilvicError,
)

if TYPE_CHECKING:
    from silvic_ray.engines.ray_dataset import score_dataset
    from silvic_ray.pipeline.run import score
    from silvic_ray.predictor import Predictor

__all__ = [
    "CheckError",
    "DeviceError",
    "InputError",
    "ModelError",
    "Predictor",
    "RunError",
    "SilvicError",
    "score",
    "score_dataset",
]

# Imported on first use, so that `--help` pays for neither Numba nor Ray.
_HOMES = {"Predictor": "predictor", "score": "pipeline.run", "score_dataset": "engines.ray_dataset"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
