"""The devices by name, each imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

from silvic_ray.errors import DeviceError

if TYPE_CHECKING:
    from silvic_ray.devices.base import Backend

RAY_RESOURCES = {"cpu": "CPU", "cuda": "GPU", "neuron": "neuron_cores"}


def backend(name: str) -> "Backend":
    if name not in RAY_RESOURCES:
        raise DeviceError(f"there is no device {name!r}; choose from {', '.join(RAY_RESOURCES)}")
    return cast("Backend", import_module(f"{__name__}.{name}"))
