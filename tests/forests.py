"""Seeded random forests of any shape, with every kind of split."""

import numpy as np

from silvic_ray.model.forest import ZERO_BAND, Feature, Forest, InputRules

ODD_THRESHOLDS = [0.0, ZERO_BAND, -ZERO_BAND, np.inf, -np.inf, 1e300, -1e300, 5e-324, 2.0**53]


def _children(rng, leaves, chain):
    """Grow a tree by splitting leaves: a random one, or the newest to make a chain."""
    children = np.zeros((max(leaves - 1, 0), 2), np.int32)
    holder = {}
    for split in range(leaves - 1):
        leaf = split if chain else int(rng.integers(split + 1))
        if leaf in holder:
            children[holder[leaf]] = split
        side = int(rng.integers(2))
        children[split, side], children[split, 1 - side] = ~leaf, ~(split + 1)
        holder[leaf], holder[split + 1] = (split, side), (split, 1 - side)
    return children


def _covers(rng, children, sizes, uncovered):
    """Whole-number covers, where each split's is the sum of its children's.

    About a share `uncovered` of the leaves get 0, but never a tree's first leaf.
    """
    leaf_covers = np.ceil(1000 * rng.random(sizes.sum()) ** 4)
    leaf_covers[rng.random(sizes.sum()) < uncovered] = 0
    first_leaves = np.cumsum(sizes) - sizes
    leaf_covers[first_leaves] += 1
    split_covers = np.zeros(len(children))
    for tree, first_leaf in enumerate(first_leaves):
        first = first_leaf - tree
        for split in reversed(range(first, first + sizes[tree] - 1)):
            split_covers[split] = sum(
                split_covers[first + child] if child >= 0 else leaf_covers[first_leaf + ~child]
                for child in children[split].tolist()
            )
    return {"split_covers": split_covers, "leaf_covers": leaf_covers}


def random_forest(
    seed=0,
    trees=12,
    leaves=(1, 20),
    features=6,
    thresholds=40,
    categorical=0,
    categories=40,
    zero_missing=0.0,
    outputs=1,
    leaf_width=1,
    chain=False,
    uncovered=0.0,
):
    """`leaves` is a count or an inclusive range. The first `categorical` features hold codes."""
    rng = np.random.default_rng(seed)
    low, high = leaves if isinstance(leaves, tuple) else (leaves, leaves)
    sizes = rng.integers(low, high + 1, trees)
    children = np.concatenate([_children(rng, size, chain) for size in sizes])
    splits = len(children)
    feature = rng.integers(features, size=splits)
    pool = rng.standard_normal((features, thresholds)) * 10.0 ** rng.integers(-3, 6, (features, 1))
    pool[1::3] = pool[1::3].astype(np.float32)
    pool[2::3] = np.abs(pool[2::3]) ** 3
    odd = rng.random(pool.shape) < 2 / thresholds
    pool[odd] = rng.choice(ODD_THRESHOLDS, odd.sum())
    is_set = feature < categorical
    word_counts = rng.integers(0, -(-categories // 32) + 1, is_set.sum())
    per_round = outputs // leaf_width
    values = rng.standard_normal((sizes.sum(), leaf_width))
    return Forest(
        format="test",
        objective="test",
        features=tuple(Feature(f"x{i}", categorical=i < categorical) for i in range(features)),
        base=rng.standard_normal(outputs),
        split_starts=np.cumsum([0, *(sizes - 1)]),
        tree_output=np.arange(trees) % per_round * leaf_width,
        round_starts=np.append(np.arange(0, trees, per_round), trees),
        feature=feature,
        threshold=pool[feature, rng.integers(thresholds, size=splits)],
        left=children[:, 0],
        right=children[:, 1],
        missing_left=rng.random(splits) < 0.5,
        zero_is_missing=(rng.random(splits) < zero_missing) & ~is_set,
        category_set=np.where(is_set, np.cumsum(is_set) - 1, -1),
        # Mixed magnitudes make any other order of addition show in the bits.
        leaf_values=values * 10.0 ** rng.integers(-4, 3, values.shape),
        set_starts=np.cumsum([0, *word_counts]),
        set_words=rng.integers(1 << 32, size=word_counts.sum()),
        rules=InputRules(lowest_category=np.nextafter(-1.0, 0.0) if seed % 2 else 0.0),
        **_covers(rng, children, sizes, uncovered),
    )


SHAPES = {
    "numeric": {},
    "only_leaves": {"leaves": 1},
    "stumps": {"leaves": 2, "trees": 70},
    "leaves_63": {"leaves": 63},
    "leaves_to_130": {"leaves": (120, 130), "trees": 20},
    "leaves_to_260": {"leaves": (250, 260), "trees": 10},
    "leaves_3000": {"leaves": (300, 3000), "trees": 3},
    "chain": {"leaves": 70, "chain": True, "trees": 4},
    "many_trees": {"trees": 2100, "leaves": (1, 4)},
    "zero_missing": {"zero_missing": 0.5},
    "categorical": {"categorical": 3},
    "many_sets": {"categorical": 2, "features": 3, "trees": 30, "categories": 200},
    "sets_in_phases": {"categorical": 3, "features": 4, "trees": 100, "leaves": 40},
    "codes_of_two_bytes": {"categorical": 2, "features": 3, "categories": 700},
    "many_categories": {"categorical": 2, "categories": 3000},
    "many_thresholds": {"features": 2, "thresholds": 5000, "trees": 60, "leaves": 60},
    "thresholds_at_a_byte": {"features": 8, "thresholds": 262, "trees": 140, "leaves": 60},
    "many_features": {"features": 2000, "trees": 60, "leaves": 40},
    "outputs": {"outputs": 5, "trees": 20, "categorical": 1},
    "many_outputs": {"outputs": 70, "trees": 140, "leaves": (1, 5)},
    "vector_leaves": {"outputs": 6, "leaf_width": 3, "leaves": (1, 150)},
}

# These matter only to contributions.
COVER_SHAPES = {
    "uncovered": {"uncovered": 0.6, "leaves": (2, 40), "categorical": 1},
    "long_paths": {"leaves": 150, "chain": True, "trees": 2, "features": 400},
    "one_feature": {"leaves": 200, "chain": True, "trees": 2, "features": 1},
}


def assert_within(got, want, tolerance):
    assert got.shape == want.shape
    excess = np.abs(got - want) - tolerance
    assert (excess <= 0).all(), f"off by {excess.max()} more than is allowed"


def assert_same_bits(got, want):
    assert got.dtype == want.dtype == np.float32
    np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32), strict=True)
