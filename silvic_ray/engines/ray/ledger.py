"""Keep track of which worker has which shard, and judge when a worker is taking too long.

Ray Data knows neither, and would wait for a frozen worker for ever. One ledger serves one round,
as an actor on the driver's node. It imports little, so that it starts quickly.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

VERIFIER = "verifier"
_TIMES_SLOWER = 4
_TIMINGS_KEPT = 64


class Patience(NamedTuple):
    """The limits, in seconds. docs/scaling.md explains them to users."""

    silent_s: float = 30
    """For a process that sends no pulse, and for shards that no worker takes up."""
    slow_s: float = 30
    """For the time that a worker has spent beyond four times what its peers would need."""
    stuck_s: float = 600
    """For a process that is alive but finishes no batch."""
    start_s: float = 120
    """For a round in which no worker has taken up a shard or is loading the model."""
    load_s: float = 3600

    @property
    def pulse_s(self) -> float:
        return self.silent_s / 10


class WorkerId(NamedTuple):
    node: str
    process: str
    role: str
    """The name of its kind of device, or `VERIFIER`."""


class Overdue(NamedTuple):
    shard: int
    node: str
    reason: str
    is_only_slow: bool


class Review(NamedTuple):
    overdue: list[Overdue]
    is_stalled: bool
    """Whether the round should end, as no sound worker has anything left to do."""


class _Timing(NamedTuple):
    size: int
    seconds: float


class _Claim(NamedTuple):
    size: int
    time: float


@dataclass
class _Worker:
    last_pulse: float
    last_progress: float
    batches: int = 0
    is_loading: bool = False
    lag_s: float = 0.0
    """What its finished shards took beyond their allowance. A quick shard pays some of it back."""
    claims: dict[int, _Claim] = field(default_factory=dict)


class Ledger:
    def __init__(self, patience: Patience, clock: Callable[[], float] = time.monotonic) -> None:
        self._patience, self._clock = patience, clock
        self._began = self._last_activity = clock()
        self._workers: dict[WorkerId, _Worker] = {}
        self._kinds: dict[int, str] = {}
        self._open_tries: dict[tuple[int, str], tuple[WorkerId, int]] = {}
        self._timings: dict[str, deque[_Timing]] = defaultdict(lambda: deque(maxlen=_TIMINGS_KEPT))

    def pulse(self, worker_id: WorkerId, batches: int, is_loading: bool) -> None:
        worker = self._heard_from(worker_id)
        if batches != worker.batches:
            worker.batches, worker.last_progress = batches, self._clock()
        worker.is_loading = is_loading

    def claim(self, worker_id: WorkerId, shard: int, size: int) -> int | None:
        """How many tries in a row ended with their process. None if another kind has the shard."""
        role, now = worker_id.role, self._clock()
        if role != VERIFIER and self._kinds.setdefault(shard, role) != role:
            self._last_activity = now
            return None
        crashes = 0
        if earlier := self._open_tries.get((shard, role)):
            self._workers[earlier[0]].claims.pop(shard, None)
            crashes = earlier[1] + 1
        self._open_tries[shard, role] = worker_id, crashes
        self._made_progress(worker_id).claims[shard] = _Claim(size, now)
        return crashes

    def is_open(self, worker_id: WorkerId, shard: int) -> bool:
        """Whether a worker of this role has claimed the shard, and not released it."""
        return (shard, worker_id.role) in self._open_tries

    def release(self, worker_id: WorkerId, shard: int) -> None:
        worker = self._made_progress(worker_id)
        if claim := worker.claims.pop(shard, None):
            del self._open_tries[shard, worker_id.role]
            worker.lag_s = max(self._lag_s(worker_id, claim), 0)
            self._timings[worker_id.role].append(_Timing(claim.size, self._clock() - claim.time))

    def review(self) -> Review:
        now, patience, overdue = self._clock(), self._patience, []
        for worker_id, worker in self._workers.items():
            for shard, claim in worker.claims.items():
                if late := self._lateness(worker_id, claim):
                    overdue.append(Overdue(shard, worker_id.node, *late))
                else:
                    self._last_activity = now
            is_loading = worker.is_loading and now - worker.last_pulse < patience.silent_s
            if is_loading and not self._kinds and now - self._began < patience.load_s:
                self._last_activity = now
        idle_s = patience.silent_s if self._kinds else patience.start_s
        # A sound worker may be between two shards, so even an overdue shard waits a moment.
        limit_s = patience.pulse_s if overdue else idle_s
        return Review(overdue, now - self._last_activity > limit_s)

    def _heard_from(self, worker_id: WorkerId) -> _Worker:
        now = self._clock()
        worker = self._workers.setdefault(worker_id, _Worker(now, now))
        worker.last_pulse = now
        return worker

    def _made_progress(self, worker_id: WorkerId) -> _Worker:
        worker = self._heard_from(worker_id)
        worker.last_progress = self._clock()
        if worker.lag_s <= self._patience.slow_s:
            self._last_activity = self._clock()
        return worker

    def _lateness(self, worker_id: WorkerId, claim: _Claim) -> tuple[str, bool] | None:
        worker, now = self._workers[worker_id], self._clock()
        if (silent_s := now - worker.last_pulse) > self._patience.silent_s:
            return f"has given no sign of life for {silent_s:.0f} s", False
        if (stuck_s := now - worker.last_progress) > self._patience.stuck_s:
            return f"has finished no batch for {stuck_s:.0f} s", False
        if self._lag_s(worker_id, claim) > self._patience.slow_s:
            return f"is over {_TIMES_SLOWER} times as slow as the others", True
        return None

    def _lag_s(self, worker_id: WorkerId, claim: _Claim) -> float:
        """The worker's lag if it released this shard now."""
        if not (timings := self._timings[worker_id.role]):
            return -math.inf
        # A small shard takes about as long as any other, and a large one in proportion.
        usual_s = max(
            median(timing.seconds for timing in timings),
            median(timing.seconds / max(timing.size, 1) for timing in timings) * claim.size,
        )
        elapsed_s = self._clock() - claim.time
        return self._workers[worker_id].lag_s + elapsed_s - _TIMES_SLOWER * usual_s
