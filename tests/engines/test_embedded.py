"""The command on the Ray that it starts for itself, and on a terminal."""

import os
import pty
import re
import shutil
import signal
import sys
from contextlib import suppress

import psutil
import pytest
import ray
from ray._private import node, ray_constants

from silvic_ray import DeviceError
from silvic_ray.engines.ray.session import ray_session
from silvic_ray.job import progress
from silvic_ray.worker.score import ShardScorer
from tests.nights import PATIENCE_S, ROOT, wait_until
from tests.s3 import Gate


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def start_and_hold(s3, night, **options):
    """A job that is stuck on its last file, and all of its processes."""
    s3.hook = gate = Gate("/3.parquet")
    job = night.start(engine="ray", **options)
    gate.next()
    driver = psutil.Process(job.pid)
    return job, gate, [driver, *driver.children(recursive=True)]


def test_one_cpu_on_loopback_with_none_of_rays_noise(s3, s3_night):
    pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if shutil.which("taskset") else []
    job, gate, processes = start_and_hold(s3, s3_night, before=pin)
    addresses, commands = set(), ""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            commands += " ".join(process.cmdline())
            addresses |= {a.ip for c in process.net_connections() for a in (c.laddr, c.raddr) if a}
    gate.open()
    lines = job.communicate(timeout=PATIENCE_S)[0].splitlines()
    assert job.returncode == 0, "\n".join(lines)
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert "dashboard.py" not in commands
    assert ("on 1 x cpu" if pin else "") + ", on an embedded Ray" in lines[0]
    ours = r"Scoring 4 shards|\d of 4 shards|Scored 1,200 rows|Verified 1,200 rows|Output: "
    assert [line for line in lines if not re.match(ours, line)] == []
    wait_until(lambda: not any(map(is_alive, processes)))
    s3_night.assert_exact()


def test_only_the_embedded_start_uses_private_names_of_ray():
    sources = {path.name: path.read_text() for path in (ROOT / "silvic_ray").rglob("*.py")}
    assert [name for name, text in sources.items() if re.search(r"ray[.\w]*\._", text)] == [
        "embedded.py"
    ]
    assert [name for name, text in sources.items() if "unittest" in text] == []


def test_ray_is_confined_whatever_the_environment_says(monkeypatch):
    def init(address, **options):
        seen.update(os.environ, address=address, **options)
        seen.update(listens=ray_constants.ENABLE_RAY_CLUSTER, start=node.Node.start_api_server)

    seen, start = {}, node.Node.start_api_server
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    before = dict(os.environ)
    with ray_session():
        assert (seen["address"], seen["_node_ip_address"]) == ("local", "127.0.0.1")
        assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert not seen["listens"]
        assert seen["start"] is not start
    assert dict(os.environ) == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_everything_and_the_rerun_finishes(s3, s3_night, stop):
    job, gate, processes = start_and_hold(s3, s3_night)
    job.send_signal(stop)
    text = job.communicate(timeout=PATIENCE_S)[0]
    wait_until(lambda: not any(map(is_alive, processes)))
    gate.open()
    assert job.returncode == 1
    assert "Traceback" not in text
    assert text.endswith("run the same command again to resume\n")
    s3_night.assert_nothing_published()
    assert s3_night.json("_failure.json")["message"] == "the run was stopped"
    s3_night.run()
    s3_night.assert_exact()


@pytest.mark.parametrize("engine", ["inline", "ray"])
@pytest.mark.parametrize(("name", "resource"), [("cuda", "nvidia0"), ("neuron", "neuron0")])
def test_an_absent_device_is_an_error_before_ray_starts(night, monkeypatch, engine, name, resource):
    if os.path.exists(f"/dev/{resource}"):  # noqa: PTH110
        pytest.skip("this machine has one")
    monkeypatch.setattr(ray, "init", None)
    with pytest.raises(DeviceError, match=name):
        night.run(device=name, engine=engine)


def test_a_large_job_runs_inline_where_ray_could_not_write(night, monkeypatch):
    monkeypatch.setattr("silvic_ray.engines.choose._MOST_INLINE_BYTES", 0)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert night.run(engine="auto")["engine"] == "inline"


@pytest.mark.parametrize("on_terminal", [True, False])
def test_progress(night, monkeypatch, caplog, on_terminal):
    def is_shown():
        nonlocal shown
        with suppress(BlockingIOError):
            shown += os.read(screen, 1 << 16).decode(errors="ignore")
        return "3 of 4" in shown + caplog.text

    def slow(self, shard, score=ShardScorer.score):
        wait_until(lambda: shard.number < 3 or is_shown())
        return score(self, shard)

    shown, (screen, terminal) = "", pty.openpty()
    os.set_blocking(screen, False)
    caplog.set_level("INFO", "silvic_ray")
    monkeypatch.setattr(progress, "_LINE_INTERVAL_S", 0.05)
    monkeypatch.setattr(ShardScorer, "score", slow)
    with os.fdopen(terminal, "w") as stream:
        if on_terminal:
            monkeypatch.setattr(sys, "stderr", stream)
        night.run()
    os.close(screen)
    line = r"3 of 4 shards, 900 rows, \S+ rows/s, \S+ left"
    assert re.search(line, shown if on_terminal else caplog.text)
    assert ("% |" in shown) == on_terminal
