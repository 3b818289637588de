"""Choose the rows to verify, and hold what the verifier needs to know of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.pipeline.records import digest

LEAST_ROWS_A_SHARD = 32
_SECTIONS = ("features", "kept", "origin", "staged")


def generator(*key: object) -> np.random.Generator:
    """A counter-based generator, so that a retry draws the same rows on any machine."""
    return np.random.Generator(np.random.Philox(key=int(digest(key)[:32], 16)))


def draw_rows(rng: np.random.Generator, rows: int, count: int) -> NDArray[np.int64]:
    return np.arange(rows) if count >= rows else np.sort(rng.choice(rows, count, replace=False))


def rows_to_verify(
    rng: np.random.Generator, rows: int, rate: float, so_far: int
) -> tuple[NDArray[np.int64], float]:
    """Rows of one batch, with its first and last, and the share of it that was drawn at random."""
    count = min(rows, max(math.ceil(rate * rows), LEAST_ROWS_A_SHARD - so_far))
    return np.union1d(draw_rows(rng, rows, count), [0, rows - 1]), count / rows


@dataclass(frozen=True)
class Evidence:
    """Four tables about the same sampled rows."""

    features: pa.Table
    """As they were read."""
    kept: pa.Table
    """As they were read."""
    origin: pa.Table
    """`source_file`, `source_row`, `device` and the device's `raw` scores."""
    staged: pa.Table
    """What stands in the output at the places where these rows should be."""

    def table(self) -> pa.Table:
        """All in one table. Numbers keep the names apart, as a column may feed two features."""
        columns = {
            f"{section}/{number}/{name}": column
            for section in _SECTIONS
            for table in [getattr(self, section)]
            for number, (name, column) in enumerate(zip(table.column_names, table.columns))
        }
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    @classmethod
    def join(cls, parts: Sequence["Evidence"]) -> "Evidence":
        return cls(*(pa.concat_tables(getattr(p, name) for p in parts) for name in _SECTIONS))

    @classmethod
    def of_table(cls, table: pa.Table) -> "Evidence":
        def section(prefix: str) -> pa.Table:
            names = [name for name in table.column_names if name.startswith(prefix)]
            return table.select(names).rename_columns([name.split("/", 2)[2] for name in names])

        return cls(*(section(f"{name}/") for name in _SECTIONS))


def to_stream(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return bytes(sink.getvalue())
