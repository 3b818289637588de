"""Bad rows: their file in the output, and the messages about them."""

from collections.abc import Iterable
from itertools import chain

import msgspec
import numpy as np
from numpy.typing import NDArray

from silvic_ray.errors import InputError
from silvic_ray.scoring.rejections import Rejection
from silvic_ray.sinks.staging import Staging, read_part, rejections_stem
from silvic_ray.sources.base import Batch
from silvic_ray.state.records import Receipt
from silvic_ray.storage import Location

FILE_BYTES = 16 << 20


class _Origin(msgspec.Struct, gc=False):
    source_file: str
    source_row: int


class RejectionWriter:
    """Collects one shard's bad rows, and stages them file by file."""

    def __init__(self, staging: Staging, receipt: Receipt, limit: int) -> None:
        self._staging = staging
        self._receipt = receipt
        self._limit = limit
        self._encoder = msgspec.json.Encoder(enc_hook=str)
        self._lines = bytearray()
        self._line_count = 0
        self._total = 0
        self._first: Rejection | None = None

    def add(self, rejections: Iterable[Rejection]) -> None:
        for rejection in rejections:
            self._first = self._first or rejection
            self._total += 1
            if self._total > self._limit:
                raise too_many_bad_rows(self._limit, self._first)
            self._encoder.encode_into(rejection, self._lines, -1)  # -1 appends.
            self._lines += b"\n"
            self._line_count += 1
            if len(self._lines) >= FILE_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._line_count:
            receipt = self._receipt
            stem = rejections_stem(receipt.shard.number, len(receipt.rejections))
            receipt.add_rejections(self._staging.stage(stem, bytes(self._lines), self._line_count))
            self._lines, self._line_count = bytearray(), 0


def first_rejection(lines: bytes) -> Rejection:
    rejection: Rejection = msgspec.json.decode(lines.partition(b"\n")[0])
    return rejection


class RejectedRows:
    """Tells which rows of a shard's batches were rejected, with one file in memory at a time."""

    def __init__(self, output: Location, receipt: Receipt) -> None:
        decoder = msgspec.json.Decoder(_Origin)
        files = (decoder.decode_lines(read_part(output, part)) for part in receipt.rejections)
        self._origins = chain.from_iterable(files)
        self._next = next(self._origins, None)

    def good_rows(self, batch: Batch) -> NDArray[np.int64]:
        """The indexes of the batch's rows that were not rejected.

        The batches must come in the order in which they were scored.
        """
        is_good, start = np.ones(batch.rows, np.bool_), 0
        for span in batch.spans:
            numbers = span.row_numbers
            while (bad := self._next) and bad.source_file == span.uri:
                place = np.searchsorted(numbers, bad.source_row)
                if place == span.rows or numbers[place] != bad.source_row:
                    break
                is_good[start + place] = False
                self._next = next(self._origins, None)
            start += span.rows
        return np.flatnonzero(is_good)


def describe(rejection: Rejection) -> str:
    text = "{source_file}, row {source_row}: column {column!r} {reason}".format_map(rejection)
    return f"{text} (model {rejection['model']!r})" if "model" in rejection else text


def too_many_bad_rows(limit: int, example: Rejection) -> InputError:
    if limit:
        return InputError(
            f"more than {limit:,} rows are bad, such as {describe(example)}; "
            "repair them or raise --max-bad-rows"
        )
    return InputError(f"{describe(example)}; repair it, or set such rows aside with --max-bad-rows")
