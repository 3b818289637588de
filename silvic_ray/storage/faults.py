"""The ways in which a request to a store fails, and what the user is told of each."""

from enum import Enum, auto

from silvic_ray.errors import InputError, OutputRefusedError, RunError

_AGAIN = "then run the same command again"


class Fault(Enum):
    ABSENT = auto()
    """The file is not there, or is no longer the version that the request named."""
    NAME_TAKEN = auto()
    DENIED = auto()
    NO_CREDENTIALS = auto()
    TIMED_OUT = auto()
    PASSING = auto()
    """Throttling, a server's error or a broken connection."""
    UNSUPPORTED = auto()
    BAD_OPTION = auto()


class DeniedError(RunError):
    """The store knows who we are, and does not allow the request."""


class UnsupportedError(OutputRefusedError):
    """The store cannot do something that a safe commit needs."""


def fault_of_status(status: int) -> Fault:
    return {
        401: Fault.NO_CREDENTIALS,
        403: Fault.DENIED,
        404: Fault.ABSENT,
        412: Fault.ABSENT,
        501: Fault.UNSUPPORTED,
    }.get(status, Fault.PASSING)


def error_for(fault: Fault, cause: BaseException, tries: int) -> Exception:
    """What to raise once a request is given up. The caller adds the path to the message."""
    said = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
    match fault:
        case Fault.ABSENT:
            return FileNotFoundError(said)
        case Fault.NAME_TAKEN:
            return FileExistsError(said)
        case Fault.DENIED:
            return DeniedError(f"access is denied ({said}); give each node access, {_AGAIN}")
        case Fault.NO_CREDENTIALS:
            return RunError(
                f"there are no valid credentials ({said}); check each node's role or keys, {_AGAIN}"
            )
        case Fault.TIMED_OUT:
            return RunError(
                f"the store did not answer in time, in {tries} tries; check the network, {_AGAIN}"
            )
        case Fault.PASSING:
            return RunError(f"the store failed {tries} times ({said}); check it, {_AGAIN}")
        case Fault.UNSUPPORTED:
            return cannot_commit(f"refuses a request that the commit needs ({said})")
        case Fault.BAD_OPTION:
            return InputError(f"{said}; check the URI and the job file's storage options")


def cannot_commit(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"a result cannot be committed safely here, as the store {reason}; "
        "write to a disk, or to S3, GCS or Azure with no other protocol in the URI"
    )


def is_storage_fault(error: BaseException) -> bool:
    """Whether the store failed, as opposed to a reader finding bad bytes in what it was given."""
    # pyarrow reports damaged files as a bare OSError with no number.
    is_bare = type(error) is OSError and error.errno is None
    return isinstance(error, RunError | OSError) and not is_bare
