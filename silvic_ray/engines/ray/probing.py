"""Ask every node of a running cluster about its devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from silvic_ray.devices import KINDS
from silvic_ray.engines.ray.pools import device_count, live_nodes, on_node, request_without_cpu
from silvic_ray.engines.ray.session import last_line
from silvic_ray.errors import RunError

_PATIENCE_S = 300.0


class Answer[T](NamedTuple):
    node: str
    device: str
    device_count: int
    result: T | None
    """None if no such device came free in time."""


def probe_nodes[T](probe: Callable[[str], T]) -> list[Answer[T]]:
    """Run `probe(device)` on one device of each kind that each node declares."""
    found = [
        (node, kind, count)
        for node in live_nodes()
        for kind in KINDS.values()
        if (count := device_count(kind, node["Resources"]))
    ]
    # Each probe gets a new process, as a runtime such as CUDA keeps the device that it first saw.
    remote: Any = ray.remote(max_calls=1, max_retries=0)(lambda device: probe(device))
    pending = [
        remote.options(**request_without_cpu(kind), **on_node(node["NodeID"])).remote(kind.name)
        for node, kind, _ in found
    ]
    ready, _ = ray.wait(pending, num_returns=len(pending), timeout=_PATIENCE_S)
    try:
        results = [ray.get(result) if result in ready else None for result in pending]
    except ray.exceptions.RayError as error:
        raise RunError(f"a node did not answer: {last_line(error)}; see Ray's logs") from None
    return [
        Answer(node["NodeManagerAddress"], kind.name, count, result)
        for (node, kind, count), result in zip(found, results)
    ]
