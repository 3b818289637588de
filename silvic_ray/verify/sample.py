"""Choose rows to verify, and carry them to the verifier as they were read."""

import hashlib
import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.arrays import to_stream
from silvic_ray.sources.base import Batch
from silvic_ray.sources.decoding import take_rows

LEAST_ROWS_A_JOB = 3000
"""If this many random rows are all correct, then with 95% confidence at most 0.1% are wrong."""
LEAST_ROWS_A_SHARD = 32


class Sample(msgspec.Struct, frozen=True):
    """Sampled rows. Item `i` of each list, table and array here belongs to the same row."""

    columns: pa.Table
    untyped: frozenset[str]
    """The columns that came from CSV cells or folder names, and so have no type of their own."""
    files: list[str]
    rows: list[int]
    """Each row's number in its file."""
    positions: list[int]
    """Where each row should be in the table that was written."""
    quantities: dict[str, np.ndarray]
    """What the device computed, by name. Empty in a recheck, which uses no device."""

    def rows_of(self, written: pa.Table) -> pa.Table:
        """The sampled rows of the table that was written."""
        return take_rows(written, np.array(self.positions, np.int64))

    def moved(self, positions: NDArray[np.int64]) -> "Sample":
        """A copy with these `positions`, leaving out the rows whose position is negative."""
        kept = np.flatnonzero(positions >= 0)
        return Sample(
            take_rows(self.columns, kept) if self.columns.num_columns else self.columns,
            self.untyped,
            [self.files[at] for at in kept],
            [self.rows[at] for at in kept],
            positions[kept].tolist(),
            {name: array[kept] for name, array in self.quantities.items()},
        )


def generator(*key: object) -> np.random.Generator:
    """A generator seeded only by `key`, so that a retry draws the same rows on any machine."""
    digest = hashlib.sha256(msgspec.json.encode(key)).hexdigest()
    return np.random.Generator(np.random.Philox(key=int(digest[:32], 16)))


def draw_rows(rng: np.random.Generator, rows: int, count: int) -> NDArray[np.int64]:
    return np.arange(rows) if count >= rows else np.sort(rng.choice(rows, count, replace=False))


def rows_to_verify(
    rng: np.random.Generator, rows: int, share: float, at_least: int = 0
) -> tuple[NDArray[np.int64], float]:
    """Draw rows of a batch at random, and add its first and last. Also gives the share drawn."""
    count = min(rows, max(math.ceil(share * rows), at_least))
    return np.union1d(draw_rows(rng, rows, count), [0, rows - 1]), count / rows


def take_sample(
    batch: Batch,
    rows: NDArray[np.int64],
    positions: NDArray[np.int64],
    quantities: dict[str, Any] | None = None,
) -> Sample:
    """Copy `rows` out of the batch, and out of `quantities`, which cover the whole batch."""
    spans, numbers = batch.origins(rows)
    return Sample(
        take_rows(batch.columns, rows) if batch.columns.num_columns else batch.columns,
        frozenset(batch.untyped),
        [batch.spans[span].uri for span in spans.tolist()],
        numbers.tolist(),
        positions.tolist(),
        {name: array[rows] for name, array in (quantities or {}).items()},
    )


def join_by_schema(samples: Sequence[Sample]) -> list[Sample]:
    """Join consecutive samples that have the same column types.

    Most of the verifier's time is a fixed cost per column of a sample, however few rows it has.
    """
    joined = []
    for _, run in groupby(samples, lambda sample: (sample.columns.schema, sample.untyped)):
        group = list(run)
        first = group[0]
        joined.append(
            Sample(
                pa.concat_tables([sample.columns for sample in group]),
                first.untyped,
                [file for sample in group for file in sample.files],
                [row for sample in group for row in sample.rows],
                [position for sample in group for position in sample.positions],
                {n: np.concatenate([s.quantities[n] for s in group]) for n in first.quantities},
            )
        )
    return joined


def encode_samples(samples: Sequence[Sample]) -> bytes:
    return msgspec.msgpack.encode(samples, enc_hook=_encode)


def decode_samples(data: bytes) -> list[Sample]:
    return msgspec.msgpack.decode(data, type=list[Sample], dec_hook=_decode)


def _encode(value: pa.Table | NDArray[Any]) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return memoryview(to_stream(value.combine_chunks()))


def _decode(wanted: type, value: Any) -> Any:
    if wanted is np.ndarray:
        dtype, shape, data = value
        return np.frombuffer(data, dtype).reshape(shape)
    return pa.ipc.open_stream(value).read_all()
