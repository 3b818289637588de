"""Verify a shard that was scored earlier: read its input again, and compare its stored parts.

It needs no device.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.errors import CheckError
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.verifier import Verifier
from silvic_ray.sinks.staging import read_table
from silvic_ray.sources.base import Request
from silvic_ray.sources.files import FileSource
from silvic_ray.sources.pieces import Extent
from silvic_ray.state.records import Receipt
from silvic_ray.storage import Location
from silvic_ray.verify.sample import LEAST_ROWS_A_SHARD, draw_rows, generator, take_sample
from silvic_ray.worker.instructions import Instructions
from silvic_ray.worker.rejections import RejectedRows
from silvic_ray.worker.verify import check_row_counts

# The reference holds its rows as a float64 matrix.
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Rechecker:
    verifier: Verifier
    source: FileSource
    request: Request
    output: Location
    seed: int

    def recheck(self, receipt: Receipt, rows: int) -> Receipt:
        """Check so many random rows, or all there are. Gives the receipt of this check."""
        rng = generator("recheck", self.seed, receipt.shard.pieces[0])
        drawn = draw_rows(rng, receipt.rows, rows)
        rejected, parts = RejectedRows(self.output, receipt), _StoredParts(self.output, receipt)
        extents: list[Extent] = []
        step, start = max(_VALUES_AT_ONCE // len(self.verifier.features), 1), 0
        for batch in self.source.batches(receipt.shard.pieces, self.request, extents.append):
            good = rejected.good_rows(batch)
            here = drawn[slice(*np.searchsorted(drawn, [start, start + len(good)]))]
            for first in range(0, len(here), step):
                for name, table, first_row, mine in parts.holding(here[first : first + step]):
                    sample = take_sample(batch, good[mine - start], mine - first_row)
                    try:
                        self.verifier.check(sample, table, receipt.device)
                    except CheckError as error:
                        raise error.reworded(f"{self.output / name}: {error}") from None
            start += len(good)
        if start != receipt.rows:
            raise CheckError(
                f"{receipt.shard} has {start:,} rows to score, but {receipt.rows:,} were written"
            )
        checked = msgspec.structs.replace(
            receipt,
            extents=extents,
            rows_verified=len(drawn),
            least_share_sampled=len(drawn) / receipt.rows if receipt.rows else 1.0,
        )
        check_row_counts(checked)
        return checked


def rechecked(receipt: Receipt, rows: int, forest: Forest, instructions: Instructions) -> Receipt:
    """`Rechecker.recheck` with a job's settings, on at least `LEAST_ROWS_A_SHARD` rows."""
    verifier, request = instructions.verifier(forest), instructions.request(forest)
    output = instructions.staging.output
    rechecker = Rechecker(verifier, instructions.source, request, output, instructions.seed)
    return rechecker.recheck(receipt, max(rows, LEAST_ROWS_A_SHARD))


class _StoredParts:
    """A shard's written rows, read in order with one part in memory at a time."""

    def __init__(self, output: Location, receipt: Receipt) -> None:
        self._output, self._parts = output, receipt.parts
        self._starts = np.cumsum([0, *(part.rows for part in receipt.parts)])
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
