"""The Neuron device with AWS's simulator in place of the runtime.

The simulator is in the compiler's environment, so each launch is a subprocess.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.neuron import NeuronDevice
from silvic_ray.devices.neuron.cache import KERNEL_FILE
from silvic_ray.devices.neuron.grouping import group_forest
from silvic_ray.devices.neuron.sdk import Compiler
from silvic_ray.errors import DeviceError
from silvic_ray.model.forest import Forest

_SCRIPT = Path(__file__).with_name("neuron_simulate_script.py")
# NKI 0.6.0's release notes say that it only warns of uses of PSUM that go wrong on hardware.
_PSUM_WARNING = re.compile(r"warn.*(psum|accumulat).*", re.IGNORECASE)


def load(compiler: Compiler, forest: Forest) -> NeuronDevice:
    return NeuronDevice(forest, group_forest(forest), _Tensor, _Model(compiler), tiles_in_flight=1)


@dataclass
class _Tensor:
    array: NDArray[Any]

    @classmethod
    def from_numpy(cls, array: NDArray[Any], name: str) -> "_Tensor":
        return cls(array.copy())

    def write_from_numpy(self, array: NDArray[Any]) -> None:
        self.array[...] = array

    def numpy(self) -> NDArray[Any]:
        return self.array.copy()


class _Model:
    output_tensors_info = ("result",)

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def __call__(self, inputs: dict[str, _Tensor], outputs: dict[str, _Tensor]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            given, made = Path(folder, "inputs.npz"), Path(folder, "result.npy")
            arrays: dict[str, Any] = {name: tensor.array for name, tensor in inputs.items()}
            np.savez(given, **arrays)
            done = subprocess.run(
                self._compiler.command(_SCRIPT, KERNEL_FILE, given, made),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                env=self._compiler.environment() | {"NKI_PRECISE_FP": "1"},
                cwd=folder,
            )
            sys.stderr.write(done.stdout)
            if done.returncode:
                last_line = done.stdout.strip().rpartition("\n")[2]
                raise DeviceError(f"The simulator exited with {done.returncode}: {last_line}")
            if warning := _PSUM_WARNING.search(done.stdout):
                raise DeviceError(f"The simulator expects a fault on hardware: {warning[0]}")
            outputs["result"].write_from_numpy(np.load(made))
