"""`python -m benchmarks.neuron_check` on the stand-ins: what it runs, and that it can fail."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest

from benchmarks import neuron_check, neuron_steps
from silvic_ray.devices.neuron import sdk
from silvic_ray.devices.neuron.grouping import group_forest
from tests.forests import random_forest
from tests.rigs import neuron as rig

pytestmark = pytest.mark.skipif(rig.ON_HARDWARE, reason="these tests tamper with the stand-ins")


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Run the command on one small forest. Gives its status, its verdicts and its result."""
    rig.install(monkeypatch)

    def check(*arguments):
        folder = tmp_path / "my results"
        with mock.patch.dict(os.environ):
            status = neuron_check.main(
                ["--results", str(folder), "--forests", "numeric", *arguments]
            )
        text = (folder / "result.md").read_text()
        return status, dict(re.findall(r"^- (.*?): (\w+)", text, re.MULTILINE)), text

    return check


@pytest.fixture
def plant(check, monkeypatch, tmp_path):
    """Add lines to the end of a copy of the stand-in's `nki`."""

    def plant(code):
        original = Path(rig.__file__).parent / "_neuron" / "compiler"
        source = (original / "nki.py").read_text()
        (tmp_path / "nki.py").write_text(f"{source}\nreal_simulate = simulate\n{code}\n")
        paths = os.pathsep.join(map(str, [tmp_path, original, original.parent / "runtime"]))
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH="{paths}" exec "$STANDIN_PYTHON" "$@"\n')
        python.chmod(0o755)
        monkeypatch.setenv("SILVIC_NEURON_PYTHON", str(python))

    return plant


def test_it_needs_no_device_and_compiles_afresh(check, monkeypatch, tmp_path):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "")
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("STANDIN_LOG", str(tmp_path / "log"))
    for _ in range(2):
        status, verdicts, text = check()
    assert status == 0
    assert verdicts == dict.fromkeys(["host", "compile numeric", "simulate numeric"], "passed")
    assert "nki 0.6.0+standin" in text and "target inf2" in text
    assert text.count("Passed. Nothing was checked on hardware.") == 1
    assert (tmp_path / "log").read_text().count("compile") == 2


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("result.view('u4')[-1, -1] ^= 1", "row 4095 in the simulator"),
        ("__import__('warnings').warn('PSUM is reused')", "fault on hardware.*PSUM is reused"),
        ("assert False, 'too many partitions'", "exited with 1.*too many partitions"),
    ],
)
def test_a_fault_in_the_simulator(check, plant, body, reason):
    plant(
        "def simulate(kernel):\n def run(**arrays):\n"
        f"  result = real_simulate(kernel)(**arrays); {body}; return result\n return run"
    )
    status, verdicts, text = check()
    assert (status, verdicts["compile numeric"]) == (1, "passed")
    assert re.search(f"simulate numeric: FAILED.*{reason}", text)


def test_a_failed_compilation_names_its_logs_and_the_simulator_still_runs(check, plant):
    plant("if 'NKI_ARTIFACTS_DIR' in os.environ: sys.exit('[NCC_ISMP902] Simplifier error')")
    status, verdicts, text = check()
    assert (status, verdicts["simulate numeric"]) == (1, "passed")
    folder = re.search("compile numeric: FAILED.*NCC_ISMP902.*logs in (.*)", text)[1]
    assert "Simplifier error" in Path(folder, "output.log").read_text()


def test_a_step_that_hangs_fails(tmp_path):
    results = neuron_check.Results(tmp_path, limit_s=1)
    assert not results.run("wait", ["sleep", "1000"])
    assert "wait: FAILED with status 124" in (tmp_path / "result.md").read_text()


def test_an_interrupt_ends_the_step(tmp_path):
    def interrupt(process):
        process.stdout.readline()
        pipes.append(os.dup(process.stdout.fileno()))
        raise KeyboardInterrupt

    pipes, results = [], neuron_check.Results(tmp_path, limit_s=1000)
    with mock.patch("subprocess.Popen.communicate", interrupt), pytest.raises(KeyboardInterrupt):
        results.run("wait", ["sh", "-c", "echo started; sleep 100; echo survived"])
    # The pipe ends only when every process of the step has ended.
    with os.fdopen(pipes[0]) as pipe:
        assert pipe.read() == ""


def test_without_the_compiler_it_fails(check, monkeypatch, tmp_path):
    monkeypatch.setenv("SILVIC_NEURON_PYTHON", str(tmp_path / "absent"))
    status, verdicts, text = check()
    assert (status, verdicts) == (1, {"host": "FAILED"})
    assert "no Neuron compiler" in text and "--install" in text


def test_it_checks_the_environment_that_it_installed(check, monkeypatch, tmp_path):
    monkeypatch.setattr(neuron_check, "REQUIREMENTS", tmp_path / "requirements.txt")
    neuron_check.REQUIREMENTS.write_text("--no-index\npip\n")
    status, verdicts, text = check("--install")
    assert (status, verdicts["install"], verdicts["host"]) == (1, "passed", "FAILED")
    assert "nki==0.6.0 is needed, and none is installed" in text


def test_the_hardware_check_refuses_a_machine_without_a_device(check):
    status, verdicts, text = check("--hardware")
    assert (status, verdicts) == (1, {}) and "no /dev/neuron0" in text


def test_the_hardware_checks_steps(check, monkeypatch):
    monkeypatch.setattr(rig, "ON_HARDWARE", True)
    one_test = "tests/devices/test_devices.py::test_a_device_does_what_it_declares[neuron]"
    monkeypatch.setattr(neuron_check, "SUITE", [one_test])
    status, verdicts, text = check("--hardware")
    assert status == 0, text
    assert list(verdicts)[-2:] == ["core numeric", "suite"] and "1 passed" in text
    assert re.search(r"[\d.]+ with 1 in flight, [\d.]+ with 3 in flight; estimated", text)


def test_the_core_step_finds_a_wrong_bit_that_only_long_batches_have(monkeypatch):
    def wrong(self, values):
        scores = right(self, values)
        scores.view("u4")[2 * 4096 :] ^= 1
        return scores

    rig.install(monkeypatch)
    right = neuron_steps.neuron.NeuronDevice.raw_scores
    monkeypatch.setattr(neuron_steps.neuron.NeuronDevice, "raw_scores", wrong)
    with pytest.raises(SystemExit, match="row 8192 with 1 in flight"):
        neuron_steps.core(sdk.find_compiler(), random_forest(trees=2))


def test_the_forests_take_each_loop_more_than_once():
    groupings = [group_forest(random_forest(**shape)) for shape in neuron_steps.FORESTS.values()]
    for loop in ("plane_panels", "term_panels", "chunks", "groups", "seats", "lanes"):
        assert max(getattr(grouping.shape, loop) for grouping in groupings) > 1, loop
    assert max(grouping.shape.launches(grouping.bands[0]) for grouping in groupings) > 1
