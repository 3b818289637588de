"""Run a pipeline's own steps on Arrow columns."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from silvic_ray.arrays import decimals_as_floats

Form = Literal["float16", "float32", "float64", "objects", "objects_with_none", "as_it_is"]
"""How a column is given to the steps. A null is NaN in "objects", None in "objects_with_none"."""


class Transformed(NamedTuple):
    """What the steps gave: an array, a data frame or a sparse matrix."""

    result: Any
    absent: float
    """The value that the forest's library gives to a cell that a sparse matrix leaves out."""

    @property
    def is_sparse(self) -> bool:
        return hasattr(self.result, "indptr")

    def in_order_of(self, names: Sequence[str]) -> "Transformed":
        """Put a frame's columns in the order of `names`, as `get_dummies` may give another order.

        The result is unchanged unless it is a frame with exactly these columns.
        """
        wanted = [name.replace(" ", "_") for name in names]
        given = [str(name).replace(" ", "_") for name in getattr(self.result, "columns", ())]
        places = {name: place for place, name in enumerate(given)}
        has_repeats = len(places) < len(given)
        if given == wanted or has_repeats or sorted(given) != sorted(wanted):
            return self
        return self._replace(result=self.result.iloc[:, [places[name] for name in wanted]])

    def column(self, position: int) -> pa.Array:
        result = self.result
        if self.is_sparse:
            stored = slice(*result.indptr[position : position + 2])
            cells = np.full(result.shape[0], self.absent, np.result_type(result.dtype, np.float32))
            cells[result.indices[stored]] = result.data[stored]
        else:
            by_position = getattr(result, "iloc", result)
            cells = np.asarray(by_position[:, position])
        return pa.array(cells, from_pandas=cells.dtype.kind != "f")


class SparseResult:
    """A step, with its result made a sparse matrix."""

    def __init__(self, step: Any) -> None:
        self._step = step

    def transform(self, data: Any) -> Any:
        from scipy import sparse

        is_passthrough = isinstance(self._step, str)
        result = data if is_passthrough else self._step.transform(data)
        return result if sparse.issparse(result) else sparse.csr_array(np.asarray(result))


def _is_whole(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_boolean(data_type))


def is_nullable(column: pa.Array | pa.ChunkedArray) -> bool:
    """Whether it holds integers or booleans with nulls, and so needs a nullable pandas type."""
    value_type = getattr(column.type, "value_type", column.type)
    return _is_whole(value_type) and column.null_count > 0


def in_form(column: pa.Array | pa.ChunkedArray, form: Form, keeps_type: bool = False) -> Any:
    """The column as a pandas series. With `keeps_type`, integers and booleans are not cast."""
    import pandas as pd

    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if keeps_type and _is_whole(column.type):
        nullable_type = pa.nulls(0, column.type).to_pandas().convert_dtypes().dtype
        return column.to_pandas(types_mapper=lambda _: nullable_type if column.null_count else None)
    if "binary" in str(column.type):
        column = column.cast(pa.large_binary()).cast(pa.large_string(), safe=False)
    elif pa.types.is_decimal(column.type):
        is_whole = form.startswith("objects") and column.type.scale == 0
        column = column.cast(pa.int64()) if is_whole else decimals_as_floats(column)
    if form == "as_it_is" and not pa.types.is_null(column.type):
        return column.to_pandas()
    if not form.startswith("objects"):
        floats = column.cast("float32" if form == "float32" else "float64", safe=False)
        series = pd.Series(floats.to_numpy(zero_copy_only=False))
        return series.astype(form) if form == "float16" else series
    cells = pd.Series(column.to_pylist(), dtype=object)
    cells[cells.isna()] = np.nan if form == "objects" else None
    return cells


def as_fitted(names: Sequence[str] | int, columns: Mapping[int, Any]) -> Any:
    """A frame with these `names`, or if `names` is a number, an array with that many columns.

    `columns` has the series that will be read, by position. The others are filled with zeros.
    """
    import pandas as pd

    count = names if isinstance(names, int) else len(names)
    first_series = next(iter(columns.values()))
    zeros = np.zeros(len(first_series), np.float32)
    frame = pd.DataFrame({position: columns.get(position, zeros) for position in range(count)})
    return frame.to_numpy() if isinstance(names, int) else frame.set_axis(names, axis=1)


def run_steps(steps: Sequence[Any], data: Any, absent: float) -> Transformed:
    import joblib
    import pandas as pd

    rows = len(data)
    # A step that was fitted with `n_jobs` would start processes in each of our threads.
    with joblib.parallel_config("sequential"):
        for step in steps:
            # scikit-learn's global option to output frames is not saved with a model. If it was on
            # in training, a step may now give an array where the next step expects a frame.
            if isinstance(data, np.ndarray) and hasattr(step, "feature_names_in_"):
                data = pd.DataFrame(data, columns=step.feature_names_in_).infer_objects()
            data = step.transform(data)
    if data.shape[0] != rows:
        raise ValueError(f"the steps made {data.shape[0]:,} rows of {rows:,}")
    return Transformed(data.tocsc() if hasattr(data, "tocsc") else data, absent)
