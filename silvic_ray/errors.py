"""Expected failures. Each message names the place, the cause and the remedy."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

from silvic_ray.redaction import redact


class SilvicError(Exception):
    """A failure that is shown as one message, without a traceback and without secrets.

    The constructor's keyword arguments become attributes. Each subclass declares its own.
    """

    exit_code: ClassVar[int] = 1
    kind: ClassVar[str] = "internal"
    """A stable name for schedulers, which `_failure.json` also holds."""
    retryable: ClassVar[bool] = False
    """Whether the same command may succeed later, with nothing repaired."""

    def __init__(self, message: str, **facts: Any) -> None:
        # Escape bytes that are not UTF-8, as in a file name, so that the message can be printed
        # and stored.
        super().__init__(redact(message).encode(errors="backslashreplace").decode())
        vars(self).update(facts)

    @property
    def facts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def reworded(self, message: str) -> Self:
        """A copy of this error with a new message, such as one that adds the place or a remedy."""
        return type(self)(message, **self.facts)


class InputError(SilvicError, ValueError):
    """Bad arguments or input data."""

    exit_code, kind = 2, "bad_input"


class InputNotReadyError(InputError):
    """The input is absent, unfinished or still changing."""

    kind, retryable = "input_not_ready", True
    uri: str


class OutputRefusedError(InputError):
    """The output holds something that this job may not replace. Nothing is written there."""

    kind = "output_refused"


class ModelError(InputError):
    """A model that is damaged, or that cannot be scored exactly."""

    kind = "bad_model"


class DeviceError(SilvicError):
    """A device that was asked for is absent, or cannot be set up."""

    exit_code, kind = 2, "bad_device"


class DeviceTimeoutError(DeviceError):
    """No node of the cluster had the device in time."""

    kind, retryable = "no_device", True
    device: str
    waited_s: float


class CheckError(SilvicError):
    """A check on the result failed."""

    exit_code, kind = 3, "failed_check"


class HeldError(CheckError):
    """The gate held the commit. The scores stay staged."""

    kind = "held"
    checks: list[str]
    """The names of the checks that failed."""
    baseline: str | None
    limit: float | None
    """`--max-drift`, if given. This and `baseline` are None if no drift was measured."""
    shifted: dict[str, float]
    """The stability index of each score and feature that is over the limit."""
    page: str
    """Where the report's page is."""


class WrongScoreError(CheckError):
    """A device or a written row differs from the reference."""

    kind = "wrong_score"
    device: str
    file: str | None
    """The input file. This and the next two are None if a self-test failed."""
    row: int | None
    column: str | None


class RunError(SilvicError):
    """Storage, a worker, a running device or another run got in the way."""

    kind, retryable = "interrupted", True


class LeaseLostError(RunError):
    """Another run took the output over while this one was stalled."""


def unexpected(error: BaseException) -> SilvicError:
    """Turn an unexpected exception into an out-of-memory error, or else into a bug report.

    The report's message holds the traceback, with secrets blanked.
    """
    if _is_out_of_memory(error):
        return RunError(
            f"out of memory ({str(error) or type(error).__name__}); lower --max-workers or use a "
            "machine with more memory, then run the same command again"
        )
    trace = "".join(traceback.format_exception(error))
    return SilvicError(f"this is a fault in silvic-ray; please report it\n{trace}")


def _is_out_of_memory(error: BaseException) -> bool:
    # A thread fails to start when there is no memory for its stack.
    return isinstance(error, MemoryError) or str(error) == "can't start new thread"


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Replace an exception whose traceback would show a secret. Any other passes unchanged."""
    try:
        yield
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        if redact(trace) == trace:
            raise
        shown = error if isinstance(error, SilvicError) else unexpected(error)
        raise shown from None
