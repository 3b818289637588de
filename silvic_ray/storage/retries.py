"""Give each try of a request a deadline, and try again after a fault that may pass.

The clients' own retries are turned off, so the limits here are the only ones. docs/storage.md
states them.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar

from silvic_ray.errors import SilvicError
from silvic_ray.storage.cutoff import check_cutoff, sleep, wait_for
from silvic_ray.storage.faults import Fault, error_for

TRIES = 8
BACKOFF_S = 0.25
DEADLINE_S = 20.0
_BYTES_A_SECOND = 2 << 20
# Each timeout triples the time per byte for the next try, so that a slow link still finishes.
_SLOWDOWN = 3
# Only these faults are retried. S3 sometimes denies a request that it allows a moment later.
_MOST_FAILURES = {
    Fault.PASSING: TRIES,
    Fault.NO_CREDENTIALS: TRIES,
    Fault.TIMED_OUT: 4,
    Fault.DENIED: 3,
}

_retried: ContextVar[list[Fault] | None] = ContextVar("retried", default=None)


def with_retries[T](
    start: Callable[[], Future[T]], handle: Callable[[BaseException], Fault], size: int
) -> T:
    """Make a request that moves `size` bytes, with retries.

    `start` begins one try. `handle` gives the `Fault` for a try's exception.
    """
    failures: Counter[Fault] = Counter()
    while True:
        check_cutoff()
        transfer_s = size / _BYTES_A_SECOND * _SLOWDOWN ** failures[Fault.TIMED_OUT]
        future = start()
        try:
            is_done = wait_for(future, DEADLINE_S + transfer_s)
        finally:
            future.cancel()
        cause = future.exception() if is_done else TimeoutError()
        if cause is None:
            return future.result()
        if isinstance(cause, SilvicError | MemoryError) or not isinstance(cause, Exception):
            raise cause
        fault = Fault.TIMED_OUT if isinstance(cause, TimeoutError) else handle(cause)
        failures[fault] += 1
        if failures[fault] >= _MOST_FAILURES.get(fault, 1) or failures.total() >= TRIES:
            raise error_for(fault, cause, failures.total()) from None
        if (retried := _retried.get()) is not None:
            retried.append(fault)
        # At random, so that workers which failed together do not return together.
        sleep(BACKOFF_S * 2 ** failures.total() * random.uniform(0.5, 1))


@contextmanager
def noting_retries() -> Iterator[list[Fault]]:
    """Gives a list. Each retry inside the `with` block adds its fault to it."""
    retried: list[Fault] = []
    token = _retried.set(retried)
    try:
        yield retried
    finally:
        _retried.reset(token)


def attempts() -> Iterator[int]:
    """Yield the numbers of `TRIES` attempts, from 0, with growing waits between them.

    Use it to poll for work that a store acknowledges before the work is done.
    """
    for attempt in range(TRIES):
        sleep(BACKOFF_S * (2**attempt - 1))
        yield attempt
