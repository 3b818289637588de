"""Make the SHAP tables of symmetric trees, by running the `explain` kernel on each pattern.

`kernels/cpu/patterns.py` defines *pattern* and *level*.
"""

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.codebook import bit_lengths
from silvic_ray.devices.cpu.aligned import aligned_zeros
from silvic_ray.devices.quadrature import Quadrature
from silvic_ray.kernels.cpu.explain import EXPLAIN_ROWS, WORD_ROWS, ExplainProgram, explain
from silvic_ray.kernels.cpu.patterns import PatternTables
from silvic_ray.model.forest import starts_of

_MOST_LEVELS = 10


def pattern_tables(program: ExplainProgram, quadrature: Quadrature) -> PatternTables | None:
    """None unless every tree is symmetric, and has few enough levels."""
    sizes, depth = np.diff(program.split_starts), program.frame // 2
    owner = np.repeat(np.arange(len(sizes)), sizes)
    levels = bit_lengths(sizes)
    is_full = (sizes == 2**levels - 1).all() and (depth < levels[owner]).all()
    if not is_full or levels.max() > _MOST_LEVELS:
        return None
    level_starts = starts_of(levels)
    level = level_starts[owner] + depth
    _, splits = np.unique(level, return_index=True)  # The first split of each level.
    if not np.array_equal(program.tests[:, :2], program.tests[splits[level], :2]):
        return None

    # In `by_level`, channel `d` holds bit `d` of the pattern, and each depth counts as a feature.
    tests = np.zeros_like(program.tests)
    tests[:, 0] = 2 * depth
    by_level = program._replace(
        plane_starts=np.arange(_MOST_LEVELS + 1),
        tree_output=_read_only(np.zeros_like(program.tree_output)),
        tests=tests,
        feature=_read_only(depth),
    )
    tables = [
        _tree_table(by_level, quadrature, tree, count) for tree, count in enumerate(levels.tolist())
    ]
    return PatternTables(level_starts, splits, np.concatenate(tables, axis=None))


def _tree_table(
    by_level: ExplainProgram, quadrature: Quadrature, tree: int, levels: int
) -> NDArray[np.float32]:
    """Shape (leaf width, levels, patterns)."""
    cells = quadrature.tables(range(tree, tree + 1))
    tiles = []
    rows = min(1 << levels, EXPLAIN_ROWS)
    for first in range(0, 1 << levels, rows):
        patterns = first + np.arange(max(rows, WORD_ROWS))
        planes = ((patterns >> np.arange(levels)[:, None]) & 1).astype(np.uint8)
        sums = aligned_zeros((by_level.leaf_values.shape[1], levels, len(patterns)), np.float32)
        explain(planes, rows, by_level, (tree, tree + 1), cells, sums)
        tiles.append(sums[:, :, :rows])
    return np.concatenate(tiles, axis=2)


def _read_only(array: NDArray[np.int32]) -> NDArray[np.int32]:
    """Make it read-only like a forest's arrays, or Numba would compile the kernel again."""
    array.flags.writeable = False
    return array
