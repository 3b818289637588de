"""GPUs' limits, and forests that take the CUDA kernels past each of their narrow formats."""

from dataclasses import replace
from functools import cache

import numpy as np

from tests.forests import random_forest

KIB = 1 << 10
GPUS = {
    name: {
        "processor_threads": threads,
        "processor_shared_bytes": shared * KIB,
        "block_shared_bytes": (shared - reserved) * KIB,
        "reserved_shared_bytes": reserved * KIB,
    }
    for name, threads, shared, reserved in [("T4", 1024, 64, 0), ("L4", 1536, 100, 1)]
}
"""Keywords for `cuda.pretend`, whose own limits are those of an H100."""


def _many_classes():
    """Set `b` holds the categories that have bit `b`, so all 70,000 are told apart."""
    forest = random_forest(trees=1, leaves=18, features=1, categorical=1)
    bits = np.arange(70_016) >> np.arange(17)[:, None] & 1
    words = np.packbits(bits.astype(np.uint8), axis=1, bitorder="little").view(np.uint32)
    return replace(forest, set_starts=np.arange(18) * words.shape[1], set_words=words.ravel())


def _overlapping_vectors():
    forest = random_forest(outputs=6, leaf_width=3)
    return replace(forest, tree_output=np.arange(forest.tree_count) * 3 % 4)


def _huge_leaves():
    forest = random_forest()
    return replace(forest, leaf_values=forest.leaf_values / abs(forest.leaf_values).max() * 1e37)


def _divided_plane():
    """One feature has more cuts than a byte counts, and missing values fall among them."""
    forest = random_forest(trees=40, leaves=60, features=8)
    first = forest.feature == 0
    threshold = np.where(first, np.arange(len(first)), forest.threshold)
    missing_left = np.where(first, threshold > 0.95 * len(first), forest.missing_left)
    return replace(forest, threshold=threshold, missing_left=missing_left)


_BUILDERS = {
    # The categorical feature's cuts are padded to match those of the feature searched beside it.
    # NaN sorts above all the padding.
    "set_beside_many_cuts": lambda: random_forest(
        trees=20, leaves=60, features=2, thresholds=200, categorical=1, categories=4
    ),
    "many_chunks": lambda: random_forest(trees=150, leaves=63, features=30),
    "many_bundles": lambda: random_forest(trees=700, leaves=(1, 9), features=9, outputs=2),
    "leaves_128": lambda: random_forest(trees=9, leaves=(120, 128), features=4, thresholds=255),
    "divided_plane": _divided_plane,
    "leaves_50000": lambda: random_forest(trees=2, leaves=50_000, features=20, categorical=2),
    "thresholds_100000": lambda: random_forest(
        trees=70, leaves=2100, features=1, thresholds=3_000_000
    ),
    "many_classes": _many_classes,
    "many_sets_a_tree": lambda: random_forest(trees=3, leaves=600, features=2, categorical=2),
    "wide_rows": lambda: random_forest(trees=100, leaves=60, features=5000, categorical=20),
    "wide_rows_large_trees": lambda: random_forest(trees=2, leaves=6000, features=3000),
    "wide_leaves": lambda: random_forest(outputs=40, leaf_width=20),
    "huge_leaves": _huge_leaves,
    "overlapping_vectors": _overlapping_vectors,
}
HARD_FORESTS = list(_BUILDERS)


@cache
def hard_forest(name):
    return _BUILDERS[name]()
