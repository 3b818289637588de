"""End a group of requests early: at a set time, or when the work that needs them is given up.

A cutoff applies through a context variable, so it also reaches requests made deep inside a reader.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, Self

from silvic_ray.errors import RunError, SilvicError

REQUESTS_AT_ONCE = 32
_POLL_S = 0.1
_CLEAN_UP_S = 30.0
# An interrupted run must end within 10 s. This is the limit for each of its three clean-up steps.
_CLEAN_UP_AFTER_A_STOP_S = 2.0
_WAIT_FOR_THREADS_S = 1.0

_applied: ContextVar[tuple["Cutoff", ...]] = ContextVar("cutoffs", default=())


class Cutoff:
    def __init__(self, after_s: float = math.inf) -> None:
        self._time = time.monotonic() + after_s

    def reach_now(self) -> None:
        self._time = -math.inf

    @property
    def is_reached(self) -> bool:
        return time.monotonic() >= self._time

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _applied.set((*_applied.get(), self))
        try:
            yield
        finally:
            _applied.reset(token)


def check_cutoff() -> None:
    if any(cutoff.is_reached for cutoff in _applied.get()):
        raise RunError("the run was stopped before the store answered")


def wait_for(future: futures.Future[Any], seconds: float) -> bool:
    """Wait, and say whether the future ended in time. Raises RunError once a cutoff is reached."""
    end = time.monotonic() + seconds
    while not future.done() and (left := end - time.monotonic()) > 0:
        check_cutoff()
        futures.wait([future], min(left, _POLL_S))
    return future.done()


def sleep(seconds: float) -> None:
    """Raises RunError once a cutoff is reached."""
    wait_for(futures.Future(), seconds)


@contextmanager
def cleaning_up(cause: BaseException | None) -> Iterator[None]:
    """Run a clean-up step under a time limit, and ignore any SilvicError from it.

    `cause` is the exception that ended the run, if any. After an interrupt the limit is shorter.
    """
    was_stopped = cause is not None and not isinstance(cause, Exception)
    cutoff = Cutoff(_CLEAN_UP_AFTER_A_STOP_S if was_stopped else _CLEAN_UP_S)
    with cutoff.applied(), suppress(SilvicError):
        yield


class Threads:
    """A thread pool whose work is cut off by `stop`, or at the end of its `with` block."""

    def __init__(self, count: int) -> None:
        self._pool = futures.ThreadPoolExecutor(count)
        self._cutoff = Cutoff()
        self._unfinished: set[futures.Future[Any]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._cutoff.reach_now()
        self._pool.shutdown(wait=False, cancel_futures=True)
        # A thread in a scoring kernel, or waiting on a hung disk, cannot be stopped. It is left
        # behind.
        running = [future for future in self._unfinished.copy() if not future.done()]
        futures.wait(running, _WAIT_FOR_THREADS_S)

    def submit[R](self, work: Callable[..., R], *arguments: Any) -> futures.Future[R]:
        with self._cutoff.applied():
            context = copy_context()
        future = self._pool.submit(context.run, work, *arguments)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future


def at_once[T, R](
    request: Callable[[T], R], items: Iterable[T], most: int = REQUESTS_AT_ONCE
) -> list[R]:
    """Make a request for each item, several at a time. The first failure cuts off the others."""
    with Threads(most) as threads:
        pending = [threads.submit(request, item) for item in items]
        for future in futures.as_completed(pending):
            future.result()
        return [future.result() for future in pending]
