"""Verify a staged shard: its row counts, its parts as stored, and its sampled rows."""

from collections.abc import Callable

from silvic_ray.errors import CheckError
from silvic_ray.scoring.joint_verifier import JointVerifier
from silvic_ray.sinks.staging import read_part, read_table
from silvic_ray.state.records import Receipt
from silvic_ray.storage import Location
from silvic_ray.verify.sample import LEAST_ROWS_A_SHARD, decode_samples
from silvic_ray.worker.results import Staged, Verified, timed

NOTHING_PUBLISHED = "Nothing was published; run again on another device or machine, and report this"


def verify_shard(
    verifier: JointVerifier,
    output: Location,
    staged: Staged,
    on_part: Callable[[], None] = lambda: None,
) -> Verified:
    receipt = staged.receipt
    try:
        with timed(receipt, "verify"):
            receipt.rows_verified = _check_samples(verifier, output, staged, on_part)
            check_row_counts(receipt)
        least_rows = min(receipt.rows, LEAST_ROWS_A_SHARD)
        rows_by_share = int(receipt.least_share_sampled * receipt.rows)
        if receipt.rows_verified < max(least_rows, rows_by_share):
            raise CheckError(
                f"{receipt.shard}: only {receipt.rows_verified} rows reached the verifier"
            )
    except CheckError as error:
        raise error.reworded(f"{error}. {NOTHING_PUBLISHED}") from None
    return Verified(receipt)


def _check_samples(
    verifier: JointVerifier, output: Location, staged: Staged, on_part: Callable[[], None]
) -> int:
    checked = 0
    for part, encoded in zip(staged.receipt.parts, staged.samples):
        written = read_table(output, part)
        data = encoded if isinstance(encoded, bytes) else read_part(output, encoded)
        for sample in decode_samples(data):
            verifier.check(sample, written, staged.receipt.device)
            checked += len(sample.positions)
        on_part()
    return checked


def check_row_counts(receipt: Receipt) -> None:
    """Raise unless each input row was read, and then written, rejected or skipped.

    The number of input rows comes from the extents that the input's readers gave.
    """
    stated = sum(extent.rows for extent in receipt.extents)
    if len(receipt.extents) != len(receipt.shard.pieces) or receipt.rows_read != stated:
        raise CheckError(
            f"{receipt.shard}: the input has {stated:,} rows, but {receipt.rows_read:,} were read"
        )
    if receipt.rows_read - receipt.rows_skipped != receipt.rows + receipt.rows_rejected:
        raise CheckError(
            f"{receipt.shard}: {receipt.rows_read:,} rows were read, but {receipt.rows:,} "
            f"scored and {receipt.rows_rejected:,} rejected"
        )
