"""Run the stages on Ray Data: shard descriptors, scoring actors, then verifier actors."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.data
from ray.util.metrics import Counter

from silvic_ray.devices import RAY_RESOURCES
from silvic_ray.engines import Results
from silvic_ray.engines.ray_actors import Scorer, Verifier, pack, unpack, unseen_path
from silvic_ray.engines.ray_pools import Pool, find_pools, live_nodes, on_node, verifier_count
from silvic_ray.engines.ray_session import last_line
from silvic_ray.errors import RunError
from silvic_ray.pipeline.plan import plan_blocks
from silvic_ray.pipeline.prepare import Prepared
from silvic_ray.pipeline.records import Failure, Receipt, Shard, Verified
from silvic_ray.storage import redact

_STALL_S = 4 * 3600
_METRICS = {
    "silvic_rows": ("Rows scored", lambda receipt: receipt.rows),
    "silvic_rows_rejected": ("Bad rows set aside", lambda receipt: receipt.rows_rejected),
    "silvic_rows_verified": (
        "Rows checked against the reference",
        lambda receipt: receipt.rows_verified,
    ),
    "silvic_input_bytes": ("Bytes of input files scored", lambda receipt: receipt.shard.size),
    "silvic_retries": ("Shards tried again", lambda receipt: receipt.retries),
}


class RayEngine:
    name = "ray"

    def __init__(self, prepared: Prepared, kinds: Sequence[str], embedded: bool) -> None:
        job = prepared.job
        self._prepared, self._embedded = prepared, embedded
        wait_s = 0 if embedded else job.wait_for_devices
        self._pools = find_pools(kinds, prepared.forest, wait_s, job.max_workers)
        self._check_local_paths()
        self._counters = {
            name: Counter(name, text, ("device",)) for name, (text, _) in _METRICS.items()
        }

    def describe(self) -> str:
        pools = " and ".join(f"{pool.size} x {pool.kind}" for pool in self._pools)
        return f"{pools}, on {'an embedded Ray' if self._embedded else 'the Ray cluster'}"

    def waiting_for(self) -> str:
        total, free = ray.cluster_resources(), ray.available_resources()
        names = [RAY_RESOURCES[pool.kind] for pool in self._pools]
        use = (
            f"{total.get(n, 0) - free.get(n, 0):.0f} of {total.get(n, 0):.0f} {n}" for n in names
        )
        return f"actors to start or finish their shards (in use on the cluster: {', '.join(use)})"

    def _check_local_paths(self) -> None:
        task = self._prepared.task
        paths = [self._prepared.files[0].uri] if task.source.location.is_local else []
        if task.staging.is_local:
            marker = Path(task.run_marker.path)
            # A dry run writes no marker, and may have no folder yet.
            paths.append(str(next(path for path in (marker, *marker.parents) if path.exists())))
        here = ray.get_runtime_context().get_node_id()
        nodes = [node for node in live_nodes() if paths and node["NodeID"] != here]
        look = ray.remote(num_cpus=0)(lambda: [path for path in paths if not Path(path).exists()])
        for node, answer in [(node, look.options(**on_node(node)).remote()) for node in nodes]:
            try:
                unseen = ray.get(answer)
            except ray.exceptions.RayError:
                continue  # The node has just gone, and actors check again for themselves.
            if unseen:
                path = (
                    unseen[0]
                    if unseen[0] == self._prepared.files[0].uri
                    else str(self._prepared.output)
                )
                raise unseen_path(path, node["NodeManagerAddress"])

    def run(self, shards: Sequence[Shard]) -> Results:
        blocks = self._dataset(shards).iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        )
        try:
            for block in blocks:
                results = unpack(block, Verified | Failure)
                for result in results:
                    if isinstance(result, Verified):
                        self._count(result.receipt)
                yield results
        except (ray.exceptions.RayError, TimeoutError) as error:
            message = (
                f"Ray gave up: {last_line(error)}; see Ray's logs, then run the same command again"
            )
            raise RunError(redact(message, self._prepared.job.storage)) from error

    def _count(self, receipt: Receipt) -> None:
        for name, (_, amount) in _METRICS.items():
            if value := amount(receipt):
                self._counters[name].inc(value, {"device": receipt.device.partition(" ")[0]})

    def _dataset(self, shards: Sequence[Shard]) -> Any:
        job, task = self._prepared.job, self._prepared.task
        # In a list, so that Ray passes the reference on and each actor fetches the forest once.
        shipped = [ray.put(pickle.dumps(self._prepared.forest))]
        branches, block_count = [], 0
        for pool, share in zip(self._pools, _split(shards, self._pools)):
            if not (blocks := plan_blocks(share, pool.size, task.threads_for(pool.cores))):
                continue
            size = min(pool.size, len(blocks))
            most = size if self._embedded else min(len(blocks), job.max_workers or len(blocks))
            # With several threads, a second call keeps them busy while the first one ends.
            overlap: dict[str, Any] = {
                "max_concurrent_calls_per_actor": 2,
                "enable_true_multi_threading": True,
            }
            compute = ray.data.ActorPoolStrategy(
                min_size=1,
                initial_size=size,
                max_size=most,
                max_tasks_in_flight_per_actor=1 if len(blocks) <= size else 2,
                **(overlap if task.threads_for(pool.cores) > 1 and len(blocks) > size else {}),
            )
            source = ray.data.from_blocks([pack(block) for block in blocks])
            _configure(source.context, job.wait_for_devices)
            arguments = (shipped, task, pool.kind)
            branches.append(_stage(source, Scorer, arguments, compute, pool.request))
            block_count += len(blocks)
        scored = branches[0].union(*branches[1:]) if len(branches) > 1 else branches[0]
        size = min(verifier_count(self._pools, job.verify_rate), block_count)
        most = size if self._embedded else min(block_count, 4 * size + 12)
        compute = ray.data.ActorPoolStrategy(
            min_size=size, max_size=most, max_tasks_in_flight_per_actor=4
        )
        # With a CPU of its own, the verifier could wait for ever behind the scorers.
        return _stage(scored, Verifier, (shipped, task), compute, {"num_cpus": 0})


def _stage(
    dataset: Any, actor: type, arguments: tuple[Any, ...], compute: Any, request: dict[str, Any]
) -> Any:
    return dataset.map_batches(
        actor,
        batch_size=1,
        batch_format="pyarrow",
        fn_constructor_args=arguments,
        compute=compute,
        **request,
    )


def _configure(context: Any, wait_s: float) -> None:
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = False
    context.max_errored_blocks = 0
    context.execution_no_progress_timeout_s = max(_STALL_S, wait_s)


def _split(shards: Sequence[Shard], pools: Sequence[Pool]) -> list[list[Shard]]:
    """Give each kind of device a run of shards in proportion to its speed."""
    sizes = np.array([shard.size + 1 for shard in shards])
    weights = np.cumsum([pool.weight for pool in pools])
    owner = np.searchsorted(weights / weights[-1], (np.cumsum(sizes) - sizes / 2) / sizes.sum())
    return [[shard for shard, o in zip(shards, owner) if o == index] for index in range(len(pools))]
