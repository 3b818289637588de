"""A route is one way to get a quantity from strips of codes: its kernels and launch shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from silvic_ray.devices.cuda.runtime import WARP


@dataclass(frozen=True, eq=False)
class Route:
    name: str
    queue: Callable[[Any, Any], None]
    """Queues the work on the current stream. It takes the strips and the array to fill. That
    array's length is the number of rows, since the last strip may be padded."""
    wave_rows: int
    """The rows in a *wave*: as many as the whole GPU can work on at once."""
    row_bytes: int
    """The memory that each row takes while the route runs, including the row's codes."""

    def rows_at_once(self, spare_bytes: int) -> int:
        """As many as fit, but whole waves if possible: a part of one leaves the GPU partly idle."""
        fitting = spare_bytes // self.row_bytes
        if fitting >= self.wave_rows:
            return fitting // self.wave_rows * self.wave_rows
        return max(fitting // WARP, 1) * WARP
