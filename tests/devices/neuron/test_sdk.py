"""Finding the Neuron SDK, caching compiled kernels and starting the runtime, on the stand-ins."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from silvic_ray import DeviceError
from silvic_ray.devices import neuron
from silvic_ray.devices.neuron import cache, sdk
from silvic_ray.devices.neuron.grouping import group_forest
from tests.forests import random_forest
from tests.rigs import neuron as rig

pytestmark = pytest.mark.skipif(rig.ON_HARDWARE, reason="these tests tamper with the stand-ins")

ROOT = Path(__file__).parents[3]
FOREST = random_forest(trees=2)


@pytest.fixture(autouse=True)
def events(monkeypatch, tmp_path):
    """Start from an empty cache, and give a way to list what the stand-ins have logged."""
    rig.install(monkeypatch)
    log = tmp_path / "log"
    log.touch()
    monkeypatch.setenv("STANDIN_LOG", str(log))
    monkeypatch.setenv("SILVIC_NEURON_CACHE", str(tmp_path / "cache"))
    return lambda kind: [
        event for event in map(json.loads, log.read_text().splitlines()) if event["event"] == kind
    ]


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def compile_kernel(forest=FOREST, **changes):
    compiler = replace(sdk.find_compiler(), **changes)
    return cache.compiled_kernel(compiler, group_forest(forest).shape.tensors())


def in_fresh_process(code, **variables):
    imports = "from silvic_ray.devices import neuron; from tests.forests import random_forest"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("NEURON_RT_")}
    command = [sys.executable, "-c", f"{imports}; {code}"]
    return subprocess.run(
        command, env=inherited | variables, cwd=ROOT, capture_output=True, text=True
    )


def missing_parts():
    with pytest.raises(DeviceError, match="device neuron") as error:
        neuron.describe()
    message = str(error.value)
    return [p for p in ("device", "runtime", "compiler") if f"no Neuron {p}" in message], message


@pytest.mark.parametrize("listing", ["echo '[]'", "echo no driver >&2; exit 1"])
def test_no_device(listing, monkeypatch, tmp_path):
    script(tmp_path / "neuron-ls", listing)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert missing_parts()[0] == ["device"]


def test_no_visible_core(monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "")
    assert missing_parts()[0] == ["device"]


def test_no_runtime_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "nrtpy", None)
    parts, message = missing_parts()
    assert parts == ["runtime"] and "LD_LIBRARY_PATH" in message


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("SILVIC_NEURON_PYTHON", str(tmp_path / "absent"))
    parts, message = missing_parts()
    assert parts == ["compiler"] and "SILVIC_NEURON_PYTHON" in message


def test_placeholders_do_not_count(monkeypatch, tmp_path):
    for name in sdk.PINS:
        folder = tmp_path / f"{name.replace('-', '_')}-0.0.1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 0.0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    python = script(tmp_path / "python", f'PYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"')
    monkeypatch.setenv("SILVIC_NEURON_PYTHON", python)
    parts, message = missing_parts()
    assert parts == ["runtime", "compiler"] and message.count("0.0.1 is installed") == len(sdk.PINS)


def test_the_islpy_that_breaks_the_compiler_is_refused(monkeypatch, tmp_path):
    for name, version in (sdk.PINS | {"islpy": "2026.2.1"}).items():
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    python = script(tmp_path / "python", f'PYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"')
    monkeypatch.setenv("SILVIC_NEURON_PYTHON", python)
    assert "(islpy==2026.1 is needed, and 2026.2.1 is installed;" in missing_parts()[1]


def test_cross_compiling_needs_no_device_and_no_runtime(monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "")
    monkeypatch.setitem(sys.modules, "nrtpy", None)
    assert missing_parts()[0] == ["device", "runtime"]
    assert sdk.find_cross_compiler("inf2").target == "inf2"


def test_the_requirement_files_hold_the_same_pins():
    files = (ROOT / "cluster" / "neuron").glob("*.txt")
    lines = {line for file in files for line in file.read_text().splitlines()}
    assert {f"{name}=={version}" for name, version in sdk.PINS.items()} <= lines


def test_the_target_comes_from_the_instance_type(monkeypatch, tmp_path):
    monkeypatch.delenv("NEURON_PLATFORM_TARGET_OVERRIDE")
    monkeypatch.setattr(sdk, "_INSTANCE_TYPE", tmp_path / "product_name")
    assert "NEURON_PLATFORM_TARGET_OVERRIDE" in missing_parts()[1]
    (tmp_path / "product_name").write_text("inf2.8xlarge\n")
    assert neuron.describe() == "NeuronCore (inf2)"


def test_describing_and_checking_start_nothing(events):
    done = in_fresh_process("neuron.describe(); neuron.check(random_forest())")
    assert done.returncode == 0, done.stderr
    assert not events("start") and not events("compile")


@pytest.mark.parametrize(("cores", "starts"), [(None, True), ("1", True), ("0-1", False)])
def test_a_process_takes_one_core(cores, starts, events):
    variables = {"NEURON_RT_VISIBLE_CORES": cores} if cores else {}
    done = in_fresh_process("neuron.load(random_forest())", **variables)
    assert (done.returncode == 0) == starts, done.stderr
    assert [event["cores"] for event in events("start")] == [cores] * starts


def test_one_compilation_serves_every_racer_and_every_forest_of_a_shape(events):
    forests = [random_forest(seed, trees=2, features=3 + seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(compile_kernel, forests))) == 1
    (compilation,) = events("compile")
    assert compilation["pid"] != os.getpid()


def test_the_cache_is_keyed_by_content(monkeypatch, tmp_path):
    files = [compile_kernel(), compile_kernel(random_forest(trees=30))]
    files += [compile_kernel(target="inf2"), compile_kernel(versions="later")]
    edited = tmp_path / "neuron.py"
    edited.write_text(cache.KERNEL_FILE.read_text() + "\n# Edited.\n")
    monkeypatch.setattr(cache, "KERNEL_FILE", edited)
    assert len({*files, compile_kernel()}) == 5


def test_a_failed_compilation_is_reported_and_not_cached(tmp_path):
    with pytest.raises(DeviceError, match=r"could not compile.*unknown target inf1"):
        compile_kernel(target="inf1")
    half = 'mkdir "$NKI_ARTIFACTS_DIR"; echo half > "$NKI_ARTIFACTS_DIR/kernel.neff"; exit 9'
    with pytest.raises(DeviceError, match="status 9"):
        compile_kernel(python=script(tmp_path / "python", half))
    assert not list(tmp_path.glob("cache/*.neff"))


def test_the_compilers_flags_reach_it_and_the_key(monkeypatch):
    plain = compile_kernel()
    monkeypatch.setenv("NEURON_CC_FLAGS", "--optlevel=1")
    flags = [json.loads(neff.read_text())["flags"] for neff in (plain, compile_kernel())]
    assert flags == [None, "--optlevel=1"]
    monkeypatch.setenv("NEURON_CC_FLAGS", "")
    monkeypatch.setenv("NKI_ARTIFACTS_DIR", "elsewhere")
    assert compile_kernel() == plain


def failure_of(**changes):
    """The message of a failed compilation, and the folder that it names."""
    with pytest.raises(DeviceError) as error:
        compile_kernel(**changes)
    return str(error.value), Path(re.search("logs in (.*)", str(error.value))[1])


def test_a_failed_compilation_keeps_its_latest_logs(tmp_path):
    for _ in range(2):
        _, folder = failure_of(target="inf1")
    assert (folder / "log-neuron-cc.txt").read_text() == "compiling for inf1"
    assert "Traceback" in (folder / "output.log").read_text()
    assert list(tmp_path.glob("cache/**/output.log")) == [folder / "output.log"]


def test_logs_that_cannot_be_moved_are_named_where_they_are(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with mock.patch("shutil.move", side_effect=OSError("No space left on device")):
        message, folder = failure_of(target="inf1")
    assert "unknown target" in message and (folder / "log-neuron-cc.txt").exists()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("echo '[NCC_ISMP902] Simplifier error'; seq 50; exit 70", "70: [NCC_ISMP902] Simplifier"),
        ("echo NCC_ quiet", "no NEFF file was written"),
        ('echo NCC_; mkdir "$NKI_ARTIFACTS_DIR"; : > "$NKI_ARTIFACTS_DIR/kernel.neff"', "no NEFF"),
    ],
)
def test_a_failed_compilation_gives_its_cause(body, cause, tmp_path):
    message, folder = failure_of(python=script(tmp_path / "python", body))
    assert cause in message and "NCC_" in (folder / "output.log").read_text()


def test_a_compiler_that_hangs_is_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "_COMPILE_TIMEOUT_S", 0.1)
    message, folder = failure_of(python=script(tmp_path / "python", "exec sleep 1000"))
    assert "did not finish" in message and (folder / "output.log").exists()


def test_a_success_leaves_only_the_kernel(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    _, failed = failure_of(python=script(tmp_path / "python", "exit 1"))
    assert compile_kernel().with_suffix(".failed") == failed
    assert {file.suffix for file in failed.parent.iterdir()} - {".lock"} == {".neff"}
    assert not list(tmp_path.glob("silvic-neuron-*"))


def test_the_cache_and_the_temporary_folder_may_have_spaces(monkeypatch, tmp_path):
    (folder := tmp_path / "my files").mkdir()
    monkeypatch.setenv("SILVIC_NEURON_CACHE", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert compile_kernel().parent == folder


def test_an_unusable_cache_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("SILVIC_NEURON_CACHE", str(tmp_path / "log" / "under_a_file"))
    with pytest.raises(DeviceError, match="SILVIC_NEURON_CACHE"):
        compile_kernel()


def test_a_damaged_cache_entry_is_named():
    neff = compile_kernel()
    neff.write_text("")
    with pytest.raises(DeviceError, match=neff.name):
        neuron.load(FOREST)
