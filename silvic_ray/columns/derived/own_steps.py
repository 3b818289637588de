"""Get a section's values by running its steps, and find the rows that the steps refuse."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow
from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.columns.binding import Binding
from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.columns.kinds import kind_of
from silvic_ray.columns.values import table_values
from silvic_ray.errors import InputError
from silvic_ray.model.pipeline.derivation import Member, Pipeline, Section
from silvic_ray.model.pipeline.running import Form, Transformed
from silvic_ray.sources.decoding import decoded_column, takeable

Columns = Mapping[int, pa.ChunkedArray]

# Each refused row takes about a dozen runs of the steps to find.
_MOST_REFUSED_ROWS = 64


class OwnSteps:
    """Runs one section's steps on columns. Safe to share between threads."""

    def __init__(self, pipeline: Pipeline, member: Member, section: Section) -> None:
        self._pipeline, self._member = pipeline, member
        self.section = section
        self.read_by_user_code = pipeline.read_by_user_code.intersection(section.sources)
        inner = member.inputs
        self.places = {position: place for place, position in enumerate(section.positions)}
        """For each of the member's inputs that the steps give, its column in their result."""
        self.used = tuple(index for index in inner.used if index in self.places)
        # Features are named by their index, so that the caller can trace a bad cell back to its raw
        # column.
        features = tuple(replace(f, name=str(index)) for index, f in enumerate(inner.features))
        self._binding = Binding(features, self.used, inner.rules, frozenset(), named=True)

    def run(self, columns: Columns, forms: Sequence[Form]) -> Transformed:
        sources = {index: takeable(columns[index]) for index in self.section.sources}
        transformed = self._pipeline.run(self._member, self.section.steps, sources, forms)
        if (width := transformed.result.shape[1]) != len(self.places):
            raise ValueError(f"they gave {width} columns, and the forest reads {len(self.places)}")
        return transformed

    def read(self, transformed: Transformed) -> tuple[InPlaceValues, list[BadCells]]:
        """Read the steps' result as the forest's library would. Returns values and bad cells."""
        arrays = [self._column(transformed, index) for index in self.used]
        table = pa.Table.from_arrays(arrays, list(map(str, self.used)))
        positions = {index: position for position, index in enumerate(self.used)}
        return table_values(self._binding, table, positions, transformed.result.shape[0])

    def _column(self, transformed: Transformed, index: int) -> pa.Array:
        """The column for one of the member's inputs. scikit-learn parses numbers given as text."""
        column = transformed.column(self.places[index])
        if kind_of(column.type) != "text" or not self._binding.features[index].is_number:
            return column
        try:
            return pc.utf8_trim_whitespace(column).cast(pa.float64())
        except pa.ArrowException as error:
            raise InputError(
                f"the pipeline's steps give text where the forest needs a number ({error}); "
                "give the columns the types that they had in training"
            ) from None

    def values(
        self, columns: Columns, forms: Sequence[Form], skipped: Sequence[BadCells]
    ) -> tuple[InPlaceValues, list[BadCells], dict[int, str]] | None:
        """Run the steps. Returns the values, the bad cells, and the error for each refused row.

        Rows in `skipped`, and refused rows, get another row's values. Returns None if every row is
        in `skipped`.
        """
        rows = np.arange(len(columns[self.section.sources[0]]))
        is_good = np.ones(len(rows), np.bool_)
        for cells in skipped:
            is_good[cells.rows] = False
        refused: dict[int, str] = {}
        while is_good.any():
            stand_ins = np.where(is_good, rows, is_good.argmax())
            try:
                taken = columns if is_good.all() else self.take(columns, stand_ins)
                transformed = self.run(taken, forms)
            except Exception as error:  # A step may raise anything.
                if refused:
                    raise InputError(f"the pipeline's steps fail: {_summary(error)}") from None
                self._find_refused(columns, forms, rows[is_good], refused)
                # If no single row fails, or every one does, the fault is not in the rows.
                good_count = is_good.sum()
                if good_count > 1 and len(refused) in (0, good_count):
                    raise InputError(f"the pipeline's steps fail: {_summary(error)}") from None
                is_good[list(refused)] = False
            else:
                values, bad = self.read(transformed)
                # Leave out the rows that hold another row's values.
                real = [replace(cells, rows=cells.rows[is_good[cells.rows]]) for cells in bad]
                return values, [cells for cells in real if len(cells.rows)], refused
        if refused:
            raise InputError(f"the pipeline's steps fail: {next(iter(refused.values()))}")
        return None

    def take(self, columns: Columns, rows: NDArray[Any]) -> Columns:
        return {i: decoded_column(columns[i]).take(as_arrow(rows)) for i in self.section.sources}

    def _find_refused(
        self, columns: Columns, forms: Sequence[Form], rows: NDArray[Any], refused: dict[int, str]
    ) -> None:
        """Find by bisection each row that makes the steps raise, and add its error to `refused`."""
        try:
            self.run(self.take(columns, rows), forms)
        except Exception as error:
            if len(refused) >= _MOST_REFUSED_ROWS:
                raise InputError(
                    f"the pipeline's steps refuse more than {_MOST_REFUSED_ROWS} rows of one "
                    f"batch, with errors such as {_summary(error)}; give the columns the types "
                    "that they had in training, or else repair or remove those rows"
                ) from None
            if len(rows) == 1:
                refused[int(rows[0])] = _summary(error)
                return
            for half in np.array_split(rows, 2):
                self._find_refused(columns, forms, half, refused)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
