"""Jobs on a Ray cluster of several nodes, all on loopback, from S3 to S3."""

import json
import re
import subprocess
import sys
import threading

import pytest

from silvic_ray import DeviceTimeoutError, InputError, RunError
from silvic_ray.engines.ray import ledger, rounds
from silvic_ray.state import lease
from tests.nights import PATIENCE_S, Night, wait_until
from tests.nodes import Nodes
from tests.s3 import Gate, scorer_behind


@pytest.fixture(scope="module")
def nodes(s3_server, tmp_path_factory):
    nodes = Nodes(tmp_path_factory.mktemp("cluster"))
    nodes.add(num_cpus=1)
    yield nodes
    nodes.cluster.shutdown()


pytestmark = pytest.mark.usefixtures("ray_warnings")
needs_cupy = pytest.mark.skipif(sys.platform != "linux", reason="CuPy is installed only on Linux")


def write_job_file(path, night):
    options = night.options(engine="auto", device="auto")
    path.write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in options.items()))


def test_ray_job_submit_with_a_working_dir(nodes, s3_night, tmp_path):
    write_job_file(tmp_path / "job.toml", s3_night)
    entry = ["python", "jobs/score.py", "--config", tmp_path / "job.toml"]
    done = nodes.submit("--working-dir", ".", "--", *entry)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "on 1 x cpu, on the Ray cluster" in done.stdout
    s3_night.assert_exact()
    lines = wait_until(nodes.metrics)
    rows = next(line for line in lines if line.startswith("ray_silvic_rows_total{"))
    assert float(rows.split()[-1]) == 1200
    assert any(line.startswith("ray_silvic_rows_verified_total{") for line in lines)


def test_the_short_form_and_the_cause_of_its_failure(nodes, s3_night):
    write_job_file(nodes.job_file, s3_night)
    (s3_night.input / "2.parquet").write(b"PAR1 cut short")
    assert nodes.submit("jobs/score.py").returncode == 1
    assert s3_night.json("_failure.json")["exit_code"] == 2
    s3_night.put("2.parquet", s3_night.tables["2.parquet"])
    done = nodes.submit("jobs/score.py")
    assert done.returncode == 0, done.stdout + done.stderr
    s3_night.assert_exact()


def test_a_killed_actor(nodes, s3, s3_night):
    s3.hook = gate = Gate("/2.parquet")
    with nodes.running(s3_night) as job:
        gate.next().kill()
        gate.open()
    assert job.result()["engine"] == "ray"
    s3_night.assert_exact()


def test_a_lost_node_and_a_new_one(nodes, s3):
    night = Night(s3.bucket(), files=6)
    s3.hook = gate = Gate(".parquet")
    with nodes.extra(num_cpus=1) as doomed, nodes.running(night) as job:
        first = set()
        wait_until(lambda: first.add(gate.next()) or len(first) == 2)
        nodes.cluster.remove_node(doomed, allow_graceful=False)
        with nodes.extra(num_cpus=1):
            wait_until(lambda: gate.next() not in first)
            gate.open()
            job.result()
    night.assert_exact()


def test_a_node_that_joins_in_mid_job_takes_work(nodes, s3):
    night, actors = Night(s3.bucket(), files=8), set()
    s3.hook = gate = Gate(".parquet")
    with nodes.running(night) as job:
        actors.add(gate.next())
        with nodes.extra(num_cpus=1):
            wait_until(lambda: actors.add(gate.next()) or len(actors) == 2)
            gate.open()
            job.result()
    night.assert_exact()


@pytest.mark.parametrize(
    ("reason", "limits"),
    [("has given no sign of life", {"silent_s": 8}), ("is over 4 times as slow", {"slow_s": 4})],
)
def test_a_late_worker_is_named_and_its_shards_go_to_another(
    nodes, s3, caplog, monkeypatch, reason, limits
):
    monkeypatch.setattr(rounds, "PATIENCE", ledger.Patience(**limits))
    night, late = Night(s3.bucket(), files=8), []
    over, lock = threading.Event(), threading.Lock()

    def hook(request):
        if not request.path.endswith(".parquet") or not (actor := scorer_behind(request)):
            return
        with lock:
            if not late:
                late.extend([actor, request.path])
                if "silent_s" in limits:
                    actor.suspend()
        if [actor, request.path] == late:
            over.wait(PATIENCE_S)

    with nodes.extra(num_cpus=1):
        s3.hook = hook
        try:
            report = night.run(**nodes.options)
        finally:
            over.set()
    night.assert_exact()
    assert report["retries"] >= 1
    on_node = r"its worker on node 127\.0\.0\.1 \(\w{8}\)"
    assert re.search(rf"\d\.parquet: {on_node} {reason}", caplog.text)
    assert "Starting new workers for s3://" in caplog.text


def test_a_stuck_worker_gives_up_the_only_device(nodes, s3, caplog, monkeypatch):
    def hook(request):
        if request.path.endswith(".parquet") and (actor := scorer_behind(request)):
            actors.append(actor)
            if actor == actors[0]:
                over.wait(PATIENCE_S)

    monkeypatch.setattr(rounds, "PATIENCE", ledger.Patience(silent_s=10, stuck_s=3))
    night, actors, over = Night(s3.bucket(), files=1), [], threading.Event()
    s3.hook = hook
    try:
        night.run(**nodes.options)
    finally:
        over.set()
    night.assert_exact()
    assert "has finished no batch" in caplog.text
    assert actors.count(actors[0]) == 1


def test_a_shard_that_freezes_every_worker_is_named(nodes, s3, monkeypatch):
    def hook(request):
        if request.path.endswith(".parquet") and (actor := scorer_behind(request)):
            actor.suspend()

    monkeypatch.setattr(rounds, "PATIENCE", ledger.Patience(silent_s=4))
    monkeypatch.setattr(rounds, "MOST_MOVES", 1)
    night, s3.hook = Night(s3.bucket(), files=1), hook
    with pytest.raises(RunError, match=r"0\.parquet: its worker on node .* no sign of life"):
        night.run(**nodes.options)
    night.assert_nothing_published()


@needs_cupy
def test_a_fast_kind_of_device_takes_what_a_slow_one_leaves(nodes, s3):
    night, by_gpu = Night(s3.bucket(), files=12), set()

    def hook(request):
        if request.path.endswith(".parquet") and (actor := scorer_behind(request)):
            if actor.environ().get("SLOW"):
                by_gpu.add(request.path)
                wait_until(lambda: len(staged) >= 10)
        elif "/part-" in request.path and request.method == "PUT":
            staged.add(request.path)

    staged, s3.hook = set(), hook
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLOW", "1")
        with nodes.extra(num_cpus=0, num_gpus=1):
            report = night.run(**nodes.options, device="cuda,cpu")
    night.assert_exact()
    assert len(by_gpu) <= 2
    assert report["retries"] == 0


def test_a_killed_driver(nodes, s3, s3_night, monkeypatch):
    s3.hook = gate = Gate("/1.parquet")
    s3_night.put("1.parquet", s3_night.tables["1.parquet"])
    with nodes.extra(num_cpus=1):
        driver = s3_night.start(**nodes.options)
        wait_until(lambda: any("journal" in name for name in s3_night.names()))
        driver.kill()
        driver.communicate(timeout=PATIENCE_S)
        gate.open()
    s3_night.assert_nothing_published()
    monkeypatch.setattr(lease, "LEASE_S", 1.0)
    assert 0 < s3_night.run()["inputs"]["shards_reused"] < 4
    s3_night.assert_exact()


def test_a_shard_that_keeps_crashing_is_named(nodes, s3, s3_night):
    def hook(request):
        if request.path.endswith("/2.parquet") and (actor := scorer_behind(request)):
            actor.kill()

    s3.hook = hook
    with pytest.raises(RunError, match=r"2\.parquet crashed its worker 3 times"):
        s3_night.run(**nodes.options)
    s3_night.assert_nothing_published()
    s3_night.run()
    s3_night.assert_exact()


@needs_cupy
def test_cuda_and_neuron_actors_arrive_late_and_each_has_its_own_device(nodes, s3, caplog):
    caplog.set_level("INFO", "silvic_ray")
    night = Night(s3.bucket(), files=8)
    s3.hook = gate = Gate(".parquet")
    with nodes.running(night, device="cuda,neuron", wait_for_devices=PATIENCE_S) as job:
        wait_until(lambda: "for a node with GPU (device cuda)" in caplog.text)
        with nodes.extra(num_cpus=0, num_gpus=2, resources={"neuron_cores": 2}):
            actors = set()
            wait_until(lambda: actors.add(gate.next().pid) or len(actors) == 4)
            gate.open()
            used = job.result()["devices"]
    night.assert_exact()
    assert {name for name in used if "cuda" in name} == {f"cuda (Stand-in GPU {n})" for n in "01"}
    events = map(json.loads, nodes.runtime_log.read_text().splitlines())
    starts = {event["pid"]: event["cores"] for event in events if "cores" in event}
    assert starts.keys() < actors
    assert sorted(starts.values()) == ["0", "1"]


@needs_cupy
def test_two_actors_share_a_gpu_that_has_eight_cores(nodes, s3):
    night = Night(s3.bucket(), files=12)
    s3.hook = gate = Gate(".parquet")
    with nodes.extra(num_cpus=8, num_gpus=1), nodes.running(night, device="cuda") as job:
        actors = set()
        wait_until(lambda: actors.add(gate.next().pid) or len(actors) == 2)
        gate.open()
        assert list(job.result()["devices"]) == ["cuda (Stand-in GPU 0)"]
    night.assert_exact()


def test_auto_takes_the_accelerators(nodes, s3_night):
    with nodes.extra(num_cpus=0, num_gpus=2):
        plan = s3_night.run(**nodes.options, device="auto", dry_run=True)
    assert plan["workers"] == "2 x cuda, on the Ray cluster"


def test_an_absent_device(nodes, s3_night):
    with pytest.raises(DeviceTimeoutError, match="device 'neuron' is absent") as late:
        s3_night.run(**nodes.options, device="neuron", wait_for_devices=0.5)
    assert (late.value.device, late.value.waited_s) == ("neuron", 0.5)
    cause = s3_night.json("_failure.json")
    assert (cause["kind"], cause["retryable"], cause["exit_code"]) == ("no_device", True, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_local_path_that_another_node_does_not_see(nodes, night, monkeypatch):
    monkeypatch.chdir(night.root.path)
    with pytest.raises(InputError, match=r"is a local path that node \S+ does not see"):
        night.run(**nodes.options, input="/proc/self/cwd/in")


def test_the_devices_command_asks_every_node(nodes):
    command = [sys.executable, "-m", "silvic_ray", "devices", "--address", nodes.cluster.address]
    with nodes.extra(num_cpus=0, num_gpus=1):
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Stand-in GPU 0" in done.stdout
