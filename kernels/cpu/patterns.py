"""Look up the SHAP values of symmetric trees, whose splits at one depth all make the same test.

Such a tree sees only a row's *pattern*: a bit for each depth, which is 1 if the row goes right
there. So what it contributes can be worked out once for each pattern. A *level* is one depth of one
tree, and its *table* has what the tree gives to that level's feature, for every pattern.

A row's contribution takes one float32 addition for each level, from the root down and tree by tree.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit

from .explain import ANSWER_BYTES, ExplainProgram, answer_test, locate_test
from .vectors import pointer


class PatternTables(NamedTuple):
    level_starts: NDArray[np.int64]
    """Tree `t` has the levels `level_starts[t]:level_starts[t + 1]`."""
    splits: NDArray[np.int64]
    """One split of each level, numbered through the whole forest."""
    values: NDArray[np.float32]
    """Tree after tree, each in shape (leaf width, levels, patterns)."""


@cached_njit()
def look_up(
    planes: Any, rows: int, program: ExplainProgram, tables: PatternTables, sums: Any
) -> None:
    """Add every tree's contributions to `sums`. The other arguments are as in `explain`."""
    answers, patterns = np.empty(ANSWER_BYTES, np.uint8), np.empty(rows, np.uint16)
    values, goes_right = np.int64(tables.values.ctypes.data), program.goes_right.ctypes.data
    for tree, output in enumerate(program.tree_output):
        splits = tables.splits[tables.level_starts[tree] : tables.level_starts[tree + 1]]
        patterns[:] = 0
        for depth, split in enumerate(splits):
            test = locate_test(program, split, planes)
            answer_test(test, np.int64(goes_right), rows, np.int64(answers.ctypes.data))
            for row in range(rows):
                patterns[row] |= np.uint16(answers[row]) << np.uint16(depth)
        for column in range(program.leaf_values.shape[1]):
            for split in splits:
                table = pointer(values, np.float32)
                total = sums[output + column, program.feature[split]]
                for row in range(rows):
                    total[row] += table[patterns[row]]
                values += 4 << len(splits)
