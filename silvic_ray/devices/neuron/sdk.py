"""Find the Neuron device, runtime and compiler, and keep a cache of compiled kernels."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path

from filelock import FileLock

from silvic_ray import kernels
from silvic_ray.errors import DeviceError

# Exact versions, because PyPI has placeholders of these names, and releases differ on Inf2 support.
PINS = {"nrtpy": "2.34.10", "nki": "0.6.0", "neuronx-cc": "2.27.5334.0"}
KERNEL_FILE = kernels.DIRECTORY / "neuron" / "add_trees.py"

_COMPILE_SCRIPT = Path(__file__).with_name("compile_script.py")
_DEFAULT_PYTHON = "/opt/silvic-ray/nki/bin/python"
_TOOLS = "/opt/aws/neuron/bin"
_INSTANCE_TYPE = Path("/sys/devices/virtual/dmi/id/product_name")
_PROBE_TIMEOUT_S = 15
_COMPILE_TIMEOUT_S = 3600
_PRINT_VERSIONS = """
import importlib.metadata, json, sys
found = {n: [d.version for d in importlib.metadata.distributions(name=n)] for n in sys.argv[1:]}
print(json.dumps({name: versions[0] for name, versions in found.items() if versions}))
"""


@dataclass(frozen=True)
class Compiler:
    python: str
    versions: str
    target: str


def find_compiler() -> Compiler:
    """Raise DeviceError naming all that is missing of the SDK. Does not start the runtime."""
    python = os.environ.get("SILVIC_NEURON_PYTHON", _DEFAULT_PYTHON)
    versions, compiler_fault = _compiler_versions(python)
    faults = {"device": _device_fault(), "runtime": _runtime_fault(), "compiler": compiler_fault}
    if missing := [f"no Neuron {name} ({fault})" for name, fault in faults.items() if fault]:
        raise DeviceError(
            f"device neuron is not available: {', '.join(missing)}; "
            "set it up as docs/neuron.md says, or choose another device"
        )
    return Compiler(python, versions, _target())


def runtime_settings() -> dict[str, str]:
    """The variables that the runtime must find when it starts."""
    settings = {"NEURON_RT_STOCHASTIC_ROUNDING_EN": "0", "NEURON_LOGICAL_NC_CONFIG": "1"}
    if "NEURON_RT_VISIBLE_CORES" not in os.environ:
        # Otherwise the runtime would claim every core on the machine, though we use only one.
        settings["NEURON_RT_NUM_CORES"] = "1"
    return settings


def compiled_kernel(compiler: Compiler, tensors: dict[str, tuple[tuple[int, ...], str]]) -> Path:
    """The compiled kernel (a NEFF file) for these shapes. The first process to ask compiles it."""
    tensors_json = json.dumps(tensors)
    content = [compiler.versions, compiler.target, tensors_json]
    content += [file.read_text() for file in (KERNEL_FILE, _COMPILE_SCRIPT)]
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SILVIC_NEURON_CACHE") or caches / "silvic-ray" / "neuron")
    neff = folder.absolute() / f"{hashlib.sha256(json.dumps(content).encode()).hexdigest()}.neff"
    try:
        # Tested before locking too, so that a filled cache may be read-only.
        if not neff.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(neff.with_suffix(".lock")):
                if not neff.exists():
                    _compile(compiler, tensors_json, neff)
    except OSError as error:
        raise DeviceError(
            f"device neuron cannot write to its kernel cache {folder}: {error}; "
            "set SILVIC_NEURON_CACHE to a writable folder"
        ) from None
    return neff


def _compile(compiler: Compiler, tensors_json: str, neff: Path) -> None:
    with tempfile.TemporaryDirectory(dir=neff.parent) as scratch:
        made = Path(scratch, "artifacts", "kernel.neff")
        environment = _compiler_environment(compiler.python) | runtime_settings()
        environment["NKI_ARTIFACTS_DIR"] = str(made.parent)
        environment["NEURON_PLATFORM_TARGET_OVERRIDE"] = compiler.target
        arguments = [str(_COMPILE_SCRIPT), str(KERNEL_FILE), tensors_json, str(made)]
        # -P keeps the script's neighbours, such as `sdk.py`, off the compiler's import path.
        command = [str(Path(compiler.python).absolute()), "-P", *arguments]
        _, fault = _run(command, _COMPILE_TIMEOUT_S, environment, scratch)
        if fault or not made.exists():
            raise DeviceError(
                f"device neuron could not compile its kernel for {compiler.target}: "
                f"{fault or 'no NEFF file was written'}; use another device, and report this"
            )
        made.replace(neff)


def _compiler_environment(python: str) -> dict[str, str]:
    # Our import path may hold `nrtpy`, which conflicts with `nki`.
    dropped = ("PYTHONPATH", "PYTHONHOME", "NKI_SIMULATOR")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    path = [str(Path(python).absolute().parent), os.environ.get("PATH", os.defpath)]
    return environment | {"PATH": os.pathsep.join(path)}


def _run(
    command: list[str],
    timeout_s: float,
    environment: dict[str, str] | None = None,
    folder: str | None = None,
) -> tuple[str, str | None]:
    """A command's output, and what went wrong if anything did."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            env=environment,
            cwd=folder,
        )
    except OSError as error:
        return "", f"{command[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return "", f"{command[0]} did not finish in {timeout_s} s"
    if done.returncode:
        last_lines = " | ".join((done.stderr or done.stdout).strip().splitlines()[-5:])
        return "", f"{command[0]} exited with status {done.returncode}: {last_lines}"
    return done.stdout, None


def _pin_fault(name: str, version: str | None) -> str | None:
    # AWS's builds may add ".0" and "+commit" to the number that it documents.
    if version and re.fullmatch(rf"{re.escape(PINS[name])}(\.0)*(\+.*)?", version):
        return None
    return f"{name}=={PINS[name]} is needed, and {version or 'none'} is installed"


def _device_fault() -> str | None:
    if os.environ.get("NEURON_RT_VISIBLE_CORES") == "":
        return "NEURON_RT_VISIBLE_CORES is empty"
    # Ray counts cores with the same tool, so the two agree on what a machine has.
    tool = shutil.which("neuron-ls") or f"{_TOOLS}/neuron-ls"
    listing, fault = _run([tool, "--json-output"], _PROBE_TIMEOUT_S)
    return fault or (None if re.search(r'"nc_count":\s*[1-9]', listing) else f"{tool} lists none")


def _runtime_fault() -> str | None:
    installed = next(iter(metadata.distributions(name="nrtpy")), None)
    if fault := _pin_fault("nrtpy", installed.version if installed else None):
        return fault
    try:
        import_module("nrtpy")
    except (ImportError, OSError) as error:
        return f"{error}; LD_LIBRARY_PATH must hold /opt/aws/neuron/lib"
    return None


def _compiler_versions(python: str) -> tuple[str, str | None]:
    names = ["nki", "neuronx-cc"]
    command = [python, "-P", "-c", _PRINT_VERSIONS, *names]
    output, fault = _run(command, _PROBE_TIMEOUT_S, _compiler_environment(python))
    if not fault:
        try:
            versions = json.loads(output)
            fault = "; ".join(filter(None, (_pin_fault(n, versions.get(n)) for n in names)))
        except ValueError:
            fault = f"{python} is not Python"
    return output.strip(), fault and f"{fault}; SILVIC_NEURON_PYTHON names the compiler's Python"


def _target() -> str:
    if target := os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE"):
        return target
    instance = _INSTANCE_TYPE.read_text() if os.access(_INSTANCE_TYPE, os.R_OK) else ""
    if family := re.match(r"inf2|trn\d", instance):
        return family[0]
    raise DeviceError(
        f"device neuron does not know the instance type {instance.strip()!r}; "
        "set NEURON_PLATFORM_TARGET_OVERRIDE to inf2 or trn1"
    )
