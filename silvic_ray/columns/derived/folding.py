"""Restate a section's known steps as operations that the kernels apply while they read a column.

What tracing says about a step is not taken on trust: the real steps are run on made-up rows.
Running them on each category gives each encoded lane's lookup table. Running them on random numbers
tests the other lanes, whose operations must give the same bits as the steps.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.columns.conversion import missing_value
from silvic_ray.columns.derived.changes import Changed, ChangedColumns, Operation
from silvic_ray.columns.derived.own_steps import OwnSteps
from silvic_ray.columns.derived.tables import Tabled, TabledColumns
from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.kernels.cpu import changes as kinds
from silvic_ray.model.features import Feature, InputRules
from silvic_ray.model.pipeline.lanes import Change, Lane
from silvic_ray.model.pipeline.running import Form, Transformed

_NUMBER_ROWS = 256
_VALUES_AT_ONCE = 1 << 22
_KINDS = {
    "fill": kinds.FILL,
    "is_missing": kinds.IS_MISSING,
    "add": kinds.ADD,
    "multiply": kinds.MULTIPLY,
    "divide": kinds.DIVIDE,
    "at_least": kinds.AT_LEAST,
    "at_most": kinds.AT_MOST,
}


class Folded:
    """Gives the columns of a section's used lanes."""

    def __init__(
        self, columns: Mapping[int, Changed | Tabled], refused_codes: dict[int, NDArray[np.bool_]]
    ) -> None:
        self.refused_codes = refused_codes
        """For each input with a category that makes a bad row: which of its codes do so. There is a
        flag for each level, then one for a missing value, then one for an unseen category."""
        changed = {i: column for i, column in columns.items() if isinstance(column, Changed)}
        tabled = {i: column for i, column in columns.items() if isinstance(column, Tabled)}
        self._coded = sorted({column.source for column in tabled.values()})
        self._changed = list(changed), ChangedColumns(list(changed.values()))
        own = [one._replace(source=self._coded.index(one.source)) for one in tabled.values()]
        self._tabled = list(tabled), TabledColumns(own)

    def fill(self, columns: NDArray[Any], inputs: InPlaceValues) -> object:
        """Write this section's used lanes into a member's `columns`.

        Returns the objects that must stay alive while `columns` is in use.
        """
        codes = np.empty((len(self._coded), inputs.row_count), np.int32)
        for target, source in zip(codes, self._coded):
            # An unseen category is NaN. An index past the end of a table gives its last value.
            np.fmin(inputs[source], 2**30, out=target, casting="unsafe")
        columns[self._changed[0]] = self._changed[1].of(inputs)
        columns[self._tabled[0]] = self._tabled[1].of(codes)
        return self, inputs, codes


def fold(
    steps: OwnSteps,
    inputs: Sequence[Feature],
    lanes: Sequence[Lane],
    rules: InputRules,
    forms: Sequence[Form],
) -> Folded | None:
    """None if the steps do not act as their lanes say, so that they must run on every row."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return _Folder(steps, inputs, lanes, rules, forms).fold()
        except (ValueError, TypeError, _MismatchError):
            return None


class _MismatchError(Exception):
    pass


class _Folder:
    def __init__(
        self,
        steps: OwnSteps,
        inputs: Sequence[Feature],
        lanes: Sequence[Lane],
        rules: InputRules,
        forms: Sequence[Form],
    ) -> None:
        self._steps, self._lanes, self._rules, self._forms = steps, lanes, rules, forms
        self._inputs = {index: inputs[index] for index in steps.section.sources}
        self._samples = {i: _samples(f) for i, f in self._inputs.items() if not f.is_number}

    def fold(self) -> Folded:
        refused = self._refused_codes()
        columns = {**self._number_columns(), **self._category_columns(refused)}
        return Folded(columns, {index: codes for index, codes in refused.items() if codes.any()})

    def _run(self, rows: int, given: Mapping[int, pa.Array]) -> Transformed:
        """Run the steps on made-up rows. An input not in `given` holds 1, or its first category."""
        first = pa.array(np.zeros(rows, np.int64))
        ones = pa.array(np.ones(rows))
        columns = {
            i: self._samples[i].take(first) if i in self._samples else ones for i in self._inputs
        }
        return self._steps.run(columns | dict(given), self._forms)

    def _refused_codes(self) -> dict[int, NDArray[np.bool_]]:
        refused = {index: np.zeros(len(one), np.bool_) for index, one in self._samples.items()}

        def try_together(indexes: Sequence[int], code: int) -> None:
            try:
                self._run(1, {index: self._samples[index][code:][:1] for index in indexes})
            except (ValueError, TypeError):
                if len(indexes) == 1:
                    refused[indexes[0]][code] = True
                    return
                try_together(indexes[: len(indexes) // 2], code)
                try_together(indexes[len(indexes) // 2 :], code)

        for code in (-2, -1) if refused else ():
            try_together(list(refused), code)
        return refused

    def _category_columns(
        self, refused: dict[int, NDArray[np.bool_]]
    ) -> dict[int, Changed | Tabled]:
        """The columns of the lanes that come from categories.

        It also marks in `refused` the categories that the forest's library refuses.
        """
        own = [i for i in self._steps.used if self._lanes[i].sources[0] in self._samples]
        sources = {index: self._lanes[index].sources[0] for index in own}
        tables = {index: np.empty(len(self._samples[sources[index]])) for index in own}
        count = max(map(len, tables.values()), default=0)
        size = max(_VALUES_AT_ONCE // len(self._steps.places), 1)
        for start in range(0, count, size):
            rows = np.arange(start, min(start + size, count))
            codes = {i: np.minimum(rows, len(one) - 1) for i, one in refused.items()}
            given = {
                i: self._samples[i].take(np.where(refused[i][c], 0, c)) for i, c in codes.items()
            }
            values, bad = self._steps.read(self._run(len(rows), given))
            for index, table in tables.items():
                table[codes[sources[index]]] = values[index]
            for cells in bad:
                if (source := sources.get(int(cells.column))) is not None:
                    refused[source][codes[source][cells.rows]] = True
        return {i: _looked_up(sources[i], self._inputs[sources[i]], t) for i, t in tables.items()}

    def _number_columns(self) -> dict[int, Changed]:
        rng, numbers = np.random.default_rng(0), {}
        own = [i for i in self._steps.used if self._lanes[i].sources[0] not in self._samples]
        for source in (self._lanes[index].sources[0] for index in own):
            numbers[source] = _numbers(rng, self._forms[source])
        for index in own:  # Also values that a scaler brings near 0, or between 0 and 1.
            source = self._lanes[index].sources[0]
            near = self._lanes[index].undo(rng.uniform(-1, 1, _NUMBER_ROWS // 2))
            if near is not None:
                numbers[source][-len(near) :] = near
        transformed = self._run(_NUMBER_ROWS, {i: pa.array(one) for i, one in numbers.items()})
        rules, ending = self._rules, []
        if transformed.is_sparse and np.isnan(transformed.absent):
            ending.append(Operation(kinds.MISSING_IF, 0))
        reading = [Operation(kinds.TO_FLOAT32)] if rules.precision == "float32" else []
        reading.append(Operation(kinds.MISSING_IF, missing_value(rules)))

        columns = {}
        for index in own:
            source, changes = self._lanes[index].sources[0], self._lanes[index].changes
            want = transformed.column(self._steps.places[index]).cast(pa.float64())
            operations = _matching(changes, ending, numbers[source], want.to_numpy(False))
            operations += reading if rules.missing_value is not None else []
            columns[index] = Changed(source, operations, 4 if rules.precision == "float32" else 8)
        return columns


def _samples(feature: Feature) -> pa.Array:
    """Each level, then a missing value, then an unseen category."""
    levels: Any = feature.levels or ("a",)
    unseen = max(levels) + ("~" if isinstance(levels[0], str) else 1)
    as_numbers = [int(level) if isinstance(level, bool) else level for level in levels]
    return pa.array([*as_numbers, None, unseen])


def _numbers(rng: np.random.Generator, form: Form) -> NDArray[Any]:
    numbers = rng.standard_normal(_NUMBER_ROWS) * 10.0 ** rng.integers(-3, 9, _NUMBER_ROWS)
    numbers[:2] = np.nan, 0
    return numbers.astype(np.float32 if form == "float32" else np.float64)


def _looked_up(source: int, feature: Feature, table: NDArray[np.float64]) -> Changed | Tabled:
    if feature.takes == "hashed":
        return Changed(source, [Operation(kinds.FILL, table[-2])], 8)
    # A one-hot column has one code that differs from the rest.
    odd = np.flatnonzero(table.view(np.int64) != table[-1:].view(np.int64))
    return (
        Tabled(source, table[[-1, odd[0]]], int(odd[0])) if len(odd) == 1 else Tabled(source, table)
    )


def _matching(
    steps: Sequence[Sequence[Change]],
    ending: list[Operation],
    numbers: NDArray[Any],
    want: NDArray[np.float64],
) -> list[Operation]:
    """The first way of rounding each step that turns `numbers` into `want`."""
    values = InPlaceValues.of([numbers])
    for ways in product(*map(_roundings, steps)):
        operations = [operation for way in ways for operation in way] + ending
        changed = ChangedColumns([Changed(0, operations, 8)])
        got = InPlaceValues(changed.of(values), len(numbers), values)[0]
        if np.array_equal(got, want, equal_nan=True):
            return operations
    raise _MismatchError


def _roundings(step: Sequence[Change]) -> Iterator[list[Operation]]:
    """The step's operations, rounded in each of the three ways that the real step may use.

    They are: in float64; in float32; and in float32 with the step's constants left in float64.
    """
    yield [Operation(_KINDS[kind], value) for kind, value in step]
    for dtype in (np.float32, np.float64):
        rounded = (
            [Operation(_KINDS[k], float(dtype(v))), Operation(kinds.TO_FLOAT32)] for k, v in step
        )
        yield [operation for pair in rounded for operation in pair]
