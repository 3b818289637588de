"""Drive an engine over the shards, and journal each verified receipt as it arrives."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing

from silvic_ray.columns.kept import KeptTypes, common_schema
from silvic_ray.engines.base import Engine
from silvic_ray.job.progress import Progress
from silvic_ray.report import words
from silvic_ray.scoring.rejections import Rejection
from silvic_ray.sinks.partitions import MOST_PARTITIONS, too_many_partitions
from silvic_ray.sinks.staging import read_part, types_of
from silvic_ray.state.journal import Journal
from silvic_ray.state.records import Partition, Receipt, Shard
from silvic_ray.storage import Location
from silvic_ray.storage.cutoff import cleaning_up
from silvic_ray.worker.rejections import first_rejection, too_many_bad_rows
from silvic_ray.worker.results import Failure, Verified

log = logging.getLogger(__name__)


class Tally:
    """The receipts so far. `add` raises on clashing types, or too many bad rows or partitions."""

    def __init__(self, output: Location, max_bad_rows: int) -> None:
        self._output, self._max_bad_rows = output, max_bad_rows
        self._rejected = 0
        self._partitions: set[Partition] = set()
        self.receipts: list[Receipt] = []
        self.types: dict[KeptTypes, str] = {}
        """Each distinct set of column types among the parts, and the first shard that had it."""

    @property
    def in_order(self) -> list[Receipt]:
        return sorted(self.receipts, key=lambda receipt: receipt.shard.number)

    def add(self, receipts: Iterable[Receipt]) -> None:
        known = len(self.types)
        for receipt in receipts:
            self.receipts.append(receipt)
            self._rejected += receipt.rows_rejected
            for part in receipt.parts:
                self.types.setdefault(types_of(part), str(receipt.shard))
                self._partitions.add(part.partition)
        if len(self._partitions) > MOST_PARTITIONS:
            raise too_many_partitions()
        if self._rejected > self._max_bad_rows:
            raise too_many_bad_rows(self._max_bad_rows, self.first_rejection())
        if len(self.types) > known:
            common_schema(self.types)  # Raises if the types clash.

    def first_rejection(self) -> Rejection:
        part = next(receipt.rejected for receipt in self.receipts if receipt.rejected)
        return first_rejection(read_part(self._output, part))


def score_shards(engine: Engine, shards: Sequence[Shard], tally: Tally, journal: Journal) -> None:
    """Score the shards, and add their receipts to `tally` and `journal`. Stop at any failure."""
    reuse = f" ({len(tally.receipts):,} more are reused)" if tally.receipts else ""
    log.info("Scoring %s%s on %s", words.count(len(shards), "shard"), reuse, engine.describe())
    with Progress(shards, engine.waiting_for) as progress, closing(engine.run(shards)) as run:
        try:
            for results in run:
                verified = [r.receipt for r in results if isinstance(r, Verified)]
                journal.add(verified)
                progress.add(verified)
                if failures := [r.error() for r in results if isinstance(r, Failure)]:
                    raise max(failures, key=lambda error: error.exit_code)
                tally.add(verified)
        except BaseException as error:
            with cleaning_up(error):
                journal.flush()
            raise
        journal.flush()
