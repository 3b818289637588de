"""Simulate one launch: `python neuron_simulate_script.py KERNEL_FILE INPUTS_NPZ RESULT_NPY`.

This runs in the compiler's environment, which has NumPy and `nki` but nothing of ours.
"""

import sys
import warnings
from importlib import import_module
from pathlib import Path

import nki
import numpy as np


def main(kernel_file: str, inputs_file: str, result_file: str) -> None:
    # The caller looks for warnings in the output, so none may be hidden.
    warnings.simplefilter("default")
    sys.path.append(str(Path(kernel_file).parent))
    kernel = import_module(Path(kernel_file).stem).add_trees
    np.save(result_file, nki.simulate(kernel)(**np.load(inputs_file)))


if __name__ == "__main__":
    main(*sys.argv[1:])
