"""Decide which earlier work is reused, and which shards are left to score."""

import logging
import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec
import pyarrow as pa

from silvic_ray.columns.kept import portable
from silvic_ray.errors import CheckError, InputError
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.identity import Identity
from silvic_ray.scoring.statistics import Profile
from silvic_ray.sinks.folder.contents import Contents
from silvic_ray.sinks.staging import faults_of, types_of
from silvic_ray.sources.bundling import bundle
from silvic_ray.sources.cutting import shard_bytes
from silvic_ray.sources.pieces import Piece
from silvic_ray.state.records import Receipt, Shard
from silvic_ray.worker.instructions import Instructions
from silvic_ray.worker.recheck import rechecked

_MOST_FILES_A_SHARD = 512

log = logging.getLogger(__name__)


def intact_receipts(
    contents: Contents, pieces: Sequence[Piece], key: str, verify_rate: float
) -> list[Receipt]:
    """Receipts of this job, in input order, whose parts still match their checksums."""
    receipts = sorted(
        _disjoint(contents, pieces, key, verify_rate), key=lambda receipt: receipt.shard.number
    )
    parts = [part for receipt in receipts for part in receipt.files]
    faults = dict(zip(parts, faults_of(contents.output, contents.listing, parts)))
    for fault in [*contents.journal_faults, *filter(None, faults.values())]:
        log.warning("%s, so that work is done again", fault)
    return [receipt for receipt in receipts if not any(map(faults.get, receipt.files))]


def _disjoint(
    contents: Contents, pieces: Sequence[Piece], key: str, verify_rate: float
) -> Iterator[Receipt]:
    """Yield this job's receipts whose pieces are still consecutive in the input.

    If two receipts share a piece, only the first is used.
    """
    free = {piece: number for number, piece in enumerate(pieces)}
    for receipt in contents.receipts:
        is_reusable = (
            receipt.key == key
            and receipt.verify_rate >= verify_rate
            and all(part.name in contents.listing for part in receipt.files)
        )
        scored = receipt.shard.pieces
        if not is_reusable or not scored or not all(piece in free for piece in scored):
            continue
        first = free[scored[0]]
        if [free[piece] for piece in scored] == list(range(first, first + len(scored))):
            for piece in scored:
                del free[piece]
            yield msgspec.structs.replace(receipt, shard=Shard(first, scored))


def reusable_receipts(
    receipts: Sequence[Receipt], forests: Sequence[Forest], instructions: Instructions
) -> list[Receipt]:
    """The receipts that may go into a new result.

    A receipt is dropped if its kept columns were widened to match another shard's types, because
    that other shard may have changed since.

    Release 0.1.0 did not verify reading, converting or writing, and its receipts had no checksum.
    Its shards are therefore verified again, and left to be scored if they fail.
    """
    names = instructions.columns

    def screened(receipt: Receipt) -> Receipt | None:
        try:
            schemas = [types_of(part).schema for part in receipt.parts]
            if any(s.names != names for s in schemas) or any(p.is_widened for p in receipt.parts):
                return None
            if receipt.extents:  # Only a receipt of release 0.1.0 has none.
                return receipt
            if not all(_has_todays_types(s, instructions.identity) for s in schemas):
                return None
            Profile.decode(receipt.profile)  # Raises if it is damaged.
            rows = math.ceil(instructions.verify_share * receipt.rows)
            return rechecked(receipt, rows, forests, instructions)
        except (CheckError, InputError, zlib.error, pa.ArrowException, OSError) as error:
            log.warning("%s is scored again: %s", receipt.shard, error)
            return None

    return list(filter(None, instructions.source.location.map(screened, receipts)))


def _has_todays_types(schema: pa.Schema, identity: Identity) -> bool:
    """Whether a stored part's kept columns have the types that this release would write.

    Release 0.1.0 wrote INT96 timestamps as nanoseconds, which corrupted those outside the years
    1677 to 2262. Such rows are rare, so verifying a sample would miss them.
    """
    kept = pa.Table.from_batches([], schema).select([] if identity.is_origin else identity.names)
    return bool(portable(kept).schema.types == kept.schema.types)


def shards_to_score(
    pieces: Sequence[Piece], reused: Sequence[Receipt], shard_mb: float | None
) -> list[Shard]:
    done = {piece for receipt in reused for piece in receipt.shard.pieces}
    most_bytes = shard_bytes(sum(piece.size for piece in pieces), shard_mb)
    shards, number = [], 0
    for is_done, run in groupby(pieces, done.__contains__):
        for group in bundle(run, most_bytes, _MOST_FILES_A_SHARD):
            if not is_done:
                shards.append(Shard(number, tuple(group)))
            number += len(group)
    return shards
