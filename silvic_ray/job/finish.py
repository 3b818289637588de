"""Make a job's receipts into one result: complete, of one schema, and sampled enough."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import msgspec
import pyarrow as pa

from silvic_ray.columns.kept import conform
from silvic_ray.errors import CheckError, InputError
from silvic_ray.model.forest import Forest
from silvic_ray.sinks.staging import Staging, part_stem, read_table, types_of
from silvic_ray.sources.decoding import take_rows
from silvic_ray.sources.pieces import Extent, Piece
from silvic_ray.state.journal import Journal
from silvic_ray.state.records import Part, Receipt
from silvic_ray.verify.compare import first_changed_value
from silvic_ray.verify.sample import LEAST_ROWS_A_JOB, generator, rows_to_verify
from silvic_ray.worker.instructions import Instructions
from silvic_ray.worker.recheck import rechecked
from silvic_ray.worker.verify import NOTHING_PUBLISHED, check_row_counts


def check_complete(pieces: Sequence[Piece], receipts: Sequence[Receipt]) -> None:
    """Each piece was scored once, and each file's pieces cover it with no gap and no overlap."""
    counts = Counter(piece for receipt in receipts for piece in receipt.shard.pieces)
    counts.subtract(pieces)
    for piece, surplus in counts.items():
        if surplus:
            raise CheckError(
                f"{piece.file.uri} was scored {surplus + 1} times. {NOTHING_PUBLISHED}"
            )
    for receipt in receipts:
        check_row_counts(receipt)
    extents = (pair for receipt in receipts for pair in zip(receipt.shard.pieces, receipt.extents))
    for file, pairs in groupby(extents, lambda pair: pair[0].file):
        if not _cover_file([extent for _, extent in pairs]):
            raise CheckError(f"the pieces of {file.uri} do not add up to it. {NOTHING_PUBLISHED}")


def _cover_file(extents: Sequence[Extent]) -> bool:
    end = 0
    for extent in extents:
        if extent.rows and extent.first_row != end:
            return False
        end += extent.rows
    return any(extent.is_last for extent in extents)


def with_one_schema(
    receipts: Sequence[Receipt], schema: pa.Schema, staging: Staging
) -> list[Receipt]:
    """Give the receipts, with each part that has narrower types staged again in `schema`.

    The journal keeps the original parts, not the widened ones, as a rerun may need other types.
    """

    def restaged(receipt: Receipt) -> Receipt:
        parts = [
            part if types_of(part).schema == schema else _widen(receipt, number, schema, staging)
            for number, part in enumerate(receipt.parts)
        ]
        return msgspec.structs.replace(receipt, parts=parts)

    return staging.output.map(restaged, receipts)


def _widen(receipt: Receipt, number: int, schema: pa.Schema, staging: Staging) -> Part:
    narrow = read_table(staging.output, receipt.parts[number])
    try:
        wide = conform(narrow, schema)
    except InputError as error:
        raise error.reworded(f"{receipt.shard}: {error}") from None
    part = staging.stage_table(
        part_stem(receipt.shard.number, number), wide, receipt.parts[number].partition
    )
    # The verifier has not seen these bytes, so they are compared with the verified part.
    rows, _ = rows_to_verify(generator(part.sha256), len(narrow), receipt.least_share_sampled)
    before, after = take_rows(narrow, rows), take_rows(read_table(staging.output, part), rows)
    for name in before.column_names:
        if difference := first_changed_value(after[name], before[name]):
            raise CheckError(
                f"{receipt.shard}: in a wider type, the column {name!r} is "
                f"{difference.description}. {NOTHING_PUBLISHED}"
            )
    return msgspec.structs.replace(part, is_widened=True)


def with_enough_samples(
    receipts: Sequence[Receipt],
    forests: Sequence[Forest],
    instructions: Instructions,
    journal: Journal,
) -> list[Receipt]:
    """Verify more rows of each shard whose sample is too small for the job's true row count.

    Gives all the receipts, with those of such shards updated.
    """
    share = min(LEAST_ROWS_A_JOB / sum(receipt.rows for receipt in receipts), 1)

    def sampled_enough(receipt: Receipt) -> Receipt:
        if receipt.least_share_sampled >= share:
            return receipt
        try:
            return rechecked(receipt, math.ceil(share * receipt.rows), forests, instructions)
        except CheckError as error:
            # Delete the parts, so that the next run does not reuse this receipt.
            for part in receipt.parts:
                (instructions.staging.output / part.name).remove()
            raise error.reworded(f"{error}. {NOTHING_PUBLISHED}") from None

    checked = instructions.source.location.map(sampled_enough, receipts)
    journal.add(new for old, new in zip(receipts, checked) if new != old)
    return checked
