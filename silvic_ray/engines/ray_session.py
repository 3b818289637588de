"""Join a Ray cluster, or start a private one that never leaves loopback."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants

from silvic_ray.engines import named_cluster
from silvic_ray.errors import RunError
from silvic_ray.storage import redact

_LOOPBACK_ONLY = {
    # Otherwise Ray finds the machine's address on the network, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def ray_session(address: str | None, quiet: bool = False) -> Iterator[bool]:
    """Have Ray running, and leave it as it was found. Gives whether this started a private one."""
    with ExitStack() as stack:
        if quiet:
            stack.enter_context(_silenced())
        if ray.is_initialized():
            yield False
            return
        # These raise if a later Ray drops a name, rather than quietly opening ports.
        stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        cluster, options = named_cluster(address), {}
        if cluster is None:
            options = _confine(stack)
        stack.callback(ray.shutdown)
        _start(cluster, options)
        yield cluster is None


def _confine(stack: ExitStack) -> dict[str, Any]:
    # Workers must import the very package that the driver did, installed or not.
    path = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    )
    stack.enter_context(patch.dict(os.environ, _LOOPBACK_ONLY, PYTHONPATH=path))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # The dashboard's process probes cloud metadata addresses even when the dashboard is off.
    stack.enter_context(patch.object(node.Node, "start_api_server"))
    return {
        "include_dashboard": False,
        "_node_ip_address": "127.0.0.1",
        "_system_config": {"enable_metrics_collection": False},
    }


def _start(cluster: str | None, options: dict[str, Any]) -> None:
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(cluster or "local", logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except Exception as error:
        action = f"join the Ray cluster at {cluster}" if cluster else "start Ray"
        remedy = "check --address and the auth token" if cluster else "try --engine inline"
        raise RunError(redact(f"cannot {action}: {last_line(error)}; {remedy}")) from None
    finally:
        # Ray's own handler would exit without our clean-up.
        if on_term is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)


def last_line(error: BaseException) -> str:
    """Ray wraps a cause in many lines, and puts it last."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")


@contextmanager
def _silenced() -> Iterator[None]:
    """Keep Ray's lines off the console. Its own log files still get them."""
    import ray.data  # noqa: F401 - sets up the handlers.

    def drop(_: logging.LogRecord) -> bool:
        return False

    handlers = [h for name in ("ray", "ray.data") for h in logging.getLogger(name).handlers]
    consoles = [handler for handler in handlers if isinstance(handler, logging.StreamHandler)]
    for handler in consoles:
        handler.addFilter(drop)
    try:
        yield
    finally:
        for handler in consoles:
            handler.removeFilter(drop)
