"""A worker's side of the ledger."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from silvic_ray.engines.ray.ledger import WorkerId
from silvic_ray.state.records import Shard


class Reporter:
    """Sends pulses for as long as its process runs. `ledger` is the `Ledger` actor's handle."""

    def __init__(self, ledger: Any, role: str, pulse_s: float) -> None:
        self._ledger = ledger
        self._pulse_s = pulse_s
        self._batches = 0
        context = ray.get_runtime_context()
        self._id = WorkerId(context.get_node_id(), uuid.uuid4().hex, role)
        # The ledger keeps the actor's handle, so that the driver can kill it. A handle from
        # `current_actor` does not keep the actor alive.
        ledger.join.remote(self._id, context.current_actor)
        self.is_loading = True
        threading.Thread(target=self._send_pulses, daemon=True).start()

    def _send_pulses(self) -> None:
        while True:
            self._ledger.pulse.remote(self._id, self._batches, self.is_loading)
            time.sleep(self._pulse_s)

    def count_batch(self) -> None:
        self._batches += 1

    def was_left_open(self, shard: Shard) -> bool:
        return bool(ray.get(self._ledger.is_open.remote(self._id, shard.number)))

    @contextmanager
    def claimed(self, shard: Shard) -> Iterator[int | None]:
        """Claim the shard for the `with` block. Gives how many of its tries have crashed in a row.

        Gives None, and claims nothing, if another kind of device has the shard.
        """
        answer = self._ledger.claim.remote(self._id, self._batches, shard.number, shard.size)
        crashes: int | None = ray.get(answer)
        try:
            yield crashes
        finally:
            if crashes is not None:
                self._ledger.release.remote(self._id, self._batches, shard.number)
