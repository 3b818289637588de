"""The CPU kernels on instruction sets other than this machine's best."""

import os
import platform
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir
from silvic_ray.kernels.cpu.processor import SHUFFLE, shuffle_of
from silvic_ray.kernels.cpu.vectors import I64, emit_add_shuffled

from silvic_ray.devices import cpu
from silvic_ray.verify.selftest import probe_values
from tests.forests import assert_same_bits, random_forest

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def machine(triple, name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        return llvm.Target.from_triple(triple).create_target_machine(name)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")


@pytest.mark.parametrize(
    ("triple", "name", "lanes", "permutes", "instruction"),
    [
        (X86, "znver4", 64, True, "vpshufb"),
        (X86, "skylake-avx512", 64, False, "vpshufb"),
        (X86, "znver3", 32, False, "vpshufb"),
        (X86, "nehalem", 16, False, "pshufb"),
        (X86, "x86-64", 16, False, "addps"),
        (ARM, "neoverse-n1", 16, False, "tbl"),
    ],
)
def test_each_processor_gets_a_shuffle_that_it_can_run(triple, name, lanes, permutes, instruction):
    target = machine(triple, name)
    shuffle = shuffle_of(target)
    assert (shuffle.lanes, shuffle.permutes) == (lanes, permutes)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 4), "add")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_add_shuffled(builder, shuffle.lanes, shuffle.intrinsic, function.args)
    builder.ret_void()
    assert instruction in target.emit_assembly(llvm.parse_assembly(str(module)))


def run_on(name, needs, tmp_path, *arguments):
    if platform.machine() != "x86_64" or not llvm.get_host_cpu_features().get(needs):
        pytest.skip(f"this processor has no {needs}")
    older = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]


@pytest.mark.parametrize(("name", "needs"), [("haswell", "avx2"), ("skylake-avx512", "avx512bw")])
def test_the_device_suite_passes_on_an_older_processor(name, needs, tmp_path):
    if SHUFFLE.lanes < 64:
        pytest.skip("this processor has no AVX-512, so the suite runs at AVX2's width already")
    run_on(
        name, needs, tmp_path, "-m", "pytest", "-q", "tests/devices/test_devices.py", "-k", "cpu_"
    )


def save_contributions(path):
    forest = random_forest(trees=30, leaves=(1, 80), categorical=2, outputs=2, uncovered=0.2)
    np.save(path, cpu.load(forest).contributions(probe_values(forest, 700)))


def test_contributions_have_the_same_bits_with_narrower_vectors(tmp_path):
    if SHUFFLE.lanes < 64:
        pytest.skip("this processor has no AVX-512")
    script = f"import sys, {__name__} as tests; tests.save_contributions(sys.argv[1])"
    run_on("haswell", "avx2", tmp_path, "-c", script, str(tmp_path / "narrow.npy"))
    save_contributions(tmp_path / "wide.npy")
    assert_same_bits(np.load(tmp_path / "narrow.npy"), np.load(tmp_path / "wide.npy"))
