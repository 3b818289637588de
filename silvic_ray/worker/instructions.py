"""What every worker is told about a job."""

from dataclasses import dataclass

from silvic_ray.columns.batches import request_for
from silvic_ray.columns.binding import Binding
from silvic_ray.devices.base import Quantity
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.identity import Identity
from silvic_ray.scoring.outputs import Output, values_out
from silvic_ray.scoring.outputs.scores import Score
from silvic_ray.scoring.verifier import Verifier
from silvic_ray.sinks.staging import Staging
from silvic_ray.sources.base import Request
from silvic_ray.sources.files import FileSource


@dataclass(frozen=True)
class Instructions:
    source: FileSource
    staging: Staging
    binding: Binding
    identity: Identity
    outputs: tuple[Output, ...]
    needs: frozenset[Quantity]
    """What a device should compute."""
    score: Score
    """What the statistics describe, whether or not it is among the outputs."""
    key: str
    max_bad_rows: int
    seed: int
    verify_rate: float
    """The least share of rows to verify, as the user gave it."""
    verify_share: float
    """The share to draw. In a small job it is above the rate, to reach enough rows."""
    profile_share: float

    def request(self, forest: Forest) -> Request:
        return request_for(self.binding, self.identity.keep, values_out(forest, self.outputs))

    def verifier(self, forest: Forest) -> Verifier:
        features, others = self.binding.features, self.binding.others
        return Verifier(forest, features, self.identity, self.outputs, self.verify_rate, others)

    def threads_for(self, cores: int) -> int:
        """A second thread on each core scores while the first waits for an object store."""
        return cores if self.source.location.is_local else 2 * cores
