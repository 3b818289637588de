"""Build a round's Ray Dataset: blocks of shards go to the scorers, and on to the verifiers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import ray.data

from silvic_ray.engines.ray.actors import ScorerActor, ShippedForests, VerifierActor, pack
from silvic_ray.engines.ray.blocks import blocks_of
from silvic_ray.engines.ray.pools import Pool, verifier_count
from silvic_ray.engines.ray.shards import ShardWork
from silvic_ray.state.records import Shard

_BUSY_SHARE = 0.25  # See `_configure`.
# The most calls that one verifier may have in flight. The pool grows when each verifier has
# `_BUSY_SHARE` of this many. With a lower limit, a burst of short shards would start another
# verifier, which costs seconds.
_VERIFIER_CALLS = 64
_MANY_BLOCKS_AN_ACTOR = 32
_MOST_VERIFIERS_TO_COME = 64
_MOST_FAILED_STARTS = 8


@dataclass(frozen=True)
class Pipeline:
    forests: ShippedForests
    work: ShardWork
    pools: Sequence[Pool]
    can_grow: bool
    max_workers: int | None
    avoided_nodes: Collection[str]

    def dataset(self, shards: Sequence[Shard]) -> Any:
        """Each kind of device is offered every shard. The first to claim one scores it."""
        # Each kind starts at a different place in the list, so that two seldom try the same shard.
        starts = [n * len(shards) // len(self.pools) for n in range(len(self.pools))]
        first, *others = [
            self._scored([*shards[start:], *shards[:start]], pool)
            for start, pool in zip(starts, self.pools)
        ]
        scored = first.union(*others) if others else first
        # Verifiers reserve no CPU. If they did, they could wait for ever for one that scorers hold.
        return self._map(scored, VerifierActor, (), self._verifiers(len(shards)), {"num_cpus": 0})

    def _scored(self, shards: Sequence[Shard], pool: Pool) -> Any:
        threads = self.work.instructions.threads_for(pool.cores)
        most_actors = self.max_workers if self.can_grow else pool.size
        blocks = blocks_of(shards, pool.size, threads, most_actors)
        source = ray.data.from_blocks([pack(block) for block in blocks])
        _configure(source.context)
        size = min(pool.size, len(blocks))
        has_queue = len(blocks) > size
        # If an actor has several threads, a second call keeps them busy as the first call ends.
        calls = 2 if has_queue and threads > 1 else 1
        # Queue extra blocks at each actor, so that it does not sit idle. Ray Data refills a queue
        # only a few times a second, and a block whose shards have no rows is finished at once.
        if len(blocks) >= _MANY_BLOCKS_AN_ACTOR * size:
            in_flight = 4
        elif has_queue:
            in_flight = 2
        else:
            in_flight = 1
        actors = ray.data.ActorPoolStrategy(
            min_size=1,
            initial_size=size,
            max_size=min(len(blocks), most_actors or len(blocks)),
            max_tasks_in_flight_per_actor=in_flight,
            max_concurrent_calls_per_actor=calls,
            enable_true_multi_threading=calls > 1,
        )
        return self._map(source, ScorerActor, (pool.kind,), actors, pool.request)

    def _verifiers(self, shard_count: int) -> Any:
        size = min(verifier_count(self.pools, self.work.instructions.verify_rate), shard_count)
        return ray.data.ActorPoolStrategy(
            min_size=size,
            max_size=max(4 * size, _MOST_VERIFIERS_TO_COME) if self.can_grow else size,
            max_tasks_in_flight_per_actor=_VERIFIER_CALLS,
            max_concurrent_calls_per_actor=_VERIFIER_CALLS,
        )

    def _map(
        self,
        dataset: Any,
        actor: type,
        extra_arguments: tuple[Any, ...],
        strategy: Any,
        request: dict[str, Any],
    ) -> Any:
        avoided = ",".join(sorted(self.avoided_nodes))
        return dataset.map_batches(
            actor,
            batch_size=1,
            batch_format="pyarrow",
            fn_constructor_args=(self.forests, self.work, *extra_arguments),
            compute=strategy,
            label_selector={"ray.io/node-id": f"!in({avoided})"} if avoided else None,
            **request,
        )


def _configure(context: Any) -> None:
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = False
    context.max_errored_blocks = 0
    # By default, a node that is lost while its actor starts fails the whole dataset.
    context.max_consecutive_actor_init_deaths = _MOST_FAILED_STARTS
    context.execution_no_progress_timeout_s = -1  # No limit: the ledger detects a stall.
    # Ray grows a pool when its calls in flight, divided by the calls it could run at once, reach
    # this threshold. In many of our pools that ratio is at most 1, so it never reaches the default
    # of 1.75. The threshold is below 1 because such a pool cannot reach 1 while one of its actors
    # is starting, and on a frozen node a start can take a minute.
    context.autoscaling_config.actor_pool_util_upscaling_threshold = _BUSY_SHARE
    context.autoscaling_config.actor_pool_util_downscaling_threshold = _BUSY_SHARE / 2
