"""Run workers on this process's threads, without Ray."""

import copy
from collections.abc import Sequence
from concurrent.futures import as_completed
from functools import partial

from silvic_ray.devices import Kind, describe_host_work
from silvic_ray.engines.base import Results
from silvic_ray.machine import usable_cores
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.scorer import Scorer
from silvic_ray.state.records import Shard
from silvic_ray.storage.cutoff import Threads
from silvic_ray.worker.instructions import Instructions
from silvic_ray.worker.results import Verified, outcome_of
from silvic_ray.worker.score import ShardScorer
from silvic_ray.worker.verify import verify_shard


class InlineEngine:
    name = "inline"

    def __init__(
        self, forests: Sequence[Forest], instructions: Instructions, kind: Kind, threads: int | None
    ) -> None:
        self._forests = forests
        self._instructions = instructions
        self._device = kind.name
        self._threads = threads or instructions.threads_for(usable_cores())

    def describe(self) -> str:
        threads = "1 thread" if self._threads == 1 else f"{self._threads} threads"
        on_host = describe_host_work([self._device], self._instructions.needs)
        return f"{self._device} in this process, with {threads}{on_host}"

    def waiting_for(self) -> str:
        return "the shards that are being scored"

    def run(self, shards: Sequence[Shard]) -> Results:
        forests, instructions = self._forests, self._instructions
        # The verifier gets a copy of the forests that no device has touched.
        verifier = instructions.verifier(copy.deepcopy(forests))
        scorers = [Scorer(forest, self._device, test=False) for forest in forests]
        shard_scorer = ShardScorer(scorers, instructions)

        def work(shard: Shard) -> Verified:
            return verify_shard(verifier, instructions.staging.output, shard_scorer.score(shard))

        with Threads(self._threads) as threads:
            # The self-test runs beside the first shards, but no result counts until it has passed.
            self_tests = [threads.submit(scorer.self_test) for scorer in scorers]
            futures = [threads.submit(outcome_of, partial(work, shard)) for shard in shards]
            for self_test in self_tests:
                self_test.result()
            for future in as_completed(futures):
                yield [future.result()]
