"""The worked example in docs/kernels.md shows the masks that the scan kernel really makes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from silvic_ray.kernels.cpu.scan import LEAF_BITS, LEAF_INDEX, scan
from silvic_ray.kernels.cpu.vectors import MASK_BYTES, TILE_ROWS

from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.devices.codebook import build_codebook
from silvic_ray.devices.cpu.programs import scan_program
from silvic_ray.devices.encoder import Encoder
from tests.forests import random_forest

PAGE = Path(__file__).parents[2] / "docs" / "kernels.md"
FOREST = replace(
    random_forest(trees=1, leaves=3, features=2),
    feature=[0, 1],
    threshold=[2.5, 10],
    left=[1, ~0],
    right=[~2, ~1],
    missing_left=[False, True],
    leaf_values=[[0.25], [-1], [2]],
    base=[0.5],
)


def documented():
    """The example's table: each line's name, and its five numbers."""
    table = PAGE.read_text().partition("| Row 4 |\n")[2].partition("\n\n")[0]
    lines = [line.split("|")[1:-1] for line in table.splitlines()[1:]]
    return {cells[0].strip(" `"): [float(cell) for cell in cells[2:]] for cells in lines}


def test_every_number_in_the_table():
    table, codebook = documented(), build_codebook(FOREST)
    values, program = np.array([table["x"], table["y"]]), scan_program(FOREST, codebook)
    planes, sums = np.zeros((2, TILE_ROWS), np.uint8), np.zeros((1, TILE_ROWS), np.float32)
    slots, scores = np.zeros((program.slot_count, MASK_BYTES), np.uint8), np.zeros((5, 1), "f4")
    Encoder(codebook).encode(InPlaceValues.of(values), 0, 5, planes)
    scores[:] = FOREST.base
    scan(planes, program, slots, sums, scores, None, None)

    masks = slots[:, :5] & 1  # Row `j` of the first 128 is the lowest bit of byte `j`.
    test_a, test_b = program.tree_steps >> 42  # A step's top field is the slot of its test.
    first_reach = program.trees["first_reach"][0]
    made = {
        "x": values[0],
        "y": values[1],
        "Code of x": planes[0, :5],
        "Code of y": planes[1, :5],
        "A": masks[test_a],
        "B": masks[test_b],
        "R[2]": masks[first_reach + 2],
        "R[1]": masks[first_reach + 1],
        "Bit 1": masks[LEAF_BITS + 1],
        "Bit 0": masks[LEAF_BITS],
        "Leaf": slots[LEAF_INDEX, :5],
        "Raw score": scores[:, 0],
    }
    np.testing.assert_equal(table, {name: numbers.tolist() for name, numbers in made.items()})
