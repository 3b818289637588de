"""Run the stages on this process's threads, without Ray."""

import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from silvic_ray.engines import Results
from silvic_ray.errors import SilvicError
from silvic_ray.pipeline.prepare import Prepared
from silvic_ray.pipeline.records import Failure, Shard, Verified
from silvic_ray.pipeline.score import ShardScorer
from silvic_ray.pipeline.verify import verify_shard
from silvic_ray.predictor import usable_cores


class InlineEngine:
    name = "inline"

    def __init__(self, prepared: Prepared, device: str) -> None:
        self._prepared, self._device = prepared, device
        self._threads = prepared.job.max_workers or prepared.task.threads_for(usable_cores())

    def describe(self) -> str:
        threads = f"{self._threads} thread{'s' * (self._threads > 1)}"
        return f"{self._device} in this process, with {threads}"

    def waiting_for(self) -> str:
        return "the shards that are being scored"

    def run(self, shards: Sequence[Shard]) -> Results:
        task = self._prepared.task
        own_forest = pickle.loads(pickle.dumps(self._prepared.forest))
        scorer = ShardScorer(self._prepared.forest, task, self._device)

        def work(shard: Shard) -> Verified | Failure:
            try:
                return verify_shard(own_forest, task, scorer.score(shard))
            except SilvicError as error:
                return Failure.of(error)

        pool = ThreadPoolExecutor(self._threads)
        try:
            for future in as_completed([pool.submit(work, shard) for shard in shards]):
                yield [future.result()]
        finally:
            scorer.stopping.set()
            pool.shutdown(cancel_futures=True)
