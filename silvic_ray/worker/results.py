"""What a worker hands on. These values cross processes, so they are plain data."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from silvic_ray import errors
from silvic_ray.state.records import Part, Receipt


class Staged(Struct, tag=True):
    """A scored shard on its way to the verifier."""

    receipt: Receipt
    samples: list[bytes | Part]
    """For each part, its encoded samples, or the staged file that holds them."""


class Verified(Struct, tag=True):
    receipt: Receipt


class Failure(Struct, tag=True):
    """An error returned as data. Ray would wrap a raised error, and log any secrets in it."""

    name: str
    message: str
    facts: dict[str, Any]

    def error(self) -> errors.SilvicError:
        error: errors.SilvicError = getattr(errors, self.name)(self.message, **self.facts)
        return error


def outcome_of[T](work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except Exception as raised:
        error = raised if isinstance(raised, errors.SilvicError) else errors.unexpected(raised)
        # `Failure.error` looks the class up in `errors`. If it is not there, name its nearest base
        # class that is.
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return Failure(public.__name__, str(error), error.facts)


@contextmanager
def timed(receipt: Receipt, step: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    receipt.seconds[step] = receipt.seconds.get(step, 0) + time.perf_counter() - began
