"""Read the offsets that are added to each row's raw scores."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.columns.conversion import Converter, apply_rules
from silvic_ray.columns.kinds import kind_of
from silvic_ray.columns.vectors import is_vector, vector_matrix
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Forest, InputRules
from silvic_ray.sources.base import ColumnTypeError


class Offset(NamedTuple):
    """A column with a number for each of a model's outputs."""

    name: str
    width: int
    rules: InputRules
    """Sets only the library's precision. The library's missing value is left out: it may be 0, and
    an offset of 0 must not be read as missing."""

    @classmethod
    def of(cls, forest: Forest, name: str) -> "Offset":
        if forest.averaged or forest.link.calibration:
            kind = "calibrated" if forest.link.calibration else "an average of trees"
            raise InputError(f"the model is {kind}, so it takes no offset; leave --offset out")
        return cls(name, forest.output_count, InputRules(forest.offset_precision))

    def check(self, data_type: pa.DataType) -> None:
        kind = kind_of(data_type)
        is_lone_number = kind == "number" and self.width == 1
        if not (is_vector(data_type) or kind == "unknown" or is_lone_number):
            wanted = "a number" if self.width == 1 else f"a list of {self.width} numbers"
            raise ColumnTypeError(
                f"column {self.name!r} is {data_type}, but an offset of this model is {wanted}",
                column=self.name,
            )

    def read(self, column: pa.ChunkedArray) -> tuple[NDArray[np.float64], list[BadCells]]:
        """The offsets, in shape (rows, width), and the bad cells. A bad row's offsets are 0."""
        numbers: NDArray[Any]
        if is_vector(column.type) or self.width > 1:
            numbers, bad = vector_matrix(column, self.name, self.width)
        else:
            converter, bad = Converter(self.rules), []
            described = converter.describe(column.chunks or [pa.nulls(0)], None)
            numbers = converter.values([described], len(column))[0][:, None]
        offsets = apply_rules(numbers, self.rules).astype(np.float64)
        rows = np.flatnonzero(~np.isfinite(offsets).all(axis=1))
        if len(rows):
            bad.append(BadCells(self.name, rows, "is missing or infinite, but it is the offset"))
            offsets[rows] = 0
        return offsets, bad
