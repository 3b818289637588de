"""The command line: exit codes, secrets, `inspect` and `devices`."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from silvic_ray import DeviceError, ModelError, devices
from silvic_ray.commands import devices as device_tests
from silvic_ray.commands.inspect import describe_model
from silvic_ray.devices.cpu import CpuDevice
from silvic_ray.model.forest import Feature
from silvic_ray.worker.score import ShardScorer
from tests.commandline import command
from tests.customers import night, run, saved_model, write_input
from tests.forests import random_forest
from tests.nights import Night


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_help_imports_nothing_heavy():
    script = """
import sys
from silvic_ray import cli
for name in [[], *([name] for name in cli.commands.commands)]:
    cli.main([*name, "--help"])
print({"numpy", "numba", "pyarrow", "ray"} & set(sys.modules))
"""
    root = Path(__file__).parents[1]
    lines = subprocess.check_output(
        [sys.executable, "-c", script], cwd=root, text=True
    ).splitlines()
    assert sum(line.startswith("Usage: silvic-ray") for line in lines) == 6
    assert lines[-1] == "set()"


def test_drift_exits_3_and_a_higher_limit_commits_without_scoring(tmp_path, capsys, monkeypatch):
    run(tmp_path / "before", night())
    source = write_input(tmp_path / "in", night(seed=2, age=[None] * 3000))
    job = tmp_path / "job.toml"
    job.write_text(f'input = "{source}"\nengine = "inline"\ndevice = "cpu"\nmax-drift = 0.25')
    flags = ["score", "--config", job, "--model", saved_model(tmp_path)]
    flags += ["--output", tmp_path / "out", "--baseline", tmp_path / "before/out"]

    code, _, error = command(capsys, *flags)
    assert (code, list((tmp_path / "out").glob("*.parquet"))) == (3, [])
    assert "over 0.25 for age (" in error.splitlines()[-1]
    assert "Traceback" not in error

    monkeypatch.delattr(ShardScorer, "score")
    code, _, error = command(capsys, *flags, "--max-drift", 100)
    assert code == 0
    assert "Shifted since the baseline: age (" in error
    assert json.loads((tmp_path / "out/_report.json").read_text())["status"] == "committed"
    assert (tmp_path / "out/_SUCCESS").exists()
    assert "Every shard was reused" in (tmp_path / "out/_report.html").read_text()


def test_repeated_list_flags_add_up(tmp_path, capsys):
    job = Night(tmp_path, files=1)
    flags = ["--keep", "mean area", "--outputs", "class", "--transform=neg", "--transform=abs,sqrt"]
    assert command(capsys, "score", *job.flags(), *flags)[0] == 0
    assert job.read().column_names == ["id", "mean area", "score", "raw_score", "class"]
    assert job.json("_report.json")["transform"] == ["neg", "abs", "sqrt"]


@pytest.mark.parametrize(
    ("arguments", "job_file", "cause"),
    [
        (["inspect", "absent.txt"], "", "no such model file"),
        (["inspect", "absent.txt"], "storage = 3", "option `storage`"),
        (["verify", "absent"], "", "no published output"),
        (["verify", "absent", "--rows", "0"], "", "--rows"),
        (["score", "--model=a", "--model=b"], "", "--model is given 2 times"),
        (["score", "--input=a", "--input=b"], "", "--input is given 2 times"),
        (["score"], "model = ", "cannot read this job file"),
        (["score"], "config = 'other.toml'", "cannot name another"),
    ],
)
def test_bad_arguments_exit_2(tmp_path, capsys, monkeypatch, arguments, job_file, cause):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(job_file)
    code, _, error = command(capsys, *arguments, "--config", "job.toml")
    assert code == 2
    assert cause in error.splitlines()[-1]


def test_inspect_shows_the_model_its_features_and_its_devices(tmp_path, capsys, monkeypatch):
    def refuse(forest):
        raise ModelError("its trees are too deep")

    monkeypatch.setattr(devices.backend("neuron"), "check", refuse)
    code, output, _ = command(capsys, "inspect", saved_model(tmp_path, classes=3))
    assert code == 0
    assert set(lines_of(output)) >= {
        "format LightGBM",
        "objective multiclass (link: softmax)",
        "classes 0, 1, 2",
        "cpu yes",
        "cuda yes",
        "neuron no: its trees are too deep",
        "plan yes category values of a list below, or else integer codes",
        "1 'basic', 'family', 'plus'",
    }
    assert "24 trees in 8 rounds" in output
    assert any(line.startswith("spend yes number trained on ") for line in lines_of(output))


def test_inspect_tells_types_apart_and_spells_out_control_characters():
    features = (
        Feature("a\x1b[2J", True, ("x", "y")),
        Feature("b", True, known_codes=(1, 4)),
        Feature("unread"),
    )
    forest = replace(random_forest(features=2, categorical=2), features=features)
    assert lines_of(describe_model(forest))[-3:] == [
        r"a\x1b[2J yes category (text) 'x', 'y'",
        "b yes category (integer code) 1, 4",
        "unread no number",
    ]


@pytest.fixture
def only_cpu(monkeypatch):
    def absent():
        raise DeviceError("install its SDK")

    for kind in ("cuda", "neuron"):
        monkeypatch.setattr(devices.backend(kind), "describe", absent)


def test_every_device_passes_its_probe(device):
    assert device_tests.probe(device) == device_tests.Probe(
        "ok", devices.backend(device).describe()
    )


@pytest.mark.usefixtures("only_cpu")
def test_devices_says_what_to_install(capsys):
    code, output, _ = command(capsys, "devices")
    assert code == 0
    assert lines_of(output)[1:] == [
        f"cpu ok {devices.backend('cpu').describe()}",
        "cuda absent install its SDK",
        "neuron absent install its SDK",
    ]


@pytest.mark.usefixtures("only_cpu")
def test_devices_exits_3_for_one_wrong_bit(capsys, monkeypatch):
    right = CpuDevice.raw_scores
    wrong = lambda self: {"walk": lambda values: np.nextafter(right(self, values), np.inf)}  # noqa: E731
    monkeypatch.setattr(CpuDevice, "kernels", wrong)
    code, output, error = command(capsys, "devices")
    assert code == 3
    assert lines_of(output)[1].startswith("cpu wrong ")
    assert "failed its self-test" in error


@pytest.mark.usefixtures("only_cpu")
def test_devices_lists_the_nodes_of_a_cluster(capsys, monkeypatch):
    def probe_nodes(probe):
        probe = pickle.loads(pickle.dumps(probe))
        return [
            ("a", "cpu", 8, probe("cpu")),
            ("b", "cpu", 4, None),
            ("b", "cuda", 1, probe("cuda")),
        ]

    monkeypatch.setitem(
        sys.modules, "silvic_ray.engines.ray.probing", SimpleNamespace(probe_nodes=probe_nodes)
    )
    monkeypatch.setattr(device_tests, "ray_session", nullcontext)
    code, output, error = command(capsys, "devices", "--address", "the-cluster")
    assert [line.split()[:4] for line in output.splitlines()[1:]] == [
        ["a", "8", "cpu", "ok"],
        ["b", "4", "cpu", "busy"],
        ["b", "1", "cuda", "unusable"],
        ["-", "-", "neuron", "absent"],
    ]
    assert (code, error) == (2, "Error: node b: install its SDK\n")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names themselves")
@pytest.mark.parametrize("place", ["in/{}.parquet", "in/{}/a.parquet", "out/{}.txt"])
def test_a_name_that_is_not_utf8_is_named(night, capsys, place):
    (night.root / place.format(os.fsdecode(b"caf\xe9"))).write(b"x")
    code, _, said = command(capsys, "score", *night.flags())
    assert (code, "caf\\" in said, "Traceback" in said) == (2, True, False)
