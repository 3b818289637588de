"""Keep track of which worker has which shard, and judge when a worker is taking too long.

Ray Data knows neither, and would wait for a frozen worker for ever. One ledger serves one round,
as an actor on the driver's node. It imports little, so that it starts quickly.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

VERIFIER = "verifier"
_TIMES_SLOWER = 4
_TIMINGS_A_WORKER = 4
_PEERS_COMPARED = 16


class Patience(NamedTuple):
    """How many seconds a round tolerates each kind of delay. docs/scaling.md explains them."""

    silent_s: float = 30
    """For a process that sends no pulse, which is its regular sign of life."""
    slow_s: float = 30
    """For a worker's total overrun: its time on shards, less four times what its peers need."""
    stuck_s: float = 600
    """For a process that is alive but finishes no batch."""
    idle_s: float = 30
    """For a round in which no worker has a shard."""
    start_s: float = 120
    """As `idle_s`, but before any worker has claimed a shard in the round."""
    load_s: float = 3600
    """For loading the model."""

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
    """Whether the round should end, because every worker is either idle or overdue."""
    silent_nodes: list[str]
    """Nodes with a worker that sends no pulse. The worker may be frozen, or ended by Ray."""


class _Timing(NamedTuple):
    size: int
    batches: int
    seconds: float


class _Claim(NamedTuple):
    size: int
    time: float
    batches_before: int


class _Try(NamedTuple):
    worker_id: WorkerId
    crashes_before: int


@dataclass
class _Worker:
    handle: Any
    joined: float
    last_pulse: float
    last_progress: float
    batches: int = 0
    is_loading: bool = True
    lag_s: float = 0.0
    """A running total of its finished shards' `_excess_s`. A quick shard lowers it, down to 0."""
    claims: dict[int, _Claim] = field(default_factory=dict)
    timings: deque[_Timing] = field(default_factory=lambda: deque(maxlen=_TIMINGS_A_WORKER))


class Ledger:
    """In every method, `batches` is the number of batches that the worker has finished so far."""

    def __init__(self, patience: Patience, clock: Callable[[], float] = time.monotonic) -> None:
        self._patience = patience
        self._clock = clock
        self._last_reading = clock()
        self._now = self._last_activity = 0.0
        self._workers: dict[WorkerId, _Worker] = {}
        self._kind_of_shard: dict[int, str] = {}
        self._open_tries: dict[tuple[int, str], _Try] = {}  # By shard and role.

    def join(self, worker_id: WorkerId, handle: Any) -> None:
        self._advance()
        self._workers[worker_id] = _Worker(handle, self._now, self._now, self._now)

    def handles(self) -> list[Any]:
        return [worker.handle for worker in self._workers.values()]

    def pulse(self, worker_id: WorkerId, batches: int, is_loading: bool) -> None:
        self._heard_from(worker_id, batches).is_loading = is_loading

    def claim(self, worker_id: WorkerId, batches: int, shard: int, size: int) -> int | None:
        """Record that the worker has begun the shard.

        Gives how many tries of the shard have crashed in a row, or None if another kind of device
        has claimed it.
        """
        worker, role = self._made_progress(worker_id, batches), worker_id.role
        if role != VERIFIER and self._kind_of_shard.setdefault(shard, role) != role:
            return None
        crashes = 0
        if earlier := self._open_tries.get((shard, role)):
            self._workers[earlier.worker_id].claims.pop(shard, None)
            crashes = earlier.crashes_before + 1
        self._open_tries[shard, role] = _Try(worker_id, crashes)
        worker.claims[shard] = _Claim(size, self._now, batches)
        return crashes

    def is_open(self, worker_id: WorkerId, shard: int) -> bool:
        """Whether a worker of this role has claimed the shard, and not released it."""
        return (shard, worker_id.role) in self._open_tries

    def release(self, worker_id: WorkerId, batches: int, shard: int) -> None:
        worker = self._made_progress(worker_id, batches)
        if claim := worker.claims.get(shard):
            # One pause delays every shard that the worker holds. Divide the excess among those
            # shards, so that the pause is not counted in full for each.
            excess_s = self._excess_s(worker_id, claim) / len(worker.claims)
            worker.lag_s = max(worker.lag_s + excess_s, 0)
            worker.timings.append(self._timing(worker, claim))
            del worker.claims[shard], self._open_tries[shard, worker_id.role]

    def review(self) -> Review:
        self._advance()
        patience, overdue = self._patience, []
        for worker_id, worker in self._workers.items():
            for shard, claim in worker.claims.items():
                if late := self._overdue(worker_id, shard, claim):
                    overdue.append(late)
                else:
                    self._last_activity = self._now
        alive = {
            worker_id: worker
            for worker_id, worker in self._workers.items()
            if self._silent_s(worker) <= patience.silent_s
        }
        if self._awaits_loading(alive):
            self._last_activity = self._now
        if overdue:
            # Still wait for one pulse: a sound worker may be between two shards.
            limit_s = patience.pulse_s
        else:
            limit_s = patience.idle_s if self._kind_of_shard else patience.start_s
        is_stalled = self._now - self._last_activity > limit_s
        silent_nodes = {worker_id.node for worker_id in self._workers.keys() - alive}
        return Review(overdue, is_stalled, sorted(silent_nodes))

    def _advance(self) -> None:
        """Advance `_now`, by a capped step: a long gap means that the ledger's own node paused."""
        before, self._last_reading = self._last_reading, self._clock()
        self._now += min(self._last_reading - before, self._patience.silent_s / 3)

    def _heard_from(self, worker_id: WorkerId, batches: int) -> _Worker:
        self._advance()
        worker = self._workers[worker_id]
        worker.last_pulse = self._now
        if batches > worker.batches:
            worker.batches, worker.last_progress = batches, self._now
        return worker

    def _made_progress(self, worker_id: WorkerId, batches: int) -> _Worker:
        worker = self._heard_from(worker_id, batches)
        worker.last_progress, worker.is_loading = self._now, False
        if worker.lag_s <= self._patience.slow_s:
            self._last_activity = self._now
        return worker

    def _silent_s(self, worker: _Worker) -> float:
        return self._now - worker.last_pulse

    def _awaits_loading(self, alive: dict[WorkerId, _Worker]) -> bool:
        """Whether a worker is loading the model, and no other of its role is ready."""
        ready = {worker_id.role for worker_id, worker in alive.items() if not worker.is_loading}
        return any(
            worker_id.role not in ready and self._now - worker.joined < self._patience.load_s
            for worker_id, worker in alive.items()
        )

    def _overdue(self, worker_id: WorkerId, shard: int, claim: _Claim) -> Overdue | None:
        worker = self._workers[worker_id]
        if (silent_s := self._silent_s(worker)) > self._patience.silent_s:
            reason = f"has given no sign of life for {silent_s:.0f} s"
            return Overdue(shard, worker_id.node, reason, is_only_slow=False)
        if (stuck_s := self._now - worker.last_progress) > self._patience.stuck_s:
            reason = f"has finished no batch for {stuck_s:.0f} s"
            return Overdue(shard, worker_id.node, reason, is_only_slow=False)
        if worker.lag_s + self._excess_s(worker_id, claim) > self._patience.slow_s:
            reason = f"is over {_TIMES_SLOWER} times as slow as the others"
            return Overdue(shard, worker_id.node, reason, is_only_slow=True)
        return None

    def _timing(self, worker: _Worker, claim: _Claim) -> _Timing:
        batches = worker.batches - claim.batches_before
        return _Timing(max(claim.size, 1), max(batches, 1), self._now - claim.time)

    def _excess_s(self, worker_id: WorkerId, claim: _Claim) -> float:
        """The shard's time so far, less four times what other workers of this role usually need.

        It is -inf if none of them has finished a shard.
        """
        peers = (
            worker.timings
            for other, worker in self._workers.items()
            if worker.timings and other.role == worker_id.role and other != worker_id
        )
        theirs = [timing for timings in islice(peers, _PEERS_COMPARED) for timing in timings]
        if not theirs:
            return -math.inf
        so_far = self._timing(self._workers[worker_id], claim)
        # A shard may take longer for being larger, or for unpacking to more batches.
        usual_s = max(
            median(timing.seconds for timing in theirs),
            median(timing.seconds / timing.size for timing in theirs) * so_far.size,
            median(timing.seconds / timing.batches for timing in theirs) * so_far.batches,
        )
        return so_far.seconds - _TIMES_SLOWER * usual_s
