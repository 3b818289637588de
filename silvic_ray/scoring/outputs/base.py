"""What an output is: one choice of `--outputs`."""

from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from silvic_ray.devices.base import Quantity
from silvic_ray.verify.compare import Difference


class Output(Protocol):
    """It pickles, and many threads may use it at once. Its arrays have a row for each input row."""

    @property
    def name(self) -> str: ...

    @property
    def fields(self) -> list[pa.Field]:
        """The columns that it writes."""

    @property
    def needs(self) -> Quantity:
        """What the device must give it. Contributions come as an `Explained`."""

    def compute(self, quantity: Any) -> Any:
        """Its values, from what the device gave."""

    def is_writable(self, computed: Any) -> NDArray[np.bool_]:
        """False for each bad row. Not called on an output that needs contributions."""

    def arrays(self, computed: Any) -> list[pa.Array]:
        """Its values as the columns `fields`."""

    def reference(self, quantity: Any) -> Any:
        """What should be written, from what the reference gave."""

    def compare(self, written: pa.Table, expected: Any) -> Difference | None:
        """The first row where this output's columns in `written` differ from `expected`, if any."""
