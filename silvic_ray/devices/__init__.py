"""The kinds of device, and the choice among them.

To add a kind, list it in `KINDS`, and write a package of that name here that fits `base.Backend`.
Backends are imported on first use, so that naming a device costs nothing.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, cast

from silvic_ray.errors import DeviceError, InputError, ModelError

if TYPE_CHECKING:
    from silvic_ray.devices.base import Backend, Quantity
    from silvic_ray.model.forest import Forest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kind:
    name: str
    ray_resource: str
    """The name under which Ray counts such devices on a node."""
    worth_in_cores: float
    """How many CPU cores one device equals. It decides how many verifiers a job starts."""
    cores_per_actor: int | None = None
    """About how many host CPU cores one actor can keep busy. If a node has more cores than this per
    device, several actors share each device. None if a device can have only one actor."""

    @property
    def is_accelerator(self) -> bool:
        return self.ray_resource != "CPU"


CPU = Kind("cpu", "CPU", worth_in_cores=1)
_CUDA = Kind("cuda", "GPU", worth_in_cores=200, cores_per_actor=4)
_NEURON = Kind("neuron", "neuron_cores", worth_in_cores=1)
KINDS = {kind.name: kind for kind in (CPU, _CUDA, _NEURON)}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise InputError(f"there is no device {name!r}; choose from {', '.join(KINDS)}")
    return KINDS[name]


def backend(name: str) -> "Backend":
    return cast("Backend", import_module(f"{__name__}.{kind_named(name).name}"))


def label(name: str) -> str:
    """This process's device of that kind, as messages and reports name it."""
    return f"{name} ({backend(name).describe()})"


def _lacking(name: str, needs: "Collection[Quantity]") -> "list[Quantity]":
    """Those of `needs` that the device has no kernel for."""
    return sorted(set(needs) - backend(name).QUANTITIES)


def describe_host_work(names: Sequence[str], needs: "Collection[Quantity]") -> str:
    """Text for a job's plan, naming the `needs` that each device leaves to its host's CPU."""
    return "".join(
        f"; {name} has no kernel for {' or '.join(lacking)}, so its host's cores do that"
        for name in names
        if (lacking := _lacking(name, needs))
    )


def require(name: str, needs: "Collection[Quantity]") -> None:
    """Raise DeviceError if the job needs float64 scores and the device cannot compute them.

    The host could compute them, as it does for leaves and contributions, but that would leave the
    device with nothing to do.
    """
    if "float64_scores" in _lacking(name, needs):
        raise DeviceError(
            f"device {name!r} cannot add in float64, which precision 'library' needs for this "
            "model; use another device"
        )


def is_here(kind: Kind) -> bool:
    """Whether this process has such a device."""
    try:
        backend(kind.name).describe()
    except DeviceError:
        return False
    return True


def choose(
    names: Sequence[str],
    forests: "Sequence[Forest]",
    needs: "Collection[Quantity]",
    is_present: Callable[[Kind], bool],
) -> list[Kind]:
    """The kinds to score on.

    If the user gave `names`, it is those. Otherwise it is every accelerator that is present and can
    do the whole job, or else the CPU.
    """
    if names:
        return [_checked(kind_named(name), forests, needs) for name in names]
    chosen = []
    for kind in KINDS.values():
        if not (kind.is_accelerator and is_present(kind)):
            continue
        try:
            if lacking := _lacking(kind.name, needs):
                raise DeviceError(f"it has no kernel for {lacking[0]}")
            chosen.append(_checked(kind, forests, needs))
        except (DeviceError, ModelError) as error:
            log.info("Not using %s: %s", kind.name, error)
    return chosen or [CPU]


def _checked(kind: Kind, forests: "Sequence[Forest]", needs: "Collection[Quantity]") -> Kind:
    """The same kind. Raises DeviceError or ModelError if it cannot do the job."""
    require(kind.name, needs)
    for forest in forests:
        backend(kind.name).check(forest)
    return kind
