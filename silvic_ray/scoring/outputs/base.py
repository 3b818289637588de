"""What an output is: one choice of `--outputs`.

The scorer calls `compute`, `is_writable` and `arrays`. The verifier calls `reference` and
`compare`. `leaves.py` is a short example.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.devices.base import Quantity
from silvic_ray.model.forest import Forest
from silvic_ray.spec import Scoring
from silvic_ray.verify.compare import Difference


class Output(ABC):
    """An output must pickle, and be safe to share between threads."""

    name: ClassVar[str]
    """What users write in `--outputs`."""
    extras: ClassVar[tuple[str, ...]] = ()
    """The forest's extras that this output reads. List them all: workers lack unlisted extras."""
    needs: Quantity
    """What the device must compute for it."""

    @classmethod
    @abstractmethod
    def of(cls, forest: Forest, options: Scoring) -> Self:
        """The output for this model. Raises InputError if the model cannot give it."""

    def with_columns(self, columns: Sequence[str]) -> Self:
        """Return this output, updated with `columns`: the name of each feature's input column.

        Override this if the output needs those names, as `Reasons` does. `of` cannot know them.
        """
        return self

    @property
    @abstractmethod
    def fields(self) -> list[pa.Field]:
        """The columns that it writes."""

    @property
    def values_per_row(self) -> int:
        """About how many values this output holds for each row. More values mean smaller batches.

        The default is 0 because batch sizes already allow for the model's raw scores. Override this
        if the output holds far more values than those, as `Leaves` does.
        """
        return 0

    @abstractmethod
    def compute(self, quantity: Any) -> Any:
        """Its values for each row of a batch, from the quantity that it needs.

        The quantity is an array with a row for each row of the batch. Contributions are the
        exception: they come as an `Explained`, which computes them on demand.
        """

    def is_writable(self, computed: Any) -> NDArray[np.bool_]:
        """For each row, whether it may be written. The scorer rejects the others as bad rows.

        The default accepts every row. If `computed` can hold NaN or infinity, override this to give
        False for those rows, as `RawScore` does. This is not called on an output that needs
        contributions.
        """
        return np.ones(len(computed), np.bool_)

    @abstractmethod
    def arrays(self, computed: Any) -> list[pa.Array]:
        """The result of `compute` as Arrow arrays, one for each of `fields`."""

    @abstractmethod
    def reference(self, quantity: Any) -> Any:
        """What the sampled rows should hold, from the quantity as the reference computed it."""

    @abstractmethod
    def compare(self, written: pa.Table, expected: Any) -> Difference | None:
        """The first row of `written` that differs from the result of `reference`, if any."""
