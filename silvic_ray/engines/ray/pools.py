"""Find a cluster's devices, and size an actor pool for each kind."""

import logging
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from silvic_ray.devices import Kind
from silvic_ray.errors import DeviceTimeoutError

# A CPU worker spends about this share of its time decoding its input, and the rest scoring.
_DECODING_SHARE = 0.4
# For each row, the reference is about this many times slower than scoring on one core.
_REFERENCE_COST = 100
# Verifiers check a little more than the share asked for, as each shard's sample has a minimum size.
_EXTRA_SHARE = 5e-5
# The time to read a part back, as a fraction of the time that one core takes to score its rows.
_READ_BACK_COST = 0.03
# Each actor takes about half a gigabyte of the device's memory.
_MOST_ACTORS_A_DEVICE = 8
_POLL_INTERVAL_S = 0.25
_LOG_INTERVAL_S = 30

log = logging.getLogger(__name__)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def device_count(kind: Kind, resources: dict[str, float] | None = None) -> int:
    """The number of devices in one node's `resources` or, if that is None, in the cluster."""
    resources = ray.cluster_resources() if resources is None else resources
    return int(resources.get(kind.ray_resource, 0))


def is_in_cluster(kind: Kind) -> bool:
    return device_count(kind) > 0


def cores_per_device(kind: Kind, resources: dict[str, float]) -> int:
    """A node's CPU cores divided by its devices. These cores decode an accelerator's input."""
    return max(int(resources.get("CPU", 0)) // max(device_count(kind, resources), 1), 1)


def own_cores(kind: Kind) -> int:
    """How many cores the calling actor may use: its share of `cores_per_device`."""
    context = ray.get_runtime_context()
    node = next(n["Resources"] for n in ray.nodes() if n["NodeID"] == context.get_node_id())
    share: float = context.get_assigned_resources().get(kind.ray_resource, 1)
    return math.ceil(cores_per_device(kind, node) * share)


def request_without_cpu(kind: Kind, sharers: int = 1) -> dict[str, Any]:
    """Ray options for a share of a device. They reserve no CPU, so busy CPUs cause no wait."""
    if not kind.is_accelerator:
        return {"num_cpus": 0}
    # Ray counts resources in ten-thousandths. The share is rounded down so that all actors fit.
    share = 10_000 // sharers / 10_000
    if kind.ray_resource == "GPU":
        return {"num_cpus": 0, "num_gpus": share}
    return {"num_cpus": 0, "resources": {kind.ray_resource: share}}


@dataclass(frozen=True)
class Pool:
    kind: Kind
    size: int
    cores: int
    """How many CPU cores each actor has."""
    sharers: int = 1
    """How many actors use each device."""

    @property
    def weight(self) -> float:
        """The pool's rough speed, in CPU cores. It decides how many verifiers start."""
        scoring_speed = self.kind.worth_in_cores / self.sharers
        decoding_speed = self.cores / _DECODING_SHARE
        return self.size * min(scoring_speed, decoding_speed)

    @property
    def request(self) -> dict[str, Any]:
        """What one of a job's actors asks Ray for."""
        if self.kind.is_accelerator:
            return request_without_cpu(self.kind, self.sharers)
        return {"num_cpus": 1}


def find_pools(kinds: Sequence[Kind], wait_s: float, most_actors: int | None) -> list[Pool]:
    deadline = time.monotonic() + wait_s
    pools = []
    for kind in kinds:
        if not is_in_cluster(kind) and not _arrives(kind, deadline):
            raise DeviceTimeoutError(
                f"device {kind.name!r} is absent: no node of the cluster has the resource "
                f"{kind.ray_resource}; add one, or give an autoscaler more time with "
                "--wait-for-devices",
                device=kind.name,
                waited_s=wait_s,
            )
        count = max(device_count(kind), 1)
        hosts = [n["Resources"] for n in live_nodes() if device_count(kind, n["Resources"])]
        cores = min((cores_per_device(kind, resources) for resources in hosts), default=1)
        pools.append(size_pool(kind, count, cores, most_actors))
    return pools


def size_pool(kind: Kind, devices: int, cores: int, most_actors: int | None) -> Pool:
    """The pool for `devices` devices, each with `cores` CPU cores.

    The GIL limits how many cores one actor can keep busy, so several actors may share a device if
    its host has many cores for it.
    """
    wanted = math.ceil(cores / (kind.cores_per_actor or cores))
    sharers = min(wanted, _MOST_ACTORS_A_DEVICE)
    if most_actors:
        # Ray fills one device before the next. Allow fewer actors on each device, so that
        # `most_actors` actors are spread over all of them.
        sharers = min(sharers, max(most_actors // devices, 1))
    size = devices * sharers
    return Pool(kind, min(size, most_actors or size), math.ceil(cores / sharers), sharers)


def verifier_count(pools: Sequence[Pool], share: float) -> int:
    """How many verifiers keep up when `share` of the rows is checked. At most one for each core."""
    cost = (share + _EXTRA_SHARE) * _REFERENCE_COST + _READ_BACK_COST
    needed = math.ceil(sum(pool.weight for pool in pools) * cost)
    return min(needed, sum(pool.size * pool.cores for pool in pools))


def _arrives(kind: Kind, deadline: float) -> bool:
    if deadline <= time.monotonic():
        return False
    # A pending placement group is demand that an autoscaler acts on.
    demand = ray.util.placement_group([{kind.ray_resource: 1}])
    next_log = 0.0
    try:
        while not is_in_cluster(kind) and (left_s := deadline - time.monotonic()) > 0:
            if time.monotonic() >= next_log:
                wanted = f"{kind.ray_resource} (device {kind.name})"
                log.info("Waiting up to %.0f s for a node with %s", left_s, wanted)
                next_log = time.monotonic() + _LOG_INTERVAL_S
            time.sleep(_POLL_INTERVAL_S)
    finally:
        ray.util.remove_placement_group(demand)
    return is_in_cluster(kind)


def nodes_to_avoid(late: Collection[str], pools: Sequence[Pool]) -> set[str]:
    """The nodes whose workers were late.

    If most nodes were late, the nodes are not the cause, so none is avoided.
    """
    hosts = {
        node["NodeID"]
        for node in live_nodes()
        if any(device_count(pool.kind, node["Resources"]) for pool in pools)
    }
    avoided = hosts.intersection(late)
    return avoided if 2 * len(avoided) <= len(hosts) else set()


def on_node(node_id: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}
