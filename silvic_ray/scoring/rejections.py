"""Describe each bad row of a batch: where it came from, and why it cannot be scored."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.sources.base import Batch
from silvic_ray.sources.decoding import take_rows
from silvic_ray.verify.compare import spelled

Rejection = dict[str, Any]
"""One line of a file in `_rejected/`."""

# As Python objects, a rejected row takes a kilobyte.
_ROWS_AT_ONCE = 4096


def rejections_of(
    batch: Batch, bad: Sequence[BadCells], keep: Sequence[str]
) -> Iterator[Rejection]:
    """The bad rows in order, each with its place, first fault and kept columns."""
    faults: dict[int, BadCells] = {}
    for cells in reversed(bad):  # In reverse, so that a row's first fault is kept.
        faults |= dict.fromkeys(cells.rows.tolist(), cells)
    all_rows = np.array(sorted(faults), np.int64)
    for first in range(0, len(all_rows), _ROWS_AT_ONCE):
        rows = all_rows[first : first + _ROWS_AT_ONCE]
        spans, numbers = batch.origins(rows)
        kept = _as_python(take_rows(batch.columns.select(keep), rows)) if keep else [{}] * len(rows)
        for row, span, number, columns in zip(
            rows.tolist(), spans.tolist(), numbers.tolist(), kept
        ):
            fault = faults[row]
            rejection = {
                "source_file": batch.spans[span].uri,
                "source_row": number,
                "column": fault.column,
                "reason": fault.reason,
                "kept": columns,
            }
            if fault.model:
                rejection["model"] = fault.model
            yield rejection


def _as_python(table: pa.Table) -> list[dict[str, Any]]:
    """A dict for each row. Values that Python cannot hold, such as the year 10000, become text."""
    columns = []
    for column in table.columns:
        try:
            columns.append(column.to_pylist())
        except (OverflowError, ValueError):
            columns.append([spelled(column.combine_chunks(), row) for row in range(len(column))])
    return [dict(zip(table.column_names, row)) for row in zip(*columns)]
