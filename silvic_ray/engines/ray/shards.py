"""The actors' work in a job. A block holds descriptions of shards, and never their rows."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from silvic_ray.devices import Kind
from silvic_ray.engines.ray.actors import Step, loaded, pack, unpack
from silvic_ray.engines.ray.ledger import VERIFIER
from silvic_ray.engines.ray.pools import own_cores
from silvic_ray.engines.ray.reporting import Reporter
from silvic_ray.errors import InputError, RunError
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.scorer import Scorer
from silvic_ray.state.records import Shard
from silvic_ray.worker.instructions import Instructions
from silvic_ray.worker.results import Failure, Staged, Verified, outcome_of
from silvic_ray.worker.score import ShardScorer
from silvic_ray.worker.verify import verify_shard

MOST_CRASHES = 3
_PARTS_READ_AT_ONCE = 8


def unseen_path(path: str, node: str) -> InputError:
    return InputError(
        f"{path} is a local path that node {node} does not see; "
        "use object storage, or a file system that every node mounts"
    )


@dataclass(frozen=True)
class ShardWork:
    instructions: Instructions
    ledger: Any
    pulse_s: float

    def scoring(self, kind: Kind, load: Callable[[], list[Scorer]]) -> Step:
        reporter = Reporter(self.ledger, kind.name, self.pulse_s)
        step = _ScoringStep(self.instructions, own_cores(kind), load, reporter)
        reporter.is_loading = False
        return step

    def verifying(self, forests: Sequence[Forest]) -> Step:
        reporter = Reporter(self.ledger, VERIFIER, self.pulse_s)
        verifier, output = self.instructions.verifier(forests), self.instructions.staging.output
        verifier.warm_up()
        reporter.is_loading = False
        # The threads wait for an object store in parallel.
        threads = ThreadPoolExecutor(1 if output.is_local else _PARTS_READ_AT_ONCE)

        def verify(staged: Staged) -> Verified:
            with reporter.claimed(staged.receipt.shard) as crashes:
                _refuse_crasher(staged.receipt.shard, crashes or 0)
                return verify_shard(verifier, output, staged, reporter.count_batch)

        def outcome(item: Staged | Failure) -> Verified | Failure:
            return item if isinstance(item, Failure) else outcome_of(partial(verify, item))

        def verify_block(block: pa.Table) -> pa.Table:
            items = unpack(block, Staged | Failure)
            return pack(list(threads.map(outcome, items)))

        return verify_block


class _ScoringStep:
    """Feeds one device from many threads."""

    def __init__(
        self,
        instructions: Instructions,
        cores: int,
        load: Callable[[], list[Scorer]],
        reporter: Reporter,
    ) -> None:
        self._reporter = reporter
        self._threads = ThreadPoolExecutor(instructions.threads_for(cores))
        self._was_restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._one_suspect_at_a_time = threading.Lock()
        self._shard_scorer = loaded(lambda: _shard_scorer(instructions, load))

    def __call__(self, block: pa.Table) -> pa.Table:
        shards = unpack(block, Shard)
        outcomes = self._threads.map(lambda s: outcome_of(partial(self._score, s)), shards)
        return pack([outcome for outcome in outcomes if outcome is not None])

    def _score(self, shard: Shard) -> Staged | None:
        """None if another kind of device has the shard."""
        # Shards that were being scored at a crash are retried one at a time, so that another crash
        # is blamed on the right shard.
        turn = self._one_suspect_at_a_time if self._is_suspect(shard) else nullcontext()
        with turn, self._reporter.claimed(shard) as crashes:
            if crashes is None:
                return None
            _refuse_crasher(shard, crashes)
            staged = self._shard_scorer().score(shard, self._reporter.count_batch)
        staged.receipt.retries += crashes
        return staged

    def _is_suspect(self, shard: Shard) -> bool:
        return self._was_restarted and self._reporter.was_left_open(shard)


def _shard_scorer(instructions: Instructions, load: Callable[[], list[Scorer]]) -> ShardScorer:
    marker = instructions.staging.scratch.marker
    if marker.is_local and not Path(marker.path).exists():
        raise unseen_path(str(instructions.staging.output), ray.util.get_node_ip_address())
    return ShardScorer(load(), instructions)


def _refuse_crasher(shard: Shard, crashes: int) -> None:
    """Ray would retry a crashed call without end."""
    if crashes >= MOST_CRASHES:
        raise RunError(
            f"{shard} crashed its worker {crashes} times; check the file, the worker's memory "
            "and Ray's logs, then run the same command again"
        )
