"""The two ways to run a job's stages: on Ray Data, or on this process's threads."""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from silvic_ray import devices
from silvic_ray.errors import DeviceError, ModelError
from silvic_ray.model.forest import Forest
from silvic_ray.pipeline.prepare import Prepared
from silvic_ray.pipeline.records import Failure, Shard, Verified

# Below this, starting Ray would take longer than the work.
_MOST_INLINE_BYTES = 1 << 30

Results = Generator[list[Verified | Failure], None, None]


class Engine(Protocol):
    name: str

    def describe(self) -> str:
        """What will score, in words."""

    def waiting_for(self) -> str:
        """Why no result has come lately."""

    def run(self, shards: Sequence[Shard]) -> Results:
        """Score and verify. Closing the generator stops the work."""


def named_cluster(address: str | None) -> str | None:
    """The address that was given, or that `ray job submit` set."""
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def ray_is_running() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def local_devices(named: Sequence[str], forest: Forest) -> list[str]:
    """The named devices, which must be here; or else the first accelerator that is, or the CPU."""
    for name in named or ("cuda", "neuron"):
        try:
            devices.backend(name).describe()
            devices.backend(name).check(forest)
        except (DeviceError, ModelError):
            if named:
                raise
        else:
            if not named:
                return [name]
    return list(named) or ["cpu"]


@contextmanager
def open_engine(prepared: Prepared) -> Iterator[Engine]:
    """Choose the engine and the devices, and fail at once if a device is absent."""
    job, forest = prepared.job, prepared.forest
    has_cluster = named_cluster(job.address) is not None or ray_is_running()
    is_small = sum(shard.size for shard in prepared.shards) <= _MOST_INLINE_BYTES
    fits_inline = is_small and not has_cluster and not job.address and len(job.devices) < 2
    if job.engine == "inline" or (job.engine == "auto" and fits_inline):
        from silvic_ray.engines.inline import InlineEngine

        yield InlineEngine(prepared, local_devices(job.devices, forest)[0])
        return

    kinds = job.devices if has_cluster else local_devices(job.devices, forest)
    from silvic_ray.engines.ray_data import RayEngine
    from silvic_ray.engines.ray_session import ray_session

    with ray_session(job.address) as embedded:
        yield RayEngine(prepared, kinds, embedded)
