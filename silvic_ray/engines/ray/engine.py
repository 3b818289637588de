"""Run a job on Ray Data."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.metrics import Counter

from silvic_ray.devices import describe_host_work
from silvic_ray.engines.base import Results
from silvic_ray.engines.ray.actors import ShippedForests
from silvic_ray.engines.ray.pipeline import Pipeline
from silvic_ray.engines.ray.pools import (
    Pool,
    find_pools,
    is_in_cluster,
    live_nodes,
    nodes_to_avoid,
    on_node,
)
from silvic_ray.engines.ray.rounds import Rounds
from silvic_ray.engines.ray.shards import ShardWork, unseen_path
from silvic_ray.model.forest import Forest
from silvic_ray.state.records import Receipt, Shard
from silvic_ray.worker.instructions import Instructions
from silvic_ray.worker.results import Verified

_LEAST_WAIT_FOR_LOST_NODES_S = 600
_WAIT_FOR_NODES_TO_LOOK_S = 10
_METRICS: dict[str, tuple[str, Callable[[Receipt], int]]] = {
    "silvic_rows": ("Rows scored", lambda r: r.rows),
    "silvic_rows_rejected": ("Bad rows set aside", lambda r: r.rows_rejected),
    "silvic_rows_verified": ("Rows checked against the reference", lambda r: r.rows_verified),
    "silvic_input_bytes": ("Bytes of input files scored", lambda r: r.shard.size),
    "silvic_retries": ("Requests and shards tried again", lambda r: r.retries),
}


class RayEngine:
    name = "ray"

    def __init__(
        self,
        forests: Sequence[Forest],
        instructions: Instructions,
        pools: Sequence[Pool],
        is_embedded: bool,
        max_workers: int | None,
        wait_s: float,
    ) -> None:
        self._forests = forests
        self._instructions = instructions
        self._pools = pools
        self._is_embedded = is_embedded
        self._max_workers = max_workers
        self._wait_s = wait_s
        self._counters = {
            name: Counter(name, text, ("device",)) for name, (text, _) in _METRICS.items()
        }

    def describe(self) -> str:
        pools = " and ".join(f"{pool.size} x {pool.kind.name}" for pool in self._pools)
        place = "an embedded Ray" if self._is_embedded else "the Ray cluster"
        on_host = describe_host_work([p.kind.name for p in self._pools], self._instructions.needs)
        return f"{pools}, on {place}{on_host}"

    def waiting_for(self) -> str:
        total, free = ray.cluster_resources(), ray.available_resources()
        names = [pool.kind.ray_resource for pool in self._pools]
        use = (
            f"{total.get(n, 0) - free.get(n, 0):.0f} of {total.get(n, 0):.0f} {n}" for n in names
        )
        return f"actors to start or finish their shards (in use on the cluster: {', '.join(use)})"

    def check_local_paths(self, shards: Sequence[Shard]) -> None:
        """Raise unless every node sees the input and the output, where those are local paths."""
        paths = self._local_paths(shards)
        here = ray.get_runtime_context().get_node_id()
        nodes = [node for node in live_nodes() if paths and node["NodeID"] != here]
        look = ray.remote(num_cpus=0)(lambda: [path for path in paths if not Path(path).exists()])
        asked = {look.options(**on_node(node["NodeID"])).remote(): node for node in nodes}
        # A node may have frozen or gone. Actors check again for themselves.
        ready, _ = ray.wait([*asked], num_returns=len(nodes), timeout=_WAIT_FOR_NODES_TO_LOOK_S)
        for answer in ready:
            with suppress(ray.exceptions.RayError):
                if unseen := ray.get(answer):
                    raise unseen_path(paths[unseen[0]], asked[answer]["NodeManagerAddress"])

    def _local_paths(self, shards: Sequence[Shard]) -> dict[str, str]:
        """The paths that every node must see, each with the name that an error gives it."""
        staging = self._instructions.staging
        paths = {}
        if shards and self._instructions.source.location.is_local:
            file = shards[0].pieces[0].file.uri
            paths[file] = file
        if staging.output.is_local:
            marker = Path(staging.scratch.marker.path)
            # A dry run writes no marker, and may have no folder yet.
            nearest = next(path for path in (marker, *marker.parents) if path.exists())
            paths[str(nearest)] = str(staging.output)
        return paths

    def run(self, shards: Sequence[Shard]) -> Results:
        forests = ShippedForests.of(self._forests)

        def build(left: Sequence[Shard], ledger: Any, pulse_s: float, late: Collection[str]) -> Any:
            pools = self._present_pools()
            pipeline = Pipeline(
                forests,
                ShardWork(self._instructions, ledger, pulse_s),
                pools,
                can_grow=not self._is_embedded,
                max_workers=self._max_workers,
                avoided_nodes=nodes_to_avoid(late, pools),
            )
            return pipeline.dataset(left)

        with closing(Rounds(shards, build).run()) as rounds:
            for results in rounds:
                for result in results:
                    if isinstance(result, Verified):
                        self._count(result.receipt)
                yield results

    def _present_pools(self) -> list[Pool]:
        """Pools for those of the job's kinds of device that the cluster still has.

        If it has none, wait for a node with the first kind.
        """
        kinds = [pool.kind for pool in self._pools]
        wait_s = max(self._wait_s, _LEAST_WAIT_FOR_LOST_NODES_S)
        present = [kind for kind in kinds if is_in_cluster(kind)]
        return find_pools(present or kinds[:1], wait_s, self._max_workers)

    def _count(self, receipt: Receipt) -> None:
        for name, (_, amount) in _METRICS.items():
            if value := amount(receipt):
                self._counters[name].inc(value, {"device": receipt.device.partition(" ")[0]})
