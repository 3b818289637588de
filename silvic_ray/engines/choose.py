"""Choose a job's engine, and start it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from silvic_ray import devices
from silvic_ray.engines.base import Engine
from silvic_ray.engines.inline import InlineEngine
from silvic_ray.engines.ray.session import can_start_ray, named_cluster, ray_is_running, ray_session
from silvic_ray.model.forest import Forest
from silvic_ray.spec import Job
from silvic_ray.state.records import Shard
from silvic_ray.worker.instructions import Instructions

# Below this, starting Ray would take longer than the work.
_MOST_INLINE_BYTES = 1 << 30


@contextmanager
def open_engine(
    job: Job, forests: Sequence[Forest], instructions: Instructions, shards: Sequence[Shard]
) -> Iterator[Engine]:
    """Raises if a device is absent: at once, or on a cluster after `--wait-for-devices`."""
    needs = instructions.needs
    has_cluster = named_cluster(job.address) is not None or ray_is_running()
    is_inline = job.engine == "inline" or (
        job.engine == "auto" and not has_cluster and _suits_inline(job, shards)
    )

    kinds = []
    if is_inline or not has_cluster:
        for name in job.devices:
            devices.backend(name).describe()  # It raises, and says what is missing.
        kinds = devices.choose(job.devices, forests, needs, devices.is_here)
    if is_inline:
        yield InlineEngine(forests, instructions, kinds[0], job.max_workers)
        return

    with ray_session(job.address) as is_embedded:
        from silvic_ray.engines.ray.engine import RayEngine
        from silvic_ray.engines.ray.pools import find_pools, is_in_cluster

        kinds = kinds or devices.choose(job.devices, forests, needs, is_in_cluster)
        wait_s = 0 if is_embedded else job.wait_for_devices
        pools = find_pools(kinds, wait_s, job.max_workers)
        engine = RayEngine(forests, instructions, pools, is_embedded, job.max_workers, wait_s)
        engine.check_local_paths(shards)
        yield engine


def _suits_inline(job: Job, shards: Sequence[Shard]) -> bool:
    if job.address or len(job.devices) > 1:
        return False
    is_small = sum(shard.size for shard in shards) <= _MOST_INLINE_BYTES
    return is_small or not can_start_ray()
