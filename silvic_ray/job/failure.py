"""The contents of `_failure.json`.

`ray job submit` turns every exit code into 1, so schedulers read this file instead.
"""

import datetime as dt

import msgspec

from silvic_ray.errors import RunError, SilvicError, unexpected


def describe_failure(raised: BaseException) -> bytes:
    if isinstance(raised, SilvicError):
        error = raised
    elif isinstance(raised, MemoryError):
        error = unexpected(raised)
    elif isinstance(raised, Exception):
        error = SilvicError(str(raised))
    else:
        error = RunError("the run was stopped")
    return msgspec.json.encode(
        {
            "exit_code": error.exit_code,
            "kind": error.kind,
            "retryable": error.retryable,
            "error": type(raised).__name__,
            "message": str(error),
            "facts": error.facts,
            "time": dt.datetime.now(dt.UTC).replace(microsecond=0),
        }
    )
