"""The cluster files and the nightly job file, as far as they can be checked without deploying."""

import datetime as dt
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import botocore.session
import jsonpatch
import pytest
import yaml
from botocore.validate import validate_parameters
from ray._private.accelerators import NeuronAcceleratorManager
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start as ray_start

from silvic_ray import cli
from silvic_ray.devices import KINDS
from silvic_ray.job import backfill, dry_run

ROOT = Path(__file__).parents[2]
KUBERAY = ROOT / "cluster/kuberay"
DOCKERFILE = (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", " ")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

each_kind = pytest.mark.parametrize("kind", KINDS)


def job_of(command):
    """The job that a command line stands for, by the real parsers."""
    words, jobs = shlex.split(command), []
    flags = words[words.index("jobs/score.py") + 1 :]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        for module, name in ((backfill, "run_job"), (dry_run, "plan_job")):
            patch.setattr(module, name, lambda job, *_: jobs.append(job) or {})
        cli.commands.main(["score", *flags], standalone_mode=False, obj={})
    return jobs[0]


def launcher(kind):
    """The launcher file with Ray's defaults filled in, so that tests see any unsafe default."""
    return prepare_config(yaml.safe_load((ROOT / f"cluster/aws/{kind}.yaml").read_text()))


def start_options(commands):
    words = shlex.split(commands[-1].partition("ray start")[2])
    return ray_start.make_context("start", words).params


def manifests(kind):
    """An overlay's resources by kind of object, with its patches but not its image names."""
    base = yaml.safe_load((KUBERAY / "base/kustomization.yaml").read_text())
    found = {
        resource["kind"]: resource
        for name in base["resources"]
        for resource in yaml.safe_load_all((KUBERAY / "base" / name).read_text())
    }
    overlay = yaml.safe_load((KUBERAY / kind / "kustomization.yaml").read_text())
    for patch in overlay.get("patches", []):
        steps = yaml.safe_load((KUBERAY / kind / patch["path"]).read_text())
        jsonpatch.apply_patch(found[patch["target"]["kind"]], steps, in_place=True)
    return found


def test_the_nightly_job_has_a_folder_for_each_date_and_waits_for_its_input():
    job = job_of("jobs/score.py --config jobs/nightly.toml")
    first, second = (job.with_date(dt.date(2027, 1, day)) for day in (1, 2))
    assert first.input != second.input
    assert first.output != second.output
    assert second.baselines(1) == [first.output]
    assert job.require_success
    assert job.wait_for_input > 0
    assert not job.overwrite


def test_the_commands_of_the_manual_parse():
    manual = (ROOT / "docs/operations.md").read_text().replace("\\\n", " ")
    commands = re.findall(r"python jobs/score\.py --config [^'`#\n]*", manual)
    assert len(commands) >= 3
    for command in commands:
        job_of(command)


@each_kind
def test_ray_and_ec2_accept_the_launcher_file(kind):
    config = launcher(kind)
    validate_config(config)
    # Ray's schema does not look inside `node_config`, which goes to EC2 as it is.
    request = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances")
    for node in config["available_node_types"].values():
        validate_parameters(
            node["node_config"] | {"MinCount": 1, "MaxCount": 1}, request.input_shape
        )
        # Ray adds a group that opens ssh to the world for any node that names none.
        assert node["node_config"]["SecurityGroupIds"]
    assert "pip install" not in str(config)
    assert f"silvic-ray:{kind}-" in config["docker"]["image"]


@each_kind
def test_the_launcher_has_a_token_and_keeps_the_dashboard_on_loopback(kind):
    config = launcher(kind)
    head = start_options(config["head_start_ray_commands"])
    assert config["auth_mode"] == "token"
    assert "RAY_AUTH" not in str(config) + DOCKERFILE
    assert (head["dashboard_host"], head["num_cpus"]) == ("127.0.0.1", 0)
    assert start_options(config["worker_start_ray_commands"])["address"].endswith(
        f":{head['port']}"
    )


@each_kind
def test_the_launcher_names_a_job_for_both_forms_of_submission(kind):
    text = (ROOT / f"cluster/aws/{kind}.yaml").read_text()
    job = job_of(re.search("ray job submit .*", text)[0])
    assert (job.device, job.wait_for_devices > 0) == (kind, True)
    assert (ROOT / re.search(r"SILVIC_RAY_CONFIG=([\w/.]+)", text)[1]).is_file()
    assert os.access(ROOT / "jobs/score.py", os.X_OK)


def test_the_launcher_can_tell_that_its_neuron_workers_have_cores():
    worker = launcher("neuron")["available_node_types"]["worker"]["node_config"]
    assert NeuronAcceleratorManager.get_ec2_instance_num_accelerators(worker["InstanceType"], {})


@each_kind
def test_the_rayjob_can_scale_from_zero_to_the_device_that_it_names(kind):
    spec = manifests(kind)["RayJob"]["spec"]
    job = job_of(spec["entrypoint"])
    assert (job.device, job.wait_for_devices > 0) == (kind, True)
    assert spec["rayClusterSpec"]["enableInTreeAutoscaling"]
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": spec["rayClusterSpec"]}
    head, workers = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    assert not head["resources"].get(KINDS[kind].ray_resource)
    assert workers["resources"][KINDS[kind].ray_resource] >= 1
    assert workers["min_workers"] == 0 < workers["max_workers"]


@each_kind
def test_the_rayjob_has_a_token_and_only_the_operator_may_reach_it(kind):
    found = manifests(kind)
    cluster, policy = found["RayJob"]["spec"]["rayClusterSpec"], found["NetworkPolicy"]["spec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not cluster["headGroupSpec"].get("enableIngress")
    assert not found.keys() & {"Service", "Ingress"}
    assert (policy["podSelector"], policy["policyTypes"]) == ({}, ["Ingress"])
    # A rule with no `from` admits everyone.
    neighbours, operator = (peer for rule in policy["ingress"] for peer in rule["from"] or [None])
    assert neighbours == {"podSelector": {}}
    assert operator["podSelector"]["matchLabels"] == {
        "app.kubernetes.io/component": "kuberay-operator"
    }


@each_kind
def test_the_schedule_neither_overlaps_nor_crosses_midnight(kind):
    found = manifests(kind)
    schedule, template = found["CronJob"]["spec"], found["RayJob"]["spec"]
    night = schedule["jobTemplate"]["spec"]
    minute, hour, *days = schedule["schedule"].split()
    assert (schedule["concurrencyPolicy"], schedule["timeZone"]) == ("Forbid", "Etc/UTC")
    assert days == ["*"] * 3
    latest_start_s = 3600 * int(hour) + 60 * int(minute) + schedule["startingDeadlineSeconds"]
    assert latest_start_s + night["activeDeadlineSeconds"] < 24 * 3600
    tries = night["backoffLimit"] + 1
    assert tries * template["activeDeadlineSeconds"] < night["activeDeadlineSeconds"]
    # KubeRay refuses a suspended RayJob that would keep its cluster.
    assert (template["suspend"], template["shutdownAfterJobFinishes"]) == (True, True)
    rules = {rule["action"]: rule for rule in night["podFailurePolicy"]["rules"]}
    assert rules["FailJob"]["onExitCodes"] == {"operator": "In", "values": [2, 3, 4]}


@each_kind
@pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl, but no cluster")
def test_kustomize_gives_every_pod_the_image_of_its_device(kind):
    text = subprocess.check_output(["kubectl", "kustomize", KUBERAY / kind], text=True)
    assert re.findall(r"image: (\S+)", text) == [launcher(kind)["docker"]["image"]] * 4
    plain = re.sub(r"image: \S+", "image: silvic-ray", text)
    built = {resource["kind"]: resource for resource in yaml.safe_load_all(plain)}
    assert built["RayJob"]["spec"] == manifests(kind)["RayJob"]["spec"]
    assert built["RoleBinding"]["subjects"][0]["namespace"] == "silvic-ray"


def test_every_file_that_the_image_needs_exists_and_is_let_in():
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = " ".join(re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.MULTILINE)).split()
    night = manifests("cpu")["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    needed = {*copied, *re.findall(r" -[cr] (\S+)", DOCKERFILE), PROJECT["readme"]} - {"."}
    needed |= {*PROJECT.get("license-files", []), night["containers"][0]["command"][-1]}
    needed |= {"silvic_ray", "kernels", "jobs/score.py", "jobs/nightly.toml"}
    assert "cluster/neuron/compiler.txt" in needed
    for path in sorted(needed):
        assert (ROOT / path).exists(), path
        assert any(Path(path).is_relative_to(entry) for entry in allowed), path


def test_the_image_has_a_stage_for_each_device_and_asks_for_real_extras():
    stages = set(re.findall(r"^FROM \S+ AS (\S+)", DOCKERFILE, re.MULTILINE))
    assert stages == {*KINDS, *(f"system-{kind}" for kind in KINDS)}
    extras = set(re.findall(r"(?:--extra |ARG STORAGE=)(\w+)", DOCKERFILE))
    assert {"cluster", "s3"} <= extras <= PROJECT["optional-dependencies"].keys()
