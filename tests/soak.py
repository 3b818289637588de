"""Submit jobs from S3 to S3 to a cluster that starts with no workers, and break things meanwhile.

    python -m tests.soak [FIRST_SEED [COUNT]]

It takes about 40 minutes, so CI does not run it. Everything stays on loopback. SILVIC_TEST_S3 may
name a real S3 server, as for the tests.
"""

import itertools
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.loopback import confine

# Ray reads its settings as it is imported.
HOME = Path(tempfile.mkdtemp(prefix="silvic-", dir="/tmp"))
confine(HOME)

import psutil  # noqa: E402

from silvic_ray.engines.ray.ledger import Patience  # noqa: E402
from silvic_ray.machine import environment  # noqa: E402
from silvic_ray.storage.retries import DEADLINE_S  # noqa: E402
from tests import s3  # noqa: E402
from tests.nights import Night  # noqa: E402
from tests.nodes import Nodes  # noqa: E402

FILES, ROWS = 120, 2000
LATENCY_S = 0.03
READ_S = 1.5
"""What a worker's read of a file takes. It stands for the work of a real shard."""
CHANCES = {"503": 0.03, "reset": 0.01, "lost answer": 0.01, "stall": 0.0012, "trickle": 0.004}
JOIN_TIMES_S = (4, 10, 18)
# A node must get work if the job began FILES_LEFT files after its warm-up, while it was unharmed.
WARM_UP_S, FILES_LEFT = 20, 12


class Proxy:
    """The hook of the S3 server. It also notes which node read which file, and when."""

    def __init__(self, server, rng):
        self._server, self._rng, self.over = server, rng, threading.Event()
        self.readers, self.first_reads, self.faults = set(), {}, []

    def __call__(self, request):
        node = re.search(r"app/(node-\d+)", request.headers["User-Agent"])
        is_read = request.method == "GET" and "/in/" in request.path
        time.sleep(LATENCY_S)
        if node and is_read:
            self.readers.add(node[1])
            self.first_reads.setdefault(request.path, time.monotonic())
            time.sleep(READ_S)
        drawn = [name for name, chance in CHANCES.items() if self._rng and self._draw(chance)]
        if not drawn or (drawn[0] == "trickle" and not is_read):
            return None
        self.faults.append(fault := drawn[0])
        if fault == "503":
            return s3.refusal(503, "SlowDown")
        if fault == "trickle":
            return s3.trickle(self.over)
        if fault == "stall":
            self.over.wait()
        if fault == "lost answer":
            self._server.deliver(request)
        return s3.reset(request)

    def _draw(self, chance):
        return self._rng.random() < chance


@dataclass
class Worker:
    name: str
    node: object
    joined: float
    sound_until: float = float("inf")

    def processes(self):
        started = [info.process.pid for infos in self.node.all_processes.values() for info in infos]
        found = []
        for pid in started:
            with suppress(psutil.Error):
                found += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return found


class Cluster:
    """Plays the autoscaler, and the hardware that fails."""

    def __init__(self, nodes):
        self._nodes, self._frozen, self.workers, self.events = nodes, [], [], []

    def join(self):
        name = f"node-{len(self.workers)}"
        with environment(AWS_SDK_UA_APP_ID=name):
            node = self._nodes.add(num_cpus=1, wait=False)
        self.workers.append(Worker(name, node, time.monotonic()))

    def harm(self, how, rng):
        worker = rng.choice([w for w in self.workers if w.sound_until == float("inf")])
        worker.sound_until = time.monotonic()
        for process in worker.processes():
            with suppress(psutil.Error):
                if how == "die":
                    process.kill()
                elif how != "actors freeze" or "ray::MapWorker" in "".join(process.cmdline()):
                    process.suspend()
                    self._frozen.append(process)
        self.events.append(how)
        if how == "pause":
            time.sleep(rng.uniform(5, 15))
            for process in worker.processes():
                with suppress(psutil.Error):
                    process.resume()

    def remove_workers(self):
        for process in [*self._frozen, *(p for w in self.workers for p in w.processes())]:
            with suppress(psutil.Error):
                process.kill()
        self._nodes.cluster.shutdown()


def schedule(cluster, rng):
    """Seconds after the submission, and what happens then. A harmed node is later replaced."""
    steps = [(at, cluster.join) for at in JOIN_TIMES_S]
    for at in [rng.uniform(20, 32), rng.uniform(34, 50)][: rng.randint(1, 2)] if rng else ():
        how = rng.choice(["die", "freeze", "actors freeze", "pause"])
        steps += [(at, lambda how=how: cluster.harm(how, rng)), (at + 1, cluster.join)]
    return sorted(steps, key=lambda step: step[0])


def run(server, night, seed):
    """Gives the job's outcome, its seconds, and the proxy and cluster that it met."""
    nodes = Nodes(Path(tempfile.mkdtemp(dir=HOME)))
    nodes.job_file.touch()
    cluster, rng = Cluster(nodes), None if seed is None else random.Random(seed)
    steps = schedule(cluster, rng)
    server.hook = proxy = Proxy(server, rng and random.Random(f"proxy {seed}"))
    flags = night.flags(engine="ray", wait_for_devices=120, shard_mb=0.3)
    began = time.monotonic()
    try:
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(nodes.submit, "--", "python", "jobs/score.py", *flags)
            for at, step in steps:
                time.sleep(max(began + at - time.monotonic(), 0))
                if not job.done():
                    step()
            return job.result(), time.monotonic() - began, proxy, cluster
    finally:
        server.hook = None
        proxy.over.set()
        cluster.remove_workers()


def idle_nodes(cluster, proxy):
    def files_begun(worker):
        times = proxy.first_reads.values()
        return sum(worker.joined + WARM_UP_S < at < worker.sound_until for at in times)

    old_enough = [w.name for w in cluster.workers if files_begun(w) >= FILES_LEFT]
    return len(old_enough), sorted(set(old_enough) - proxy.readers)


def main(first_seed=0, count=20):
    failures, calm_s = 0, None
    with s3.serve() as server, environment(AWS_ENDPOINT_URL=server.url):
        night = Night(server.bucket(), FILES, ROWS)
        for seed in itertools.chain([None], range(first_seed, first_seed + count)):
            night.output = night.root / f"out-{seed}"
            done, seconds, proxy, cluster = run(server, night, seed)
            calm_s = calm_s or seconds
            waits = sum(fault in ("stall", "trickle") for fault in proxy.faults)
            limit_s = 3 * calm_s + waits * DEADLINE_S + len(cluster.events) * Patience().silent_s
            old_enough, idle = idle_nodes(cluster, proxy)
            faults = [f"{name} took no work" for name in idle]
            faults += [f"over the limit of {limit_s:.0f} s"] if seconds > limit_s else []
            try:
                assert done.returncode == 0, "the job failed"
                night.assert_exact()
            except AssertionError as error:
                faults.append(str(error) or "the scores differ from the reference's")
            print(
                f"{'calm' if seed is None else f'seed {seed}'}: {seconds:.0f} s, "
                f"{seconds / calm_s:.2f} x calm; nodes: {len(cluster.workers)} joined, "
                f"{old_enough} lived long enough, {len(proxy.readers)} worked, {cluster.events}; "
                f"{len(proxy.faults)} faults of the store, {waits} of them stalls; "
                f"{done.stdout.count('Starting new workers') + 1} rounds; "
                f"{'; '.join(faults) or 'ok'}",
                flush=True,
            )
            if faults:
                failures += 1
                print(done.stdout[-2500:], done.stderr[-2000:], flush=True)
    shutil.rmtree(HOME, ignore_errors=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
