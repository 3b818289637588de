"""A Ray cluster of several nodes, all on loopback."""

import os
import socket
import subprocess
import sys
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from ray.cluster_utils import Cluster

from tests.nights import ROOT
from tests.rigs import cuda, neuron

BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Nodes:
    """It starts as a head that does no scoring. Accelerators are their stand-ins."""

    def __init__(self, folder):
        self.job_file, self.runtime_log = folder / "job.toml", folder / "neuron.jsonl"
        self.dashboard_port, self.metrics_port = free_port(), free_port()
        self.cluster = Cluster()
        self.add(
            num_cpus=0,
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=self.dashboard_port,
            metrics_export_port=self.metrics_port,
        )
        self.options = {"engine": "ray", "address": self.cluster.address}

    def add(self, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(ROOT)
            for name, value in neuron.stand_in_environment().items():
                patch.setenv(name, value)
            patch.setenv("PYTHONPATH", cuda.SITE, prepend=os.pathsep)
            patch.setenv("PATH", str(BIN), prepend=os.pathsep)
            patch.setenv("STANDIN_LOG", str(self.runtime_log))
            patch.setenv("SILVIC_RAY_CONFIG", str(self.job_file))
            # Nodes that shared a folder would unpack a job's files over one another's.
            own = {"num_gpus": 0, "runtime_env_dir_name": f"runtime-{uuid.uuid4().hex}"}
            # Every Ray on the machine would take the same port for its agent.
            own["dashboard_agent_listen_port"] = free_port()
            return self.cluster.add_node(node_ip_address="127.0.0.1", **own | options)

    @contextmanager
    def extra(self, **options):
        node = self.add(**options)
        try:
            yield node
        finally:
            if node in self.cluster.worker_nodes:
                self.cluster.remove_node(node)

    @contextmanager
    def running(self, night, **options):
        """Run the job while the body does something to it. The report is the future's result."""
        with ThreadPoolExecutor(1) as pool:
            yield pool.submit(night.run, **self.options, **options)

    def submit(self, *arguments):
        command = [BIN / "ray", "job", "submit", *arguments]
        env = os.environ | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.dashboard_port}"}
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)

    def metrics(self):
        token = (Path.home() / ".ray" / "auth_token").read_text().strip()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.metrics_port}", headers={"Authorization": f"Bearer {token}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return [line for line in answer.read().decode().splitlines() if "silvic_" in line]
