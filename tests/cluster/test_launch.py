"""cluster/kuberay/launch.sh, against a `kubectl` that plays back what KubeRay would report."""

import json
import os
import subprocess
import sys

import pytest

from tests.cluster.test_files import KUBERAY, job_of, manifests

KUBECTL = """
import json, pathlib, sys
file = pathlib.Path(sys.argv[0]).with_name("cluster.json")
verb, *words = sys.argv[3:]
given = sys.stdin.read() if verb == "create" else None
cluster = json.loads(file.read_text())
if verb == "patch":
    import jsonpatch
    assert "--dry-run=client" in words
    print(json.dumps(jsonpatch.apply_patch(cluster["template"], words[-1])))
elif verb == "get" and words[1] == "silvic-ray":
    print(cluster["template"]["spec"]["entrypoint"], end="")
else:
    answer = cluster["answers"].pop(0) if verb == "get" else ""
    if verb != "get":
        cluster["changes"].append([verb, json.loads(given) if given else words[1]])
    file.write_text(json.dumps(cluster))
    sys.exit(1) if answer is None else print(answer, end="")
"""
TEMPLATE = manifests("cpu")["RayJob"]
TONIGHT = TEMPLATE["spec"]["entrypoint"] + " --date 2027-01-03"
DONE = "Complete SUCCEEDED Job finished successfully."
FAILED = "Failed FAILED Job entrypoint command failed with exit code {}, last available logs:\n"


@pytest.fixture
def launch(tmp_path):
    """Gives a function that runs the script, and returns its exit code and its changes.

    `answers` has one reply for each `kubectl get` of the run: "" for no run, None for a failure.
    """
    tools = {"kubectl": f"#!{sys.executable}{KUBECTL}", "date": "#!/bin/sh\necho 2027-01-03"}
    for name, text in tools.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(answers, *flags):
        file = tmp_path / "cluster.json"
        file.write_text(json.dumps({"template": TEMPLATE, "answers": answers, "changes": []}))
        env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "POLL_S": "0"}
        code = subprocess.call(["bash", KUBERAY / "launch.sh", *flags], env=env, timeout=60)
        cluster = json.loads(file.read_text())
        assert cluster["answers"] == []
        return code, cluster["changes"]

    return run


def test_a_run_is_a_copy_of_the_template_with_its_date_and_flags(launch):
    flags = ["--date", "2026-12-24", "--keep", 'an "id",$day\\,customer_id']
    code, [(verb, rayjob)] = launch(["", "Running RUNNING ", None, DONE], *flags)
    job = job_of(rayjob["spec"]["entrypoint"])
    assert (code, verb, str(job.date)) == (0, "create", "2026-12-24")
    assert job.keep == ('an "id"', "$day\\", "customer_id")
    assert not rayjob["spec"]["suspend"]
    assert rayjob["spec"]["rayClusterSpec"] == TEMPLATE["spec"]["rayClusterSpec"]


def test_an_ended_run_is_replaced_under_the_name_that_the_role_may_delete(launch):
    code, [deleted, (_, rayjob)] = launch([f"Failed {TONIGHT}", DONE])
    (name,) = manifests("cpu")["Role"]["rules"][-1]["resourceNames"]
    assert (code, deleted, rayjob["metadata"]) == (0, ["delete", name], {"name": name})
    assert rayjob["spec"]["entrypoint"] == TONIGHT


def test_a_live_run_is_followed_or_left_alone_but_never_doubled(launch):
    assert launch([f"Running {TONIGHT}", DONE]) == (0, [])
    assert launch([f"Running {TONIGHT}"], "--overwrite") == (1, [])


@pytest.mark.parametrize(
    ("state", "code"),
    [
        (FAILED.format(2), 2),
        (FAILED.format(2) + "Retryable: input_not_ready\nError: late", 1),
        (FAILED.format(3), 3),
        (FAILED.format(137) + "the log says: failed with exit code 3, and more", 1),
        ("Failed RUNNING The RayJob has passed the activeDeadlineSeconds.", 1),
        ("ValidationFailed  The RayJob spec is invalid", 2),
        ("Complete STOPPED Job was intentionally stopped.", 4),
        ("", 4),
    ],
)
def test_the_exit_code_is_the_jobs(launch, state, code):
    assert launch(["", state])[0] == code


@pytest.mark.parametrize(
    ("script", "tries", "code"),
    [
        ("exit 0", 1, 0),
        ("echo 'Error: held'; exit 1", 1, 1),
        ("echo 'Retryable: no_device' >&2; exit 1", 3, 1),
        ("[[ -e once ]] && exit 0; touch once; echo 'Retryable: input_not_ready'; exit 1", 2, 0),
    ],
)
def test_on_ec2_only_a_late_input_or_device_is_tried_again(tmp_path, script, tries, code):
    command = ["bash", KUBERAY.parent / "aws/retry.sh", "bash", "-c", f"echo try; {script}"]
    env = os.environ | {"PAUSE_S": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.stdout.count("try\n"), done.returncode) == (tries, code)
