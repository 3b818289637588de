"""Have Ray running: the caller's own, a cluster that is joined, or a private one.

Importing this module does not import Ray.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from silvic_ray.engines.ray.quiet import quiet_backend, quiet_loggers
from silvic_ray.errors import RunError
from silvic_ray.machine import environment


def named_cluster(address: str | None) -> str | None:
    """The address that was given, or that `ray job submit` set."""
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def ray_is_running() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def can_start_ray() -> bool:
    """A private Ray needs a temporary folder, which a read-only container may lack."""
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    return os.access(folder, os.W_OK) or not Path(folder).exists()


def last_line(error: BaseException) -> str:
    """The last line of the error's message, which is where Ray puts the original cause."""
    lines = str(error).strip().splitlines()
    return lines[-1].rstrip(".") if lines else type(error).__name__


@dataclass
class _Kept:
    stack: ExitStack
    is_embedded: bool | None = None
    """None until a session has started."""


_kept: ContextVar[_Kept | None] = ContextVar("kept", default=None)


@contextmanager
def keeping_ray() -> Iterator[None]:
    """Keep the first `ray_session` in this block open until the block ends. Later ones reuse it."""
    with ExitStack() as stack:
        token = _kept.set(_Kept(stack))
        stack.callback(_kept.reset, token)
        yield


@contextmanager
def ray_session(address: str | None = None, **resources: Any) -> Iterator[bool]:
    """Have Ray running within the block, and leave it as it was found.

    Gives True if this started a private Ray. `resources` apply only to a private one.
    """
    # Ray reads this at import. Without it, Ray would upload the current folder under `uv run`.
    with environment(RAY_ENABLE_UV_RUN_RUNTIME_ENV="0"):
        import ray.data

    kept = _kept.get()
    if kept and not resources:
        if kept.is_embedded is None:
            _kept.set(None)  # So that the inner call starts a session, and does not come here.
            try:
                kept.is_embedded = kept.stack.enter_context(ray_session(address))
            finally:
                _kept.set(kept)
        yield kept.is_embedded
        return
    with ExitStack() as stack:
        stack.enter_context(quiet_loggers())
        if ray.is_initialized():
            yield False
        elif cluster := named_cluster(address):
            stack.callback(ray.shutdown)
            with quiet_backend():
                _init(
                    cluster, f"join the Ray cluster at {cluster}", "check --address and the token"
                )
            yield False
        else:
            from silvic_ray.engines.ray.embedded import confined

            options = stack.enter_context(confined()) | resources
            stack.callback(ray.shutdown)
            _init("local", "start Ray", "try --engine inline", **options)
            yield True


def _init(address: str, action: str, remedy: str, **options: Any) -> None:
    import ray

    on_term = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except Exception as error:
        raise RunError(f"cannot {action}: {last_line(error)}; {remedy}") from None
    finally:
        # Ray's own handler would exit without our clean-up.
        if on_term is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)
