"""Confine a private Ray to loopback. Ray has no public switches for some of this."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ray._private import node, ray_constants, worker
from ray._private.utils import get_num_cpus
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from silvic_ray.engines.ray.quiet import quiet_backend
from silvic_ray.machine import environment, usable_cores

_LOOPBACK_ONLY = {
    # Otherwise Ray finds the machine's address on the network, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def confined() -> Iterator[dict[str, Any]]:
    """Gives the options for `ray.init`, which must be called inside the `with` block."""
    # Workers must import the very package that the driver did, installed or not.
    folders = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
    path = os.pathsep.join(filter(None, folders))
    with ExitStack() as stack:
        # A token for this run alone keeps other users of the machine out, and leaves no file.
        tokens = AuthenticationTokenLoader.instance()
        tokens.reset_cache()
        stack.callback(tokens.reset_cache)
        token = secrets.token_hex(32)
        stack.enter_context(environment(**_LOOPBACK_ONLY, PYTHONPATH=path, RAY_AUTH_TOKEN=token))

        def replace(owner: Any, name: str, value: Any) -> None:
            # `getattr` raises if a later Ray drops the name, rather than quietly opening ports.
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # Ray read these two from the environment when it was imported.
        replace(ray_constants, "ENABLE_RAY_CLUSTER", False)
        replace(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        # The dashboard's process probes cloud metadata addresses even when the dashboard is off.
        replace(node.Node, "start_api_server", lambda *_, **__: None)
        # One node needs no autoscaler, and no logs are forwarded. Each would slow the start.
        replace(node.Node, "start_monitor", lambda *_, **__: None)
        replace(node.Node, "start_log_monitor", lambda *_, **__: None)
        # Only the driver is quietened: the processes that Ray starts keep their logs.
        replace(worker, "connect", quiet_backend()(worker.connect))
        yield {
            # Ray heeds a container's quota, but not the cores that this process is pinned to.
            "num_cpus": min(get_num_cpus(override_docker_cpu_warning=True), usable_cores()),
            "include_dashboard": False,
            "_node_ip_address": "127.0.0.1",
            "_system_config": {"enable_metrics_collection": False},
        }
