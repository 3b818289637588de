"""Compile the Neuron kernel in a subprocess, once for each shape, and keep the result."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from silvic_ray import kernels
from silvic_ray.devices.neuron.sdk import Compiler
from silvic_ray.errors import DeviceError

KERNEL_FILE = kernels.DIRECTORY / "neuron" / "add_trees.py"

_COMPILE_SCRIPT = Path(__file__).with_name("compile_script.py")
_COMPILE_TIMEOUT_S = 3600
_OUTPUT_LOG = "output.log"
_MOST_QUOTED_CHARACTERS = 600


def compiled_kernel(compiler: Compiler, tensors: dict[str, tuple[tuple[int, ...], str]]) -> Path:
    """The compiled kernel (a NEFF file) for these shapes. The first process to ask compiles it."""
    tensors_json = json.dumps(tensors)
    content = [compiler.versions, compiler.target, compiler.options, tensors_json]
    content += [file.read_text() for file in (KERNEL_FILE, _COMPILE_SCRIPT)]
    key = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SILVIC_NEURON_CACHE") or caches / "silvic-ray" / "neuron")
    neff = folder.absolute() / f"{key}.neff"
    try:
        # Tested before locking too, so that a filled cache may be read-only.
        if not neff.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(neff.with_suffix(".lock")):
                if not neff.exists():
                    _compile(compiler, tensors_json, neff)
    except OSError as error:
        raise DeviceError(
            f"device neuron cannot write to its kernel cache {folder} or to a temporary folder: "
            f"{error}; set SILVIC_NEURON_CACHE and TMPDIR to writable folders"
        ) from None
    return neff


def _compile(compiler: Compiler, tensors_json: str, neff: Path) -> None:
    # Each kernel keeps only its latest failure, so that retries do not fill the disk.
    failure_folder = neff.with_suffix(".failed")
    shutil.rmtree(failure_folder, ignore_errors=True)
    scratch = _new_scratch_folder()
    made_neff = scratch / "artifacts" / "kernel.neff"
    if fault := _run_compiler(compiler, tensors_json, scratch, made_neff):
        try:
            shutil.move(scratch, failure_folder)
        except OSError:
            failure_folder = scratch
        raise DeviceError(
            f"device neuron could not compile its kernel for {compiler.target}: {fault}; "
            f"use another device, and report this with the compiler's logs in {failure_folder}"
        )
    try:
        # The cache may be on another file system, where a move is not atomic.
        shutil.copyfile(made_neff, neff.with_suffix(".partial")).replace(neff)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _new_scratch_folder() -> Path:
    """A folder whose path needs no quotes, as the compiler may put it in a command without any."""
    parent = tempfile.gettempdir()
    if not re.fullmatch(r"[\w./-]+", parent, re.ASCII):
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="silvic-neuron-", dir=parent))


def _run_compiler(
    compiler: Compiler, tensors_json: str, scratch: Path, made_neff: Path
) -> str | None:
    """What went wrong, if anything did."""
    folders = {"NKI_ARTIFACTS_DIR": str(made_neff.parent), "TMPDIR": str(scratch)}
    log = scratch / _OUTPUT_LOG
    with log.open("w") as output:
        try:
            status = subprocess.run(
                compiler.command(_COMPILE_SCRIPT, KERNEL_FILE, tensors_json, made_neff),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=_COMPILE_TIMEOUT_S,
                env=compiler.environment() | folders,
                cwd=scratch,
            ).returncode
        except OSError as error:
            return f"{compiler.python}: {error.strerror}"
        except subprocess.TimeoutExpired:
            return f"it did not finish in {_COMPILE_TIMEOUT_S} s"
    if status:
        return f"it exited with status {status}: {_cause(log.read_text(errors='replace'))}"
    return None if made_neff.exists() and made_neff.stat().st_size else "no NEFF file was written"


def _cause(output: str) -> str:
    """The first line with one of the compiler's error codes, or else the last lines."""
    lines = output.strip().splitlines()
    coded = [line for line in lines if "NCC_" in line]
    if coded:
        return coded[0][:_MOST_QUOTED_CHARACTERS]
    return " | ".join(lines[-5:])[-_MOST_QUOTED_CHARACTERS:]
