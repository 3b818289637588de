"""The columns that come before the scores, and say which row each score belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from silvic_ray.arrays import as_arrow, as_strings
from silvic_ray.columns.decoding import take_rows
from silvic_ray.columns.kept import portable
from silvic_ray.errors import InputError
from silvic_ray.sources.base import Batch
from silvic_ray.sources.partitions import key_column


@dataclass(frozen=True)
class Identity:
    """The kept columns or, if there are none, each row's file and its number there."""

    keep: tuple[str, ...]
    in_path: Mapping[str, str | None] = field(default_factory=dict)
    """Kept columns that are partition keys of the output, with the value that its path gives.

    They are not written, because readers of the whole table refuse a column that is in both.
    """

    @property
    def is_origin(self) -> bool:
        return not self.keep

    @property
    def names(self) -> list[str]:
        if self.is_origin:
            return ["source_file", "source_row"]
        return [name for name in self.keep if name not in self.in_path]

    def columns(self, batch: Batch, good: NDArray[np.int64]) -> pa.Table:
        """These columns for every row of the batch, in the types to write.

        Only the `good` rows are checked against the partition keys in the output's path.
        """
        if self.is_origin:
            spans, numbers = batch.origins(np.arange(batch.rows))
            uris = as_strings([span.uri for span in batch.spans])
            files = pa.DictionaryArray.from_arrays(as_arrow(spans), uris)
            return pa.Table.from_arrays([files, as_arrow(numbers)], self.names)
        try:
            for name, value in self.in_path.items():
                _check_key(name, value, portable(take_rows(batch.columns.select([name]), good))[0])
            return portable(batch.columns.select(self.names))
        except InputError as error:
            more = " or a file after it" if len(batch.spans) > 1 else ""
            raise error.reworded(f"{batch.spans[0].uri}{more}: {error}") from None


def _check_key(name: str, value: str | None, column: pa.ChunkedArray) -> None:
    found = pc.unique(column)
    try:
        fits = found.equals(key_column(value, 1).cast(found.type))
    except pa.ArrowException:
        fits = False
    if not fits:
        shown = ", ".join(map(str, found[:3]))
        raise InputError(
            f"the kept column {name!r} holds {shown}, but the output's path says {name}={value}, "
            "which readers would show in its place; drop it from --keep, or rename that folder"
        )
