"""Join a Ray cluster, or start a private one that never leaves loopback."""

import logging
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
import ray.data
from ray._private import node, ray_constants, worker
from ray._private.utils import get_num_cpus
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from silvic_ray.engines import named_cluster
from silvic_ray.errors import RunError
from silvic_ray.predictor import usable_cores
from silvic_ray.storage import redact

_LOOPBACK_ONLY = {
    # Otherwise Ray finds the machine's address on the network, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def ray_session(address: str | None = None, **resources: Any) -> Iterator[bool]:
    """Have Ray running quietly, and leave it as it was found. Gives whether it is a private one.

    `resources` are for `ray.init`, if this starts Ray.
    """
    with ExitStack() as stack:
        stack.enter_context(_silenced())
        if ray.is_initialized():
            yield False
            return
        # A patch raises if a later Ray drops its name, rather than quietly opening ports.
        stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        cluster = named_cluster(address)
        options = {} if cluster else _confine(stack) | resources
        stack.callback(ray.shutdown)
        _start(cluster, options)
        yield cluster is None


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _confine(stack: ExitStack) -> dict[str, Any]:
    # Workers must import the very package that the driver did, installed or not.
    folders = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    path = os.pathsep.join(filter(None, folders))
    # A token for this run alone keeps other users of the machine out, and leaves no file.
    tokens = AuthenticationTokenLoader.instance()
    tokens.reset_cache()
    stack.callback(tokens.reset_cache)
    token = secrets.token_hex(32)
    stack.enter_context(_environment(**_LOOPBACK_ONLY, PYTHONPATH=path, RAY_AUTH_TOKEN=token))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # The dashboard's process probes cloud metadata addresses even when the dashboard is off.
    stack.enter_context(patch.object(node.Node, "start_api_server"))
    return {
        # Ray heeds a container's quota, but not the cores that this process is pinned to.
        "num_cpus": min(get_num_cpus(override_docker_cpu_warning=True), usable_cores()),
        "include_dashboard": False,
        "_node_ip_address": "127.0.0.1",
        "_system_config": {"enable_metrics_collection": False},
    }


@contextmanager
def _quiet_backend() -> Iterator[None]:
    """The driver's C++ half prints errors in healthy runs, and a notice if told not to."""
    level, console = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal"), os.dup(2)
    with _environment(RAY_BACKEND_LOG_LEVEL=level), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(console, 2)
            os.close(console)


def _start(cluster: str | None, options: dict[str, Any]) -> None:
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        with patch.object(worker, "connect", _quiet_backend()(worker.connect)):
            quiet: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
            ray.init(cluster or "local", **quiet, **options)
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

    def not_rays(record: logging.LogRecord) -> bool:
        return record.name.partition(".")[0] != "ray"

    handlers = [h for name in ("ray", "ray.data") for h in logging.getLogger(name).handlers]
    consoles = [handler for handler in handlers if isinstance(handler, logging.StreamHandler)]
    for handler in consoles:
        handler.addFilter(not_rays)
    try:
        yield
    finally:
        for handler in consoles:
            handler.removeFilter(not_rays)
