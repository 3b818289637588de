"""Show how far a job is: a bar on a terminal, plain lines in a log."""

import logging
import shutil
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm

from silvic_ray.state.records import Receipt, Shard

_LINE_INTERVAL_S = 10.0

log = logging.getLogger(__name__)


def _bar(total: int) -> "tqdm[Any]":
    # A container's terminal may report no size, and tqdm would then draw nothing.
    columns, lines = shutil.get_terminal_size()
    layout = "{percentage:3.0f}% |{bar}| {desc}"
    return tqdm(total=total, bar_format=layout, leave=False, ncols=columns - 1, nrows=lines)


class Progress:
    """Time left is judged by bytes, because the planner does not count rows."""

    def __init__(self, shards: Sequence[Shard], waiting_for: Callable[[], str]) -> None:
        self._waiting_for, self._shard_count = waiting_for, len(shards)
        self._total = max(sum(shard.size for shard in shards), 1)
        self._rows = self._bytes = self._done = 0
        self._began = self._last_result = time.monotonic()
        self._ended = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        on_terminal = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._bar = _bar(self._total) if on_terminal else None

    def __enter__(self) -> "Progress":
        self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._ticker.join(timeout=1)  # It may be asking a cluster that does not answer.
        if self._bar is not None:
            self._bar.close()

    def add(self, receipts: Sequence[Receipt]) -> None:
        self._rows += sum(receipt.rows for receipt in receipts)
        self._bytes += sum(receipt.shard.size for receipt in receipts)
        self._done += len(receipts)
        self._last_result = time.monotonic()

    def _tick(self) -> None:
        while not self._ended.wait(_LINE_INTERVAL_S if self._bar is None else 0.2):
            if self._bar is None:
                log.info("%s", self._line())
            else:
                self._bar.n = self._bytes
                self._bar.set_description_str(self._line())

    def _line(self) -> str:
        now = time.monotonic()
        line = f"{self._done:,} of {self._shard_count:,} shards, {self._rows:,} rows"
        if self._bytes:
            elapsed = now - self._began
            left = tqdm.format_interval(elapsed * (self._total - self._bytes) / self._bytes)
            line += f", {tqdm.format_sizeof(self._rows / elapsed)} rows/s, {left} left"
        if now - self._last_result >= _LINE_INTERVAL_S * 0.9:
            line += f"; waiting for {self._waiting_for()}"
        return line
