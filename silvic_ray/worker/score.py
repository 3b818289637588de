"""Score a shard: read it, score it, stage its parts, and sample its rows for the verifier."""

import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from silvic_ray.columns.kept import KeptTypes, common_schema, conform
from silvic_ray.scoring.scorer import Scored, Scorer
from silvic_ray.scoring.statistics import Bins, Profiler
from silvic_ray.sinks.staging import part_stem
from silvic_ray.state.records import Part, Receipt, Shard
from silvic_ray.storage.cutoff import check_cutoff
from silvic_ray.storage.retries import noting_retries
from silvic_ray.verify.sample import (
    LEAST_ROWS_A_SHARD,
    Sample,
    encode_samples,
    generator,
    join_alike,
    rows_to_verify,
)
from silvic_ray.worker.instructions import Instructions
from silvic_ray.worker.rejections import RejectionWriter
from silvic_ray.worker.results import Staged, timed

# A part is held in memory until it is staged, so this bounds a thread's memory.
PART_BYTES = 32 << 20
_MOST_SAMPLE_BYTES_CARRIED = 2 << 20


class ShardScorer:
    """Many threads may each score a shard at once."""

    def __init__(self, scorer: Scorer, instructions: Instructions) -> None:
        self._scorer, self._instructions = scorer, instructions
        self._request = instructions.request(scorer.forest)
        self._bins = Bins.of(scorer.forest, instructions.binding)

    def score(self, shard: Shard, on_batch: Callable[[], None] = lambda: None) -> Staged:
        with noting_retries() as retried:
            staged = self._score(shard, on_batch)
        staged.receipt.retries = len(retried)
        return staged

    def _score(self, shard: Shard, on_batch: Callable[[], None]) -> Staged:
        instructions, first = self._instructions, shard.pieces[0]
        receipt = Receipt(
            shard, instructions.key, self._scorer.device, instructions.verify_rate, time.time()
        )
        writer = _ShardWriter(instructions, receipt)
        rng = generator("profile", first.file.uri, first.index)
        profiler = Profiler(self._bins, instructions.profile_share, rng)
        batches = instructions.source.batches(shard.pieces, self._request, receipt.extents.append)
        influence = None
        while True:
            check_cutoff()
            with timed(receipt, "read"):
                batch = next(batches, None)
            if batch is None:
                with timed(receipt, "profile"):
                    receipt.profile = profiler.finish().encode()
                    receipt.influence = influence.encode() if influence else b""
                return writer.finish()
            with timed(receipt, "score"):
                scored = self._scorer.score(batch, instructions.binding, instructions.outputs)
            with timed(receipt, "profile"):
                scores = scored.computed.get(instructions.score.name)
                if scores is None or scores.dtype != np.float32:
                    scores = instructions.score.compute(scored.raw_scores)
                profiler.add(scored.features, scores, scored.good)
                if scored.influence:
                    influence = scored.influence.plus(influence)
            writer.add(scored)
            on_batch()


class _ShardWriter:
    """Collects one shard's output, and stages it part by part."""

    def __init__(self, instructions: Instructions, receipt: Receipt) -> None:
        self._instructions, self._receipt = instructions, receipt
        first = receipt.shard.pieces[0]
        self._rng = generator(instructions.seed, first.file.uri, first.index)
        self._rejections = RejectionWriter(instructions.staging, receipt, instructions.max_bad_rows)
        self._encoded_samples: list[bytes | Part] = []
        self._rows_sampled = 0
        self._start_part()

    def _start_part(self) -> None:
        self._tables: list[pa.Table] = []
        self._types: dict[KeptTypes, str] = {}
        self._samples: list[Sample] = []
        self._rows = self._bytes = 0

    def add(self, scored: Scored) -> None:
        instructions, receipt = self._instructions, self._receipt
        receipt.rows_read += scored.batch.rows
        if scored.bad:
            self._rejections.add(scored.rejections(instructions.identity.keep))
        if not len(scored.good):
            return
        with timed(receipt, "write"):
            identity = instructions.identity.columns(scored.batch, scored.good)
            table = scored.table(identity, instructions.outputs)
            self._types.setdefault(KeptTypes.of(table), scored.batch.spans[0].uri)
        with timed(receipt, "verify"):
            lacking = LEAST_ROWS_A_SHARD - self._rows_sampled
            drawn, share = rows_to_verify(
                self._rng, len(scored.good), instructions.verify_share, lacking
            )
            sample = scored.sample(drawn, self._rows)
        receipt.least_share_sampled = min(receipt.least_share_sampled, share)
        self._tables.append(table)
        self._samples.append(sample)
        self._rows_sampled += len(drawn)
        self._rows += len(scored.good)
        self._bytes += table.nbytes + sample.columns.get_total_buffer_size()
        self._bytes += sum(quantity.nbytes for quantity in sample.quantities.values())
        if self._bytes >= PART_BYTES:
            self._stage_part()

    def finish(self) -> Staged:
        if self._tables:
            self._stage_part()
        self._rejections.flush()
        return Staged(self._receipt, self._encoded_samples)

    def _stage_part(self) -> None:
        receipt, staging = self._receipt, self._instructions.staging
        with timed(receipt, "write"):
            schema = common_schema(self._types)
            table = pa.concat_tables(conform(table, schema) for table in self._tables)
            stem = part_stem(receipt.shard.number, len(receipt.parts))
            receipt.parts.append(staging.stage_table(stem, table))
        with timed(receipt, "verify"):
            data = encode_samples(join_alike(self._samples))
            carried = sum(len(item) for item in self._encoded_samples if isinstance(item, bytes))
            fits = carried + len(data) <= _MOST_SAMPLE_BYTES_CARRIED
            self._encoded_samples.append(data if fits else staging.stage("sample", data))
        self._start_part()
