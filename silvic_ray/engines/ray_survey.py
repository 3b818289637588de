"""Ask every node of a cluster about its devices."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray

from silvic_ray.devices import RAY_RESOURCES
from silvic_ray.engines.ray_pools import Pool, device_count, live_nodes, on_node
from silvic_ray.engines.ray_session import last_line, ray_session
from silvic_ray.errors import RunError

T = TypeVar("T")

_PATIENCE_S = 300.0


def survey(address: str | None, probe: Callable[[str], T]) -> list[tuple[str, str, int, T | None]]:
    """Each node's address, a kind of device, their count, and `probe(kind)` run holding one.

    The answer is None where no such device came free in time.
    """
    with ray_session(address):
        found = [
            (node, kind, count)
            for node in live_nodes()
            for kind in RAY_RESOURCES
            if (count := device_count(kind, node["Resources"]))
        ]
        # A worker is not used twice, because a runtime keeps the device that it first saw.
        remote: Any = ray.remote(max_calls=1, max_retries=0)(lambda kind: probe(kind))
        pending = [
            remote.options(**Pool(kind, 1, 1).shared_request, **on_node(node)).remote(kind)
            for node, kind, _ in found
        ]
        ready, _ = ray.wait(pending, num_returns=len(pending), timeout=_PATIENCE_S)
        try:
            answers = [ray.get(answer) if answer in ready else None for answer in pending]
        except ray.exceptions.RayError as error:
            raise RunError(f"a node did not answer: {last_line(error)}; see Ray's logs") from None
        return [
            (node["NodeManagerAddress"], kind, count, answer)
            for (node, kind, count), answer in zip(found, answers)
        ]
