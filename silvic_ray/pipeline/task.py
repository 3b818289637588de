"""What every worker is told about a job."""

from dataclasses import dataclass

from silvic_ray.columns.binding import Binding
from silvic_ray.pipeline.outputs import Outputs
from silvic_ray.pipeline.read import Source
from silvic_ray.storage import Location


@dataclass(frozen=True)
class Recipe:
    """How a batch of rows becomes output. A job and `score_dataset` share it."""

    binding: Binding
    outputs: Outputs
    verify_rate: float
    seed: int


@dataclass(frozen=True)
class Task:
    recipe: Recipe
    source: Source
    staging: Location
    key: str
    run_id: str
    max_bad_rows: int
    profile_rate: float

    def threads_for(self, cores: int) -> int:
        """A second thread on each core scores while the first waits for an object store."""
        return cores if self.source.location.is_local else 2 * cores

    @property
    def run_marker(self) -> Location:
        """A file that only this run wrote, by which a node can tell that it sees the output."""
        return self.staging / f"run-{self.run_id}"
