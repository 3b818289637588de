"""Compile the Neuron kernel: `python compile_script.py KERNEL_FILE TENSORS_JSON NEFF_FILE`.

This runs in the compiler's environment, which has NumPy and `nki` but nothing of ours.
"""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np


def main(kernel_file: str, tensors_json: str, neff_file: str) -> None:
    spec = importlib.util.spec_from_file_location("silvic_neuron_kernel", kernel_file)
    assert spec and spec.loader
    kernel = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernel)
    arrays = {name: np.zeros(*form) for name, form in json.loads(tensors_json).items()}
    try:
        kernel.add_trees(**arrays)
    except Exception:
        # The call compiles, then runs. The run fails if there is no core, or the parent process
        # holds it. That does no harm once the compiled file exists.
        if not Path(neff_file).exists():
            raise


if __name__ == "__main__":
    main(*sys.argv[1:])
