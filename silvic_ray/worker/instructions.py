"""What every worker is told about a job."""

from collections.abc import Sequence
from dataclasses import dataclass

from silvic_ray.devices.base import Quantity
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.identity import Identity
from silvic_ray.scoring.joint_verifier import JointVerifier
from silvic_ray.scoring.models import Model, joint_columns, joint_request
from silvic_ray.sinks.staging import Staging
from silvic_ray.sources.base import Request
from silvic_ray.sources.files import FileSource


@dataclass(frozen=True)
class Instructions:
    """In every method, `forests` has one forest for each of `models`, in the same order."""

    source: FileSource
    staging: Staging
    models: tuple[Model, ...]
    identity: Identity
    needs: frozenset[Quantity]
    """What a device should compute."""
    key: str
    max_bad_rows: int
    seed: int
    verify_rate: float
    """The least share of rows to verify, as the user gave it."""
    verify_share: float
    """The share of rows to sample. In a small job it exceeds `verify_rate`, to get enough rows."""
    expected_rows: float

    @property
    def columns(self) -> list[str]:
        return joint_columns(self.identity.names, self.models)

    def request(self, forests: Sequence[Forest]) -> Request:
        return joint_request(self.models, forests, self.identity.keep)

    def verifier(self, forests: Sequence[Forest]) -> JointVerifier:
        return JointVerifier.of(self.models, forests, self.identity, self.verify_rate)

    def threads_for(self, cores: int) -> int:
        """One thread per core; two for remote input, so that one scores while the other waits."""
        return cores if self.source.location.is_local else 2 * cores
