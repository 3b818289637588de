"""Find the Neuron device, runtime and compiler."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path

from silvic_ray.errors import DeviceError

# Exact versions, because PyPI has placeholder packages under AWS's package names, and releases
# differ on Inf2 support.
# With islpy 2026.2, this neuronx-cc is reported to fail with NCC_ISMP902.
_COMPILER_PINS = {"nki": "0.6.0", "neuronx-cc": "2.27.5334.0", "islpy": "2026.1"}
PINS = {"nrtpy": "2.34.10", **_COMPILER_PINS}

_DEFAULT_PYTHON = "/opt/silvic-ray/nki/bin/python"
_TOOLS = "/opt/aws/neuron/bin"
_INSTANCE_TYPE = Path("/sys/devices/virtual/dmi/id/product_name")
_PROBE_TIMEOUT_S = 15
_OPTION_PREFIXES = ("NEURON_CC_", "NKI_")
# The PYTHON variables could let the compiler import this process's `nrtpy`, which conflicts with
# `nki`. The NKI variables would stop the compiler from writing its file where we look for it.
_DROPPED_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "NKI_SIMULATOR", "NKI_ARTIFACTS_DIR")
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
    options: dict[str, str]
    """The user's variables that may change the compiled kernel, such as NEURON_CC_FLAGS."""

    def command(self, script: Path, *arguments: str | Path) -> list[str]:
        # -P keeps the script's neighbours, such as `sdk.py`, off the compiler's import path.
        return [str(Path(self.python).absolute()), "-P", *map(str, (script, *arguments))]

    def environment(self) -> dict[str, str]:
        target = {"NEURON_PLATFORM_TARGET_OVERRIDE": self.target}
        return _compiler_environment(self.python) | self.options | runtime_settings() | target


def find_compiler() -> Compiler:
    """The compiler. Raises DeviceError naming every missing part. Does not start the runtime."""
    python = _compiler_python()
    versions, compiler_fault = _compiler_versions(python)
    _require({"device": _device_fault(), "runtime": _runtime_fault(), "compiler": compiler_fault})
    return Compiler(python, versions, _target(), _compiler_options())


def find_cross_compiler(target: str) -> Compiler:
    """As `find_compiler`, but it needs neither a device nor the runtime."""
    python = _compiler_python()
    versions, fault = _compiler_versions(python)
    _require({"compiler": fault})
    return Compiler(python, versions, target, _compiler_options())


def runtime_settings() -> dict[str, str]:
    """The variables that the runtime must find when it starts."""
    settings = {"NEURON_RT_STOCHASTIC_ROUNDING_EN": "0", "NEURON_LOGICAL_NC_CONFIG": "1"}
    if "NEURON_RT_VISIBLE_CORES" not in os.environ:
        # Otherwise the runtime would claim every core on the machine, though we use only one.
        settings["NEURON_RT_NUM_CORES"] = "1"
    return settings


def _require(faults: dict[str, str | None]) -> None:
    if missing := [f"no Neuron {name} ({fault})" for name, fault in faults.items() if fault]:
        raise DeviceError(
            f"device neuron is not available: {', '.join(missing)}; "
            "set it up as docs/neuron.md says, or choose another device"
        )


def _compiler_python() -> str:
    return os.environ.get("SILVIC_NEURON_PYTHON", _DEFAULT_PYTHON)


def _compiler_options() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if value and name.startswith(_OPTION_PREFIXES) and name not in _DROPPED_VARIABLES
    }


def _compiler_environment(python: str) -> dict[str, str]:
    """The environment without the compiler's options.

    Only those in `Compiler.options`, which are in the cache's key, may reach the compiler.
    """
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in _DROPPED_VARIABLES and not name.startswith(_OPTION_PREFIXES)
    }
    path = [str(Path(python).absolute().parent), os.environ.get("PATH", os.defpath)]
    return environment | {"PATH": os.pathsep.join(path)}


def _probe(command: list[str], environment: dict[str, str] | None = None) -> tuple[str, str | None]:
    """A command's output, and what went wrong if anything did."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_TIMEOUT_S,
            env=environment,
        )
    except OSError as error:
        return "", f"{command[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return "", f"{command[0]} did not finish in {_PROBE_TIMEOUT_S} s"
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
    listing, fault = _probe([tool, "--json-output"])
    if fault:
        return fault
    return None if re.search(r'"nc_count":\s*[1-9]', listing) else f"{tool} lists none"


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
    """The versions of the compiler's packages as JSON, and what is wrong if anything is."""
    names = list(_COMPILER_PINS)
    command = [python, "-P", "-c", _PRINT_VERSIONS, *names]
    output, fault = _probe(command, _compiler_environment(python))
    if not fault:
        try:
            versions = json.loads(output)
            pin_faults = [_pin_fault(name, versions.get(name)) for name in names]
            fault = "; ".join(filter(None, pin_faults))
        except ValueError:
            fault = f"{python} is not Python"
    if fault:
        return output.strip(), f"{fault}; SILVIC_NEURON_PYTHON names the compiler's Python"
    return output.strip(), None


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
