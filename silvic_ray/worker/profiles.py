"""Gather a shard's statistics, for each of a job's models."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from silvic_ray.scoring.agreement import WANTED_PAIRED_ROWS, pack_scores
from silvic_ray.scoring.bins import Bins
from silvic_ray.scoring.explained import Influence
from silvic_ray.scoring.joint_scorer import ScoredBatch
from silvic_ray.scoring.statistics import Profiler, profile_share, spread_rows
from silvic_ray.state.records import Receipt
from silvic_ray.verify.sample import generator
from silvic_ray.worker.instructions import Instructions


class ShardProfiler:
    def __init__(self, instructions: Instructions, bins: Sequence[Bins], receipt: Receipt) -> None:
        first, job_rows = receipt.shard.pieces[0], instructions.expected_rows
        self._receipt = receipt
        self._rng = generator("profile", first.file.uri, first.index)
        self._profilers = [
            Profiler(
                model_bins,
                profile_share(job_rows, len(model_bins.features)),
                job_rows,
                self._rng,
                is_first=receipt.shard.number == 0,
            )
            for model_bins in bins
        ]
        self._influences: list[Influence | None] = [None] * len(bins)
        self._paired: list[list[Any]] = []
        self._paired_share = WANTED_PAIRED_ROWS / job_rows

    def add(self, batch: ScoredBatch) -> None:
        all_scores = []
        for number, (model, scored) in enumerate(zip(batch.models, batch.results)):
            scores = scored.computed.get(model.score.name)
            if scores is None or scores.dtype != np.float32:
                scores = model.score.compute(scored.raw_scores)
            self._profilers[number].add(scored.features, scores, batch.good)
            if scored.influence:
                self._influences[number] = scored.influence.plus(self._influences[number])
            all_scores.append(scores)
        if len(batch.models) > 1:
            rows = spread_rows(batch.good, self._paired_share, self._rng)
            self._paired.append([scores[rows] for scores in all_scores])

    def finish(self) -> None:
        """Store the statistics in the receipt."""
        receipt = self._receipt
        statistics = [
            (profiler.finish().encode(), influence.encode() if influence else b"")
            for profiler, influence in zip(self._profilers, self._influences)
        ]
        receipt.profile, receipt.influence = statistics[0]
        receipt.other_models = statistics[1:]
        receipt.paired_scores = pack_scores(self._paired)
