"""Run a Ray Dataset so that the caller is never blocked by it, and can end it at any time.

Ray Data's own iterator waits without limit, both for a block and for its actors to stop.
"""

import queue
import threading
import uuid
from typing import Any, Self

import pyarrow as pa

_WAIT_FOR_END_S = 2.0

_ended: set[str] = set()


class _EndedError(Exception):
    pass


class Stream:
    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self._items: queue.SimpleQueue[pa.Table | Exception | None] = queue.SimpleQueue()
        self._reader: threading.Thread | None = None
        self.is_exhausted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _ended.add(self._id)
        if self._reader:
            self._reader.join(_WAIT_FOR_END_S)

    def start(self, dataset: Any) -> None:
        dataset.context.custom_execution_callback_classes.append(_ender(self._id))
        self._reader = threading.Thread(target=self._read, args=[dataset], daemon=True)
        self._reader.start()

    def next_block(self, wait_s: float) -> pa.Table | None:
        """None if there is none in time, or none left. Raises whatever stopped the dataset."""
        try:
            item = self._items.get(timeout=wait_s)
        except queue.Empty:
            return None
        if isinstance(item, Exception):
            raise item
        self.is_exhausted = item is None
        return item

    def _read(self, dataset: Any) -> None:
        try:
            options = {"batch_size": None, "batch_format": "pyarrow", "prefetch_batches": 0}
            for block in dataset.iter_batches(**options):
                self._items.put(block)
            self._items.put(None)
        except Exception as error:
            self._items.put(error)


def _has_ended(stream_id: str) -> bool:
    return stream_id in _ended


def _ender(stream_id: str) -> type:
    """A Ray Data callback class that ends the dataset once the stream's `with` block has ended.

    Ray pickles the class, so it holds only the stream's id and not the stream.
    """

    class Ender:
        def on_execution_step(self, _: object) -> None:
            if _has_ended(stream_id):
                raise _EndedError("the driver has ended this dataset")

        def ignore(self, *_: object) -> None:
            pass

        before_execution_starts = after_execution_succeeds = after_execution_fails = ignore

    return Ender
