"""Restate a section's known steps as operations that the kernels apply while they read a column.

Each `Strand` describes what the steps do to it, but we do not rely on that: the real steps are run
on made-up rows. Running them on each category gives a lookup table for each strand that comes from
categories. Running them on random numbers tests the other strands, whose operations must give the
same bits as the steps.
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
from silvic_ray.model.pipeline.running import Form, Transformed
from silvic_ray.model.pipeline.strands import Change, Strand

# An input has a code for each level, then one for a missing value, then one for an unseen category.
# These are the last two, as negative indexes.
MISSING_CODE, UNSEEN_CODE = -2, -1

_PAST_EVERY_TABLE = 2**30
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
    """Gives the columns of a section's used strands."""

    def __init__(
        self, columns: Mapping[int, Changed | Tabled], refused_codes: dict[int, NDArray[np.bool_]]
    ) -> None:
        self.refused_codes = refused_codes
        """For each input with a category that makes a bad row: which of its codes do so. There is a
        flag for each level, then one for a missing value, then one for an unseen category."""
        changed = {i: column for i, column in columns.items() if isinstance(column, Changed)}
        tabled = {i: column for i, column in columns.items() if isinstance(column, Tabled)}
        self._changed_strands, self._tabled_strands = list(changed), list(tabled)
        self._changed = ChangedColumns(list(changed.values()))
        # `fill` builds `codes`, with a row for each of these inputs. Each `source` is changed from
        # an input's index to the number of that input's row.
        self._coded_inputs = sorted({column.source for column in tabled.values()})
        self._tabled = TabledColumns(
            [c._replace(source=self._coded_inputs.index(c.source)) for c in tabled.values()]
        )

    def fill(self, columns: NDArray[Any], inputs: InPlaceValues) -> object:
        """Write this section's used strands into a member's `columns`.

        Returns the objects that must stay alive while `columns` is in use.
        """
        codes = np.empty((len(self._coded_inputs), inputs.row_count), np.int32)
        for target, source in zip(codes, self._coded_inputs):
            # An unseen category is NaN, which `fmin` turns into an index past the end of the table.
            # Such an index gives the table's value for an unseen category.
            np.fmin(inputs[source], _PAST_EVERY_TABLE, out=target, casting="unsafe")
        columns[self._changed_strands] = self._changed.of(inputs)
        columns[self._tabled_strands] = self._tabled.of(codes)
        return self, inputs, codes


def fold(
    steps: OwnSteps,
    inputs: Sequence[Feature],
    strands: Sequence[Strand],
    rules: InputRules,
    forms: Sequence[Form],
) -> Folded | None:
    """The folded steps, or None if the real steps must run on every row.

    They must if, on made-up rows, they fail or do something other than what `strands` describe.
    """
    if any(forms[index] == "float16" for index in steps.section.sources):
        return None  # Our kernels have no float16 arithmetic.
    with warnings.catch_warnings(action="ignore"):
        try:
            return _Folder(steps, inputs, strands, rules, forms).fold()
        except (ValueError, TypeError, _MismatchError):
            return None


class _MismatchError(Exception):
    """No way of rounding gives the values that the real steps gave."""


class _Folder:
    def __init__(
        self,
        steps: OwnSteps,
        inputs: Sequence[Feature],
        strands: Sequence[Strand],
        rules: InputRules,
        forms: Sequence[Form],
    ) -> None:
        self._steps = steps
        self._strands = strands
        self._rules = rules
        self._forms = forms
        self._inputs = {index: inputs[index] for index in steps.section.sources}
        self._categories = {i: _categories(f) for i, f in self._inputs.items() if not f.is_number}
        self._source_of = {strand: strands[strand].sources[0] for strand in steps.used}

    def fold(self) -> Folded:
        refused = self._refused_codes()
        columns = {**self._number_columns(), **self._category_columns(refused)}
        return Folded(columns, {index: codes for index, codes in refused.items() if codes.any()})

    def _run(self, rows: int, given: Mapping[int, pa.Array]) -> Transformed:
        """Run the steps on made-up rows. An input not in `given` holds 1, or its first category."""
        first = pa.array(np.zeros(rows, np.int64))
        ones = pa.array(np.ones(rows))
        defaults = {
            index: self._categories[index].take(first) if index in self._categories else ones
            for index in self._inputs
        }
        return self._steps.run(defaults | dict(given), self._forms)

    def _refused_codes(self) -> dict[int, NDArray[np.bool_]]:
        """For each categorical input, a flag for each code: whether it makes the steps raise.

        Only the missing and unseen codes are tried.
        """
        refused = {i: np.zeros(len(cells), np.bool_) for i, cells in self._categories.items()}

        def try_together(indexes: Sequence[int], code: int) -> None:
            try:
                self._run(1, {index: self._categories[index][code:][:1] for index in indexes})
            except (ValueError, TypeError):
                if len(indexes) == 1:
                    refused[indexes[0]][code] = True
                    return
                try_together(indexes[: len(indexes) // 2], code)
                try_together(indexes[len(indexes) // 2 :], code)

        if refused:
            try_together(list(refused), MISSING_CODE)
            try_together(list(refused), UNSEEN_CODE)
        return refused

    def _category_columns(
        self, refused: dict[int, NDArray[np.bool_]]
    ) -> dict[int, Changed | Tabled]:
        """The columns of the strands that come from categories.

        It also marks in `refused` the categories that the forest's library refuses.
        """
        sources = {strand: i for strand, i in self._source_of.items() if i in self._categories}
        tables = {strand: np.empty(len(self._categories[i])) for strand, i in sources.items()}
        row_count = max(map(len, tables.values()), default=0)
        rows_at_once = max(_VALUES_AT_ONCE // len(self._steps.places), 1)
        for start in range(0, row_count, rows_at_once):
            rows = np.arange(start, min(start + rows_at_once, row_count))
            # Row n holds code n of each input, or its last code if it has fewer.
            codes = {index: np.minimum(rows, len(flags) - 1) for index, flags in refused.items()}
            given = {}
            for index, input_codes in codes.items():
                # A refused code would fail the whole run, so the first level stands in for it.
                safe_codes = np.where(refused[index][input_codes], 0, input_codes)
                given[index] = self._categories[index].take(safe_codes)
            values, bad = self._steps.read(self._run(len(rows), given))
            for strand, table in tables.items():
                table[codes[sources[strand]]] = values[strand]
            for cells in bad:
                source = sources.get(int(cells.column))
                if source is not None:
                    refused[source][codes[source][cells.rows]] = True
        return {
            strand: _looked_up(i, self._inputs[i], tables[strand]) for strand, i in sources.items()
        }

    def _number_columns(self) -> dict[int, Changed]:
        """The columns of the strands that come from numbers."""
        sources = {strand: i for strand, i in self._source_of.items() if i not in self._categories}
        numbers = self._test_numbers(sources)
        transformed = self._run(_NUMBER_ROWS, {i: pa.array(cells) for i, cells in numbers.items()})
        ending = []
        if transformed.is_sparse and np.isnan(transformed.absent):
            # A sparse matrix leaves its zeros out, and the library reads them as missing.
            ending.append(Operation(kinds.MISSING_IF, 0))
        marking = _marking_missing(self._rules)
        size = 4 if self._rules.precision == "float32" else 8

        columns = {}
        for strand, source in sources.items():
            want = transformed.column(self._steps.places[strand]).cast(pa.float64()).to_numpy(False)
            operations = _matching(self._strands[strand].changes, ending, numbers[source], want)
            columns[strand] = Changed(source, operations + marking, size)
        return columns

    def _test_numbers(self, sources: Mapping[int, int]) -> dict[int, NDArray[Any]]:
        """Random numbers for each input in `sources`, which maps strands to their inputs."""
        rng = np.random.default_rng(0)
        numbers = {source: _numbers(rng, self._forms[source]) for source in sources.values()}
        # Replace half of each input's numbers with values that its strand scales into -1 to 1.
        for strand, source in sources.items():
            unscaled = self._strands[strand].undo(rng.uniform(-1, 1, _NUMBER_ROWS // 2))
            if unscaled is not None:
                numbers[source][-len(unscaled) :] = unscaled
        return numbers


def _marking_missing(rules: InputRules) -> list[Operation]:
    """The operations that turn the library's missing value, if it has one, into NaN."""
    if rules.missing_value is None:
        return []
    rounding = [Operation(kinds.TO_FLOAT32)] if rules.precision == "float32" else []
    return [*rounding, Operation(kinds.MISSING_IF, missing_value(rules))]


def _categories(feature: Feature) -> pa.Array:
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
        return Changed(source, [Operation(kinds.FILL, table[MISSING_CODE])], size=8)
    # In a one-hot column, only one code's value differs from that of an unseen category.
    bits = table.view(np.int64)
    differing = np.flatnonzero(bits != bits[UNSEEN_CODE])
    if len(differing) != 1:
        return Tabled(source, table)
    hot = int(differing[0])
    return Tabled(source, table[[UNSEEN_CODE, hot]], chosen=hot)


def _matching(
    steps: Sequence[Sequence[Change]],
    ending: list[Operation],
    numbers: NDArray[Any],
    want: NDArray[np.float64],
) -> list[Operation]:
    """Try each way of rounding the steps, and return operations that turn `numbers` into `want`."""
    values = InPlaceValues.of([numbers])
    for ways in product(*map(_roundings, steps)):
        operations = [operation for way in ways for operation in way] + ending
        changed = ChangedColumns([Changed(source=0, operations=operations, size=8)])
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
        operations = []
        for kind, value in step:
            operations.append(Operation(_KINDS[kind], float(dtype(value))))
            operations.append(Operation(kinds.TO_FLOAT32))
        yield operations
