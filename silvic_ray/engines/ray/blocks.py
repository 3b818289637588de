"""Group a job's shards into the blocks that Ray Data hands to actors."""

from collections.abc import Sequence

from silvic_ray.sources.bundling import bundle
from silvic_ray.state.records import Shard

# A block should not be small, as each costs Ray Data tens of milliseconds. Nor should it be large,
# as it is redone whole if its worker is lost.
_LEAST_BYTES_A_THREAD = 64 << 20
_MOST_BYTES_A_THREAD = 4 << 30
_MOST_SHARDS = 256
_BLOCKS_A_WORKER = 12
# The cluster may grow after the blocks are cut, so plan for two larger pools, measured in threads.
# Cut at least one block for each worker of the smaller pool. Where the limits on a block's size
# allow, cut `_BLOCKS_A_WORKER` blocks for each worker of the larger pool.
_FEWEST_THREADS_TO_COME = 128
_MOST_THREADS_TO_COME = 512


def blocks_of(
    shards: Sequence[Shard], workers: int, threads: int, most_workers: int | None
) -> list[list[Shard]]:
    """The pool has `workers` now, each with `threads` threads.

    It may grow to `most_workers`, or without limit if that is None.
    """

    def workers_for(threads_in_all: int) -> int:
        to_come = threads_in_all // threads
        return max(workers, min(to_come, most_workers or to_come))

    total = sum(shard.size for shard in shards)
    balanced = total // (workers_for(_MOST_THREADS_TO_COME) * _BLOCKS_A_WORKER)
    bounded = min(max(balanced, _LEAST_BYTES_A_THREAD * threads), _MOST_BYTES_A_THREAD * threads)
    one_for_each_worker = total // workers_for(_FEWEST_THREADS_TO_COME)
    return bundle(shards, min(bounded, one_for_each_worker), _MOST_SHARDS)
