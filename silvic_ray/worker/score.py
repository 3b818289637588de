"""Score a shard: read it, score it, stage its parts, and sample its rows for the verifier."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow
from silvic_ray.columns.kept import KeptTypes, common_schema, conform
from silvic_ray.scoring.bins import Bins
from silvic_ray.scoring.joint_scorer import JointScorer, ScoredBatch
from silvic_ray.scoring.scorer import Scorer
from silvic_ray.sinks.partitions import split
from silvic_ray.sinks.staging import part_stem
from silvic_ray.state.records import Part, Partition, Receipt, Shard
from silvic_ray.storage.cutoff import check_cutoff
from silvic_ray.storage.retries import noting_retries
from silvic_ray.verify.sample import (
    LEAST_ROWS_A_SHARD,
    Sample,
    encode_samples,
    generator,
    join_by_schema,
    rows_to_verify,
)
from silvic_ray.worker.instructions import Instructions
from silvic_ray.worker.profiles import ShardProfiler
from silvic_ray.worker.rejections import RejectionWriter
from silvic_ray.worker.results import Staged, timed

# A part is held in memory until it is staged, so this bounds a thread's memory.
PART_BYTES = 32 << 20
# At most this many bytes of samples travel with a shard's receipt. The rest are staged as files.
_MOST_SAMPLE_BYTES_CARRIED = 2 << 20


class ShardScorer:
    """Many threads may each score a shard at once."""

    def __init__(self, scorers: Sequence[Scorer], instructions: Instructions) -> None:
        self._instructions = instructions
        self._scorer = JointScorer(instructions.models, scorers)
        forests = [scorer.forest for scorer in scorers]
        self._request = instructions.request(forests)
        self._bins = [Bins.of(f, model.binding) for f, model in zip(forests, instructions.models)]

    def score(self, shard: Shard, on_batch: Callable[[], None] = lambda: None) -> Staged:
        with noting_retries() as retried:
            staged = self._score(shard, on_batch)
        staged.receipt.retries = len(retried)
        return staged

    def _score(self, shard: Shard, on_batch: Callable[[], None]) -> Staged:
        instructions, device = self._instructions, self._scorer.device
        receipt = Receipt(shard, instructions.key, device, instructions.verify_rate, time.time())
        writer = _ShardWriter(instructions, receipt)
        profiler = ShardProfiler(instructions, self._bins, receipt)

        def note_skipped(rows: int) -> None:
            receipt.rows_read += rows
            receipt.rows_skipped += rows
            if rows:
                on_batch()

        batches = instructions.source.batches(
            shard.pieces, self._request, receipt.extents.append, note_skipped
        )
        while True:
            check_cutoff()
            with timed(receipt, "read"):
                batch = next(batches, None)
            if batch is None:
                break
            with timed(receipt, "score"):
                scored = self._scorer.score(batch)
            with timed(receipt, "profile"):
                profiler.add(scored)
            writer.add(scored)
            on_batch()
        with timed(receipt, "profile"):
            profiler.finish()
        return writer.finish()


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

    def add(self, scored: ScoredBatch) -> None:
        instructions, receipt = self._instructions, self._receipt
        receipt.rows_read += scored.batch.rows
        if scored.bad:
            self._rejections.add(scored.rejections(instructions.identity.keep))
        if not len(scored.good):
            return
        with timed(receipt, "write"):
            identity = instructions.identity.columns(scored.batch, scored.good)
            table = scored.table(identity)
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
        """Stage the rows collected so far, as one part for each partition."""
        with timed(self._receipt, "write"):
            schema, names = common_schema(self._types), self._instructions.identity.partition_by
            table = pa.concat_tables(conform(table, schema) for table in self._tables)
            groups = split(table, names) if names else [((), np.zeros(0, np.int64))]
        with timed(self._receipt, "verify"):
            samples = join_by_schema(self._samples)
        if len(groups) == 1:
            partition, _ = groups[0]
            self._stage(table, partition, samples)
        else:
            table = table.combine_chunks()
            for partition, rows in groups:
                moved = (s.moved(_places(rows, np.array(s.positions))) for s in samples)
                self._stage(table.take(as_arrow(rows)), partition, [s for s in moved if s.rows])
        self._start_part()

    def _stage(self, table: pa.Table, partition: Partition, samples: Sequence[Sample]) -> None:
        receipt, staging = self._receipt, self._instructions.staging
        with timed(receipt, "write"):
            stem = part_stem(receipt.shard.number, len(receipt.parts))
            receipt.parts.append(staging.stage_table(stem, table, partition))
        with timed(receipt, "verify"):
            data = encode_samples(samples)
            carried = sum(len(item) for item in self._encoded_samples if isinstance(item, bytes))
            fits = carried + len(data) <= _MOST_SAMPLE_BYTES_CARRIED
            self._encoded_samples.append(data if fits else staging.stage("sample", data))


def _places(rows: NDArray[np.int64], wanted: NDArray[np.int64]) -> NDArray[np.int64]:
    """The index in `rows` of each wanted row, or -1 if it is absent. `rows` must be sorted."""
    at = np.searchsorted(rows, wanted).clip(max=len(rows) - 1)
    return np.where(rows[at] == wanted, at, -1)
