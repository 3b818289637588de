"""Detect a spreadsheet's last row of totals, without refusing a real row whose cell is "Sum"."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from silvic_ray.errors import InputError
from silvic_ray.sources.cells import is_missing, is_number

_LABEL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.I)


@dataclass
class _Tally:
    """The values of one column, above the last row."""

    total: float = 0.0
    largest: float = 0.0
    nonzero: int = 0

    def add(self, value: float) -> None:
        if math.isfinite(value) and value:
            self.total += value
            self.largest = max(self.largest, abs(value))
            self.nonzero += 1

    def sums_to(self, value: float) -> bool:
        return self.nonzero > 1 and math.isclose(value, self.total, rel_tol=1e-4)


def refuse_totals(
    last: pa.Table, inputs: Mapping[str, bool], read_again: Callable[[], Iterable[pa.Table]]
) -> None:
    """Raise if the last row has a label such as `Total`, and values that look like totals.

    `last` holds the file's last rows. `inputs` says of each input column whether it is a number.
    """
    row = {name: last[name][-1].as_py() for name in last.column_names}
    for name, cell in row.items():
        label = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
        # A label in a numeric input column needs no check here, because it makes a bad row.
        if not _LABEL.fullmatch(label) or inputs.get(name):
            continue
        others = {other: is_numeric for other, is_numeric in inputs.items() if other != name}
        is_common = cell in last[name].slice(0, len(last) - 1).to_pylist()
        if others and not is_common and _looks_summed(row, others, read_again):
            raise InputError(
                f"the last row says {label!r} and looks like a row of totals; remove it, "
                "or move it up if it is to be scored"
            )


def _looks_summed(
    row: Mapping[str, object],
    inputs: Mapping[str, bool],
    read_again: Callable[[], Iterable[pa.Table]],
) -> bool:
    numbers = {name: _number(row[name]) for name, is_numeric in inputs.items() if is_numeric}
    numbers = {name: value for name, value in numbers.items() if not math.isnan(value)}
    if not numbers:
        return all(row[name] is None or is_missing(str(row[name])) for name in inputs)
    tallies = {name: _Tally() for name in numbers}
    # Each cell is added one row late, which leaves out the last row.
    previous = dict.fromkeys(numbers, math.nan)
    for table in read_again():
        for name, tally in tallies.items():
            for cell in table[name].to_pylist():
                tally.add(previous[name])
                previous[name] = _number(cell)
    if any(tallies[name].sums_to(value) for name, value in numbers.items()):
        return True
    # The totals may have come from a larger or an older table, and so match no sum. The row still
    # counts as totals if at least half of its numbers are over twice their column's largest value
    # in the rows above.
    outsized = sum(0 < 2 * tallies[name].largest < abs(value) for name, value in numbers.items())
    return 2 * outsized >= len(numbers)


def _number(cell: object) -> float:
    text = str(cell)
    return float(text.replace(",", ".")) if is_number(text) else math.nan
