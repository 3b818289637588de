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
from silvic_ray.scoring.models import JointVerifier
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

# The reference holds its rows as a float64 matrix.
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
        skipped, start = [0], 0
        for batch in self.source.batches(
            receipt.shard.pieces, self.request, extents.append, skipped.append
        ):
            good = rejected.good_rows(batch)
            is_drawn = np.zeros(len(good), np.bool_)
            is_drawn[drawn[slice(*np.searchsorted(drawn, [start, start + len(good)]))] - start] = (
                True
            )
            for partition, own in self._partitions(batch, good):
                if partition not in stored:
                    raise CheckError(f"{receipt.shard} has rows for {dict(partition)}, but no part")
                self._check(batch, good[own], is_drawn[own], stored[partition], receipt.device)
            start += len(good)
        if any(parts.rows_met != parts.rows for parts in stored.values()) and start == receipt.rows:
            raise CheckError(f"{receipt.shard} has other rows in a partition than were written")
        if start != receipt.rows:
            raise CheckError(
                f"{receipt.shard} has {start:,} rows to score, but {receipt.rows:,} were written"
            )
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
        if not (identity := self.verifier.identity).partition_by:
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
        """`rows` are the batch's next rows of one partition."""
        start, step = parts.rows_met, max(_VALUES_AT_ONCE // len(self.request.inputs), 1)
        parts.rows_met += len(rows)
        positions = start + np.flatnonzero(is_drawn)
        positions = positions[positions < parts.rows]
        for first in range(0, len(positions), step):
            for name, table, first_row, mine in parts.holding(positions[first : first + step]):
                sample = take_sample(batch, rows[mine - start], mine - first_row)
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
    parts: dict[Partition, list[Part]] = {}
    for part in receipt.parts:
        parts.setdefault(part.partition, []).append(part)
    return {partition: _StoredParts(output, own) for partition, own in parts.items()}


class _StoredParts:
    """A shard's written rows of one partition, read in order with one part in memory at a time."""

    def __init__(self, output: Location, parts: Sequence[Part]) -> None:
        self._output, self._parts = output, parts
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self.rows, self.rows_met = int(self._starts[-1]), 0
        self._loaded: tuple[int, pa.Table] | None = None

    def holding(
        self, positions: NDArray[np.int64]
    ) -> Iterator[tuple[str, pa.Table, int, NDArray[np.int64]]]:
        """Yield the name, table, first row and positions of each part that has any `positions`."""
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        for owner in np.unique(owners).tolist():
            part = self._parts[owner]
            if self._loaded is None or self._loaded[0] != owner:
                self._loaded = owner, read_table(self._output, part)
            yield part.name, self._loaded[1], self._starts[owner], positions[owners == owner]
