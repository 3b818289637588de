"""Verify a shard that was scored earlier: read its input again, and compare its stored parts.

It needs no device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.errors import CheckError
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.joint_verifier import JointVerifier
from silvic_ray.sinks.partitions import split
from silvic_ray.sinks.staging import read_table
from silvic_ray.sources.base import Batch, Request
from silvic_ray.sources.decoding import take_rows
from silvic_ray.sources.files import FileSource
from silvic_ray.sources.pieces import Extent
from silvic_ray.state.records import Part, Partition, Receipt
from silvic_ray.storage import Location
from silvic_ray.verify.sample import LEAST_ROWS_A_SHARD, draw_rows, generator, take_sample
from silvic_ray.worker.instructions import Instructions
from silvic_ray.worker.rejections import RejectedRows
from silvic_ray.worker.verify import check_row_counts

# This bounds memory, as the reference holds all the values that it checks in a float64 matrix.
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Rechecker:
    verifier: JointVerifier
    source: FileSource
    request: Request
    output: Location
    seed: int

    def recheck(self, receipt: Receipt, rows: int) -> Receipt:
        """Check `rows` random rows, or all if there are fewer. Gives the updated receipt."""
        rng = generator("recheck", self.seed, receipt.shard.pieces[0])
        drawn = draw_rows(rng, receipt.rows, rows)
        rejected, stored = RejectedRows(self.output, receipt), _stored_parts(self.output, receipt)
        extents: list[Extent] = []
        skipped: list[int] = []
        rows_seen = 0
        for batch in self.source.batches(
            receipt.shard.pieces, self.request, extents.append, skipped.append
        ):
            good = rejected.good_rows(batch)
            first, end = np.searchsorted(drawn, [rows_seen, rows_seen + len(good)])
            is_drawn = np.zeros(len(good), np.bool_)
            is_drawn[drawn[first:end] - rows_seen] = True
            for partition, places in self._partitions(batch, good):
                if partition not in stored:
                    raise CheckError(f"{receipt.shard} has rows for {dict(partition)}, but no part")
                parts = stored[partition]
                self._check(batch, good[places], is_drawn[places], parts, receipt.device)
            rows_seen += len(good)
        if rows_seen != receipt.rows:
            raise CheckError(
                f"{receipt.shard} has {rows_seen:,} rows to score, "
                f"but {receipt.rows:,} were written"
            )
        if any(parts.rows_seen != parts.rows for parts in stored.values()):
            raise CheckError(f"{receipt.shard} has other rows in a partition than were written")
        checked = msgspec.structs.replace(
            receipt,
            extents=extents,
            rows_skipped=sum(skipped),
            rows_verified=len(drawn),
            least_share_sampled=len(drawn) / receipt.rows if receipt.rows else 1.0,
        )
        check_row_counts(checked)
        return checked

    def _partitions(
        self, batch: Batch, good: NDArray[np.int64]
    ) -> list[tuple[Partition, NDArray[np.int64]]]:
        """For each partition, a pair: the partition, and the indexes of its rows within `good`."""
        identity = self.verifier.identity
        if not identity.partition_by:
            return [((), np.arange(len(good)))] if len(good) else []
        return split(take_rows(identity.columns(batch, good), good), identity.partition_by)

    def _check(
        self,
        batch: Batch,
        rows: NDArray[np.int64],
        is_drawn: NDArray[np.bool_],
        parts: "_StoredParts",
        device: str,
    ) -> None:
        """Verify the drawn rows among `rows`, which are the batch's good rows in one partition."""
        start = parts.rows_seen
        parts.rows_seen += len(rows)
        positions = start + np.flatnonzero(is_drawn)  # Among all the partition's rows.
        positions = positions[positions < parts.rows]
        step = max(_VALUES_AT_ONCE // len(self.request.inputs), 1)
        for first in range(0, len(positions), step):
            for name, table, part_start, in_part in parts.holding(positions[first : first + step]):
                sample = take_sample(batch, rows[in_part - start], in_part - part_start)
                try:
                    self.verifier.check(sample, table, device)
                except CheckError as error:
                    raise error.reworded(f"{self.output / name}: {error}") from None


def rechecked(
    receipt: Receipt, rows: int, forests: Sequence[Forest], instructions: Instructions
) -> Receipt:
    """`Rechecker.recheck` with a job's settings, on at least `LEAST_ROWS_A_SHARD` rows."""
    verifier, request = instructions.verifier(forests), instructions.request(forests)
    output = instructions.staging.output
    rechecker = Rechecker(verifier, instructions.source, request, output, instructions.seed)
    return rechecker.recheck(receipt, max(rows, LEAST_ROWS_A_SHARD))


def _stored_parts(output: Location, receipt: Receipt) -> dict[Partition, "_StoredParts"]:
    by_partition: dict[Partition, list[Part]] = {}
    for part in receipt.parts:
        by_partition.setdefault(part.partition, []).append(part)
    return {partition: _StoredParts(output, parts) for partition, parts in by_partition.items()}


class _StoredParts:
    """A shard's written rows of one partition, read in order with one part in memory at a time."""

    def __init__(self, output: Location, parts: Sequence[Part]) -> None:
        self._output, self._parts = output, parts
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self.rows = int(self._starts[-1])
        self.rows_seen = 0
        """How many rows of this partition the input has given so far."""
        self._loaded_index: int | None = None
        self._loaded_table: pa.Table = None

    def holding(
        self, positions: NDArray[np.int64]
    ) -> Iterator[tuple[str, pa.Table, int, NDArray[np.int64]]]:
        """Yield (name, table, first position, positions held) for each part with any `positions`.

        A position is a row's number among all the rows of these parts.
        """
        part_indexes = np.searchsorted(self._starts, positions, side="right") - 1
        for index in np.unique(part_indexes).tolist():
            part = self._parts[index]
            if index != self._loaded_index:
                self._loaded_index, self._loaded_table = index, read_table(self._output, part)
            in_part = positions[part_indexes == index]
            yield part.name, self._loaded_table, self._starts[index], in_part
