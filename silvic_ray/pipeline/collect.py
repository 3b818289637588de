"""Drive an engine over the shards, and store each verified receipt as it arrives."""

import logging
from contextlib import closing, suppress

import msgspec

from silvic_ray.engines import open_engine
from silvic_ray.errors import SilvicError
from silvic_ray.pipeline.batches import describe_rejection
from silvic_ray.pipeline.folder import Journal
from silvic_ray.pipeline.prepare import Prepared
from silvic_ray.pipeline.progress import Progress
from silvic_ray.pipeline.records import Failure, Receipt, Verified
from silvic_ray.pipeline.score import too_many_bad_rows

log = logging.getLogger(__name__)


def score_shards(prepared: Prepared) -> tuple[str, list[Receipt]]:
    """The engine's name and the new receipts. The first failure stops the rest."""
    journal, shards = Journal(prepared.output), prepared.shards
    receipts: list[Receipt] = []
    rejected = count_rejected(prepared, prepared.reused)
    prepared.task.run_marker.write(b"")
    with open_engine(prepared) as engine:
        reuse = f" ({len(prepared.reused):,} more are reused)" if prepared.reused else ""
        plural = "s" * (len(shards) > 1)
        log.info("Scoring %s shard%s%s on %s", f"{len(shards):,}", plural, reuse, engine.describe())
        with Progress(shards, engine.waiting_for) as progress, closing(engine.run(shards)) as run:
            try:
                for results in run:
                    verified = [r.receipt for r in results if isinstance(r, Verified)]
                    journal.add(verified)
                    receipts += verified
                    progress.add(verified)
                    if failures := [r.error() for r in results if isinstance(r, Failure)]:
                        raise max(failures, key=lambda error: error.exit_code)
                    rejected = count_rejected(prepared, verified, rejected)
            except BaseException:
                with suppress(SilvicError):
                    journal.flush()
                raise
            journal.flush()
    return engine.name, receipts


def count_rejected(prepared: Prepared, receipts: list[Receipt], so_far: int = 0) -> int:
    """Add up the rejected rows, and raise if they are more than the job allows."""
    total = so_far + sum(receipt.rows_rejected for receipt in receipts)
    if total > prepared.job.max_bad_rows:
        raise too_many_bad_rows(prepared.job.max_bad_rows, first_rejection(prepared, receipts))
    return total


def first_rejection(prepared: Prepared, receipts: list[Receipt]) -> str:
    part = next(receipt.rejected for receipt in receipts if receipt.rejected)
    staged = prepared.task.staging / part.staged_name
    lines = (staged if staged.info() else prepared.output / part.name).read()
    return describe_rejection(msgspec.json.decode(lines.partition(b"\n")[0]))
