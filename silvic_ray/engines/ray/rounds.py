"""Run shards on Ray Data until all are verified, whichever workers freeze, crawl or die.

Ray Data cannot take a block back from an actor. So when only overdue shards are left, the round
ends, and a new one scores what is missing with new actors, away from the nodes that were late.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray

from silvic_ray.engines.base import Results
from silvic_ray.engines.ray.actors import unpack
from silvic_ray.engines.ray.ledger import Ledger, Overdue, Patience, Review
from silvic_ray.engines.ray.pools import on_node
from silvic_ray.engines.ray.session import last_line
from silvic_ray.engines.ray.stream import Stream
from silvic_ray.errors import RunError
from silvic_ray.state.records import Shard
from silvic_ray.worker.results import Failure, Verified

PATIENCE = Patience()
MOST_MOVES = 3
_MOST_RAY_FAILURES = 3
_MOST_EMPTY_ROUNDS = 7
_WAIT_FOR_HANDLES_S = 1.0
_AGAIN = "then run the same command again"

BuildDataset = Callable[[Sequence[Shard], Any, float, Collection[str]], Any]
"""Takes the shards, the ledger's handle, the time between pulses, and the nodes that were late."""

log = logging.getLogger(__name__)


class Rounds:
    def __init__(self, shards: Sequence[Shard], build: BuildDataset) -> None:
        self._left = {shard.number: shard for shard in shards}
        self._build = build
        self._moves: Counter[int] = Counter()
        """For each shard, how many rounds have ended while it was overdue."""
        self._warned_nodes: set[str] = set()

    def run(self) -> Results:
        overdue: list[Overdue] = []
        empty_rounds = ray_failures = 0
        while self._left:
            left_before = len(self._left)
            late_nodes = {late.node for late in overdue}
            try:
                overdue = yield from self._round(_with_more_time(empty_rounds), late_nodes)
                self._count_moves(overdue)
            except (ray.exceptions.RayError, TimeoutError) as error:
                overdue = []
                ray_failures += 1
                if ray_failures == _MOST_RAY_FAILURES:
                    raise RunError(
                        f"Ray gave up: {last_line(error)}; see Ray's logs, {_AGAIN}"
                    ) from error
                log.warning("Ray failed: %s", last_line(error))
            empty_rounds = empty_rounds + 1 if len(self._left) == left_before else 0
            self._announce_next_round(empty_rounds)

    def _round(
        self, patience: Patience, late_nodes: Collection[str]
    ) -> Generator[list[Verified | Failure], None, list[Overdue]]:
        """Yield one round's results. If the round stalls, return the shards that are overdue."""
        with ExitStack() as stack:
            here = on_node(ray.get_runtime_context().get_node_id())
            ledger: Any = ray.remote(Ledger).options(num_cpus=0, **here).remote(patience)
            stack.callback(_end_actors, ledger)
            stream = stack.enter_context(Stream())
            shards = list(self._left.values())
            stream.start(self._build(shards, ledger, patience.pulse_s, late_nodes))
            next_review = time.monotonic() + patience.pulse_s
            while self._left and not stream.is_exhausted:
                if (block := stream.next_block(patience.pulse_s / 3)) is not None:
                    yield self._new_results(unpack(block, Verified | Failure))
                if self._left and time.monotonic() >= next_review:
                    review: Review = ray.get(ledger.review.remote(), timeout=patience.start_s)
                    overdue = [late for late in review.overdue if late.shard in self._left]
                    self._warn(overdue)
                    # If a block has just come, do not end the round: more may be queued, as the
                    # caller may have been slow to ask for them.
                    if review.is_stalled and block is None:
                        if not overdue:
                            self._warn_of_idling(review.silent_nodes)
                        return overdue
                    next_review = time.monotonic() + patience.pulse_s / 3
        return []

    def _new_results(self, results: list[Verified | Failure]) -> list[Verified | Failure]:
        """The failures, and the results of shards that have not arrived before.

        A shard can arrive twice, as Ray may run a block again after a node is lost.
        """
        new: list[Verified | Failure] = []
        for result in results:
            if isinstance(result, Failure):
                new.append(result)
            elif shard := self._left.pop(result.receipt.shard.number, None):
                result.receipt.retries += self._moves[shard.number]
                new.append(result)
        return new

    def _warn(self, overdue: Sequence[Overdue]) -> None:
        """Warn only once for each node in a round, as a slow node is late with every shard."""
        for late in overdue:
            if late.node not in self._warned_nodes:
                self._warned_nodes.add(late.node)
                log.warning("%s; its shards will go to another worker", self._describe(late))

    def _warn_of_idling(self, silent_nodes: Sequence[str]) -> None:
        nodes = ", ".join(map(_node_name, silent_nodes))
        cause = f"; a worker has ended or frozen on {nodes}" if nodes else ""
        log.warning("%s: no worker has taken it up%s", next(iter(self._left.values())), cause)

    def _describe(self, late: Overdue) -> str:
        return f"{self._left[late.shard]}: its worker on {_node_name(late.node)} {late.reason}"

    def _count_moves(self, overdue: Sequence[Overdue]) -> None:
        for late in overdue:
            if self._moves[late.shard] >= MOST_MOVES and not late.is_only_slow:
                raise RunError(
                    f"{self._describe(late)}, as {MOST_MOVES} others did before it; "
                    f"check the file and the nodes, {_AGAIN}"
                )
        self._moves.update({late.shard for late in overdue})

    def _announce_next_round(self, empty_rounds: int) -> None:
        self._warned_nodes.clear()
        if first := next(iter(self._left.values()), None):
            if empty_rounds == _MOST_EMPTY_ROUNDS:
                raise RunError(
                    f"no worker has taken up {first}; free the cluster or add to it, {_AGAIN}"
                )
            others = f" and {len(self._left) - 1:,} more" if len(self._left) > 1 else ""
            log.warning("Starting new workers for %s%s", first, others)


def _node_name(node_id: str) -> str:
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    return f"node {addresses.get(node_id, '')} ({node_id[:8]})"


def _end_actors(ledger: Any) -> None:
    """Kill the round's actors. Ray Data does not, so a stuck one would keep its device."""
    with suppress(ray.exceptions.RayError):
        for worker in ray.get(ledger.handles.remote(), timeout=_WAIT_FOR_HANDLES_S):
            ray.kill(worker)
    ray.kill(ledger)


def _with_more_time(empty_rounds: int) -> Patience:
    """Longer limits after rounds that finished nothing, in case those rounds ended too soon."""
    factor = 2**empty_rounds
    return PATIENCE._replace(
        slow_s=math.inf if empty_rounds else PATIENCE.slow_s,
        stuck_s=PATIENCE.stuck_s * factor,
        idle_s=PATIENCE.idle_s * factor,
        start_s=PATIENCE.start_s * factor,
    )
