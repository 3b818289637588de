"""Find a cluster's devices, and size an actor pool for each kind."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from silvic_ray import devices
from silvic_ray.devices import RAY_RESOURCES
from silvic_ray.errors import DeviceError, ModelError
from silvic_ray.model.forest import Forest

# How many CPU cores' scoring one device is worth, at most. It only splits work between kinds.
_WORTH_IN_CORES = {"cpu": 1, "cuda": 200, "neuron": 1}
_CORES_FED_BY_ONE_DECODER = 2.5
# The reference takes about as long for one row as a core takes for this many.
_REFERENCE_COST = 100

log = logging.getLogger(__name__)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def device_count(kind: str, resources: dict[str, float] | None = None) -> int:
    return int(
        (ray.cluster_resources() if resources is None else resources).get(RAY_RESOURCES[kind], 0)
    )


def cores_per_device(kind: str, resources: dict[str, float]) -> int:
    """A node's cores are shared out among its accelerators, to decode for them."""
    return max(int(resources.get("CPU", 0)) // max(device_count(kind, resources), 1), 1)


def own_cores(kind: str) -> int:
    """The cores that the calling actor may use."""
    here = ray.get_runtime_context().get_node_id()
    return cores_per_device(kind, next(n["Resources"] for n in ray.nodes() if n["NodeID"] == here))


@dataclass(frozen=True)
class Pool:
    kind: str
    size: int
    cores: int
    """For each actor."""

    @property
    def weight(self) -> float:
        return self.size * min(_WORTH_IN_CORES[self.kind], _CORES_FED_BY_ONE_DECODER * self.cores)

    @property
    def shared_request(self) -> dict[str, Any]:
        """Ask Ray for the device, but for no CPU, so that nothing else can block the asker."""
        if self.kind == "neuron":
            return {"num_cpus": 0, "resources": {RAY_RESOURCES[self.kind]: 1}}
        return {"num_cpus": 0, "num_gpus": int(self.kind == "cuda")}

    @property
    def request(self) -> dict[str, Any]:
        """What one of a job's actors asks Ray for."""
        return {"num_cpus": 1} if self.kind == "cpu" else self.shared_request


def find_pools(named: Sequence[str], forest: Forest, wait_s: float, most: int | None) -> list[Pool]:
    """Pools for the named kinds; or else for the accelerators that can take the forest, or CPUs."""
    kinds = (
        list(named)
        or [k for k in ("cuda", "neuron") if device_count(k) and _takes(k, forest)]
        or ["cpu"]
    )
    deadline, pools = time.monotonic() + wait_s, []
    for kind in kinds:
        devices.backend(kind).check(forest)
        if not device_count(kind):
            _wait_for(kind, deadline)
        size = max(device_count(kind), 1)
        hosts = [n["Resources"] for n in live_nodes() if device_count(kind, n["Resources"])]
        cores = min((cores_per_device(kind, resources) for resources in hosts), default=1)
        pools.append(Pool(kind, min(size, most or size), cores))
    return pools


def verifier_count(pools: Sequence[Pool], rate: float) -> int:
    """Enough to keep up, and no more than there are cores."""
    needed = math.ceil(sum(pool.weight for pool in pools) * (rate + 5e-5) * _REFERENCE_COST)
    return min(needed, sum(pool.size * pool.cores for pool in pools))


def _takes(kind: str, forest: Forest) -> bool:
    try:
        devices.backend(kind).check(forest)
    except ModelError as error:
        log.info("Not using %s: %s", kind, error)
        return False
    return True


def _wait_for(kind: str, deadline: float) -> None:
    resource = RAY_RESOURCES[kind]
    if deadline > time.monotonic():
        # A pending placement group is demand that an autoscaler acts on.
        demand = ray.util.placement_group([{resource: 1}])
        try:
            next_line = 0.0
            while not device_count(kind) and (left := deadline - time.monotonic()) > 0:
                if time.monotonic() >= next_line:
                    log.info(
                        "Waiting up to %.0f s for a node with %s (device %s)", left, resource, kind
                    )
                    next_line = time.monotonic() + 30
                time.sleep(0.25)
        finally:
            ray.util.remove_placement_group(demand)
    if not device_count(kind):
        raise DeviceError(
            f"device {kind!r} is absent: no node of the cluster has the resource {resource}; "
            "add one, or give an autoscaler more time with --wait-for-devices"
        )


def on_node(node: dict[str, Any]) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)}
