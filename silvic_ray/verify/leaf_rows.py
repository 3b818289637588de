"""Make a few rows that together reach every leaf of a forest that any row can reach.

A row starts with every value allowed for every feature. Each tree in turn is searched, depth
first, for a leaf that no earlier row reached and that the allowed values can still reach. Each
*turn* (the side taken at a split) on the way to that leaf narrows the allowed values. After the
last tree, each feature gets one value that is still allowed. So each row reaches up to one new leaf
in every tree.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit
from silvic_ray.model.forest import ZERO_BAND, Forest, starts_of

# The zero band is the numbers within ZERO_BAND of zero, which some splits treat as missing.
# A feature's allowed values are stored in consecutive cells of a float64 array:
#
# - _LOW and _HIGH: a closed range, for the numbers outside the zero band. Unless the range is
#   empty, _LOW is itself an allowed value.
# - _ZERO_LOW and _ZERO_HIGH: a closed range, for the numbers inside the zero band.
# - _NAN: 1 if NaN is allowed.
# - From _FIRST_WORD on: 32-bit words, with a 1 for each category that is ruled out.
_LOW, _HIGH, _ZERO_LOW, _ZERO_HIGH, _NAN, _FIRST_WORD = range(6)
_EMPTY_RANGE = (np.inf, -np.inf)
_LEFT, _RIGHT = 0, 1  # The sides of a split.
_SPLIT, _SIDE, _LOGGED = range(3)  # The columns of `_Search.path`.
_COINS = 1 << 16  # How many random bits the searches share.


class _Search(NamedTuple):
    """The forest's splits, and the state of a search through them."""

    split_starts: NDArray[np.int64]
    feature: NDArray[np.int32]
    threshold: NDArray[np.float64]
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    missing_left: NDArray[np.bool_]
    zero_is_missing: NDArray[np.bool_]
    category_set: NDArray[np.int32]
    set_starts: NDArray[np.int64]
    set_words: NDArray[np.uint32]
    lowest_category: float
    zero_band: float
    float32: bool
    """Whether rows are limited to float32 values."""
    pending: NDArray[np.bool_]
    """Shape (splits, 2): whether a leaf on that side, left or right, still needs a row."""
    allowed: NDArray[np.float64]
    cell_starts: NDArray[np.int64]
    """Where each feature's cells start in `allowed`."""
    undo_cells: NDArray[np.int64]
    undo_values: NDArray[np.float64]
    """The old values of the cells in `undo_cells`. The two form a log, used to undo turns."""
    path: NDArray[np.int64]
    """For each depth: the split, the side taken, and the log's length before that turn."""


def leaf_rows(
    forest: Forest, max_rows: int, max_leaves: int
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Float32 rows, and float64 rows for the leaves that no float32 row can reach.

    Each array has shape (features, rows). It stops growing at `max_rows` rows, or once its rows
    reach `max_leaves` leaves. If either limit is met, the leaves reached are a random sample,
    chosen with a fixed seed.
    """
    unreached = np.ones(len(forest.leaf_values), np.bool_)
    singles = _rows_for(forest, unreached, max_rows, max_leaves, float32=True)
    doubles = _rows_for(forest, unreached, max_rows, max_leaves, float32=False)
    return singles.astype(np.float32), doubles


def _rows_for(
    forest: Forest, wanted: NDArray[np.bool_], max_rows: int, max_leaves: int, float32: bool
) -> NDArray[np.float64]:
    """Rows that reach the wanted leaves, in shape (features, rows).

    Clears `wanted` for each leaf that any row can reach or, with `float32`, any float32 row.
    """
    has_wanted = np.logical_or.reduceat(wanted, forest.leaf_starts[:-1])
    trees = np.flatnonzero(has_wanted & (np.diff(forest.split_starts) > 0))
    if not len(trees):
        return np.empty((len(forest.features), 0))
    max_rows = min(max_rows, max_leaves, len(wanted))
    rng = np.random.default_rng(0)
    # `draws` has a random number for each row, which picks its first tree and its place in `coins`.
    coins = rng.integers(2, size=_COINS, dtype=np.uint8)
    draws = rng.integers(1 << 40, size=max_rows)
    rows = np.empty((max_rows, len(forest.features)))
    count = _fill_rows(_new_search(forest, float32), trees, wanted, max_leaves, coins, draws, rows)
    return rows[:count].T


def _new_search(forest: Forest, float32: bool) -> _Search:
    is_set = forest.category_set >= 0
    word_counts = np.zeros(len(forest.features), np.int64)
    set_sizes = np.diff(forest.set_starts)[forest.category_set[is_set]]
    np.maximum.at(word_counts, forest.feature[is_set], set_sizes)
    cell_starts = starts_of(_FIRST_WORD + word_counts)
    depth = int(forest.leaf_depths.max())
    # A word is logged only when it gains a bit, so at most 32 times on one path.
    log_size = _FIRST_WORD * depth + 32 * int(word_counts.sum())
    return _Search(
        split_starts=forest.split_starts,
        feature=forest.feature,
        threshold=forest.threshold,
        left=forest.left,
        right=forest.right,
        missing_left=forest.missing_left,
        zero_is_missing=forest.zero_is_missing,
        category_set=forest.category_set,
        set_starts=forest.set_starts,
        set_words=forest.set_words,
        lowest_category=float(forest.rules.lowest_category),
        zero_band=ZERO_BAND,
        float32=float32,
        pending=np.ones((len(forest.feature), 2), np.bool_),
        allowed=np.empty(cell_starts[-1]),
        cell_starts=cell_starts,
        undo_cells=np.empty(log_size, np.int64),
        undo_values=np.empty(log_size),
        path=np.empty((depth, 3), np.int64),
    )


# The compiled functions below allocate nothing, so `_nrt=False` turns off reference counting.
_inlined = njit(_nrt=False, forceinline=True)


@cached_njit(_nrt=False)
def _fill_rows(
    search: _Search, trees: Any, wanted: Any, leaves_left: int, coins: Any, draws: Any, rows: Any
) -> int:
    """Fill `rows` until no leaf of `trees` is pending or a limit is met. Returns the row count."""
    _allow_every_value(search)
    for tree in trees:
        _search_tree(search, tree, wanted, coins, draw=0, survey=True)
    tree_count = len(trees)
    for row in range(len(rows)):
        # Move the trees that still have a pending leaf to the front of `trees`.
        kept = 0
        for i in range(tree_count):
            if _is_pending(search, search.split_starts[trees[i]]):
                trees[kept] = trees[i]
                kept += 1
        tree_count = kept
        if not tree_count or leaves_left <= 0:
            return row
        # The trees searched first have the freest choice of leaf, so start at a random tree.
        start = draws[row] % tree_count
        for i in range(start - tree_count, start):
            tree = trees[i + tree_count if i < 0 else i]
            leaves_left -= _search_tree(search, tree, wanted, coins, draws[row], survey=False)
        for feature in range(rows.shape[1]):
            at_top = coins[(draws[row] + feature) % _COINS]
            rows[row, feature] = _allowed_value(search, feature, at_top)
        _allow_every_value(search)
    return len(rows)


@_inlined
def _search_tree(
    search: _Search, tree: int, wanted: Any, coins: Any, draw: int, survey: bool
) -> bool:
    """Narrow the allowed values to reach one pending leaf, and say whether there was one.

    At each split, a random bit from `coins` says which side to try first.

    With `survey`, it instead visits every leaf and narrows nothing. After a survey, a leaf is
    pending only if it was wanted and some row can reach it. `wanted` is cleared for those leaves.
    """
    pending, path = search.pending, search.path
    root = search.split_starts[tree]
    first_leaf = root + tree  # Each earlier tree has one more leaf than it has splits.
    split = root
    depth = logged = 0
    side = np.int64(coins[(draw + split) % _COINS])
    while True:
        if pending[split, side]:
            path[depth, _SPLIT], path[depth, _SIDE] = split, side
            path[depth, _LOGGED] = logged
            possible, logged = _take_turn(search, split, side, logged)
            child = search.right[split] if side else search.left[split]
            if possible and child >= 0:
                split, depth = root + child, depth + 1
                side = np.int64(coins[(draw + split) % _COINS])
                continue
            if survey:
                pending[split, side] = possible and wanted[first_leaf + ~child]
                if possible:
                    wanted[first_leaf + ~child] = False
            elif possible:
                # This leaf is done, as is each turn above it that leads to no other pending leaf.
                for above in range(depth, -1, -1):
                    pending[path[above, _SPLIT], path[above, _SIDE]] = False
                    if _is_pending(search, path[above, _SPLIT]):
                        break
                return True
            logged = _undo(search, logged, path[depth, _LOGGED])
        # Back out of every split whose second side has now been tried.
        while side != coins[(draw + split) % _COINS]:
            if depth == 0:
                return False
            depth -= 1
            pending[path[depth, _SPLIT], path[depth, _SIDE]] = _is_pending(search, split)
            split, side = path[depth, _SPLIT], path[depth, _SIDE]
            logged = _undo(search, logged, path[depth, _LOGGED])
        side = 1 - side


@_inlined
def _is_pending(search: _Search, split: int) -> Any:
    return search.pending[split, _LEFT] | search.pending[split, _RIGHT]


@_inlined
def _take_turn(search: _Search, split: int, side: int, logged: int) -> tuple[bool, int]:
    """Allow only the values that go to `side`. Gives whether any is left, and the log's length."""
    allowed, float32 = search.allowed, search.float32
    feature = search.feature[split]
    at, end = search.cell_starts[feature], search.cell_starts[feature + 1]
    low, high = allowed[at + _LOW], allowed[at + _HIGH]
    zeros = allowed[at + _ZERO_LOW], allowed[at + _ZERO_HIGH]
    takes_missing = search.missing_left[split] != side
    category_set = search.category_set[split]

    if category_set < 0 and not search.zero_is_missing[split]:
        # A shortcut: at most splits, all the allowed values go the same way, so nothing changes.
        threshold, has_nan = search.threshold[split], allowed[at + _NAN] > 0
        any_left = (min(low, zeros[0]) <= threshold) | (has_nan & search.missing_left[split])
        any_right = (max(high, zeros[1]) > threshold) | (has_nan & ~search.missing_left[split])
        if any_left != any_right:
            return any_right == side, logged
    if category_set < 0:
        low, high = _narrow((low, high), search.threshold[split], side, float32)
        new_zeros = _narrow(zeros, search.threshold[split], side, float32)
    else:
        first_word = search.set_starts[category_set]
        word_count = search.set_starts[category_set + 1] - first_word
        for i in range(word_count):
            members = np.int64(search.set_words[first_word + i])
            ruled_out = members if side else members ^ 0xFFFFFFFF
            cell = at + _FIRST_WORD + i
            logged = _write(search, cell, float(np.int64(allowed[cell]) | ruled_out), logged)
        below_categories = np.nextafter(search.lowest_category, -np.inf)
        if not side:
            # Only categories go left, so the range shrinks to those that the set has bits for.
            low, high = _narrow((low, high), below_categories, _RIGHT, float32)
            last = np.nextafter(32.0 * word_count, -np.inf)
            low, high = _narrow((low, high), last, _LEFT, float32) if word_count else _EMPTY_RANGE
        if word_count and search.set_words[first_word] & 1:  # The set holds category 0.
            new_zeros = _narrow(zeros, below_categories, 1 - side, float32)
        else:
            new_zeros = zeros if side else _EMPTY_RANGE
    if search.zero_is_missing[split]:
        new_zeros = zeros if takes_missing else _EMPTY_RANGE

    if abs(low) <= search.zero_band or end > at + _FIRST_WORD:
        low, high = _skip_ruled_out(search, at + _FIRST_WORD, end, low, high)
    nan = allowed[at + _NAN] if takes_missing else 0.0
    if low > high and new_zeros[0] > new_zeros[1] and not nan:
        return False, logged
    logged = _write(search, at + _LOW, low, logged)
    logged = _write(search, at + _HIGH, high, logged)
    logged = _write(search, at + _ZERO_LOW, new_zeros[0], logged)
    logged = _write(search, at + _ZERO_HIGH, new_zeros[1], logged)
    return True, _write(search, at + _NAN, nan, logged)


@_inlined
def _skip_ruled_out(search: _Search, words: int, end: int, low: float, high: float) -> Any:
    """The range, with `low` raised to the first number that is allowed. It may then be empty.

    Numbers in the zero band or in a ruled-out category are skipped.
    """
    category_count = 32 * (end - words)
    while low <= high:
        if abs(low) <= search.zero_band:
            low = _least_above(search.zero_band, search.float32)
            continue
        if not category_count or not search.lowest_category <= low < category_count:
            return low, high
        category = int(low)
        while category < category_count:
            word = np.int64(search.allowed[words + category // 32])
            if not (word >> (category % 32)) & 1:
                break
            category += 32 - category % 32 if word == 0xFFFFFFFF else 1
        if category == int(low):
            return low, high
        low = _least_above(np.nextafter(float(category), -np.inf), search.float32)
    return _EMPTY_RANGE


@_inlined
def _narrow(bounds: Any, threshold: float, side: int, float32: bool) -> Any:
    """The numbers of a closed range that go to `side`: right if above the threshold, else left."""
    low, high = bounds
    if high <= threshold:
        return _EMPTY_RANGE if side else bounds
    if low > threshold:
        return bounds if side else _EMPTY_RANGE
    if side:
        return _least_above(threshold, float32), high
    return low, _greatest_up_to(threshold, float32)


@_inlined
def _greatest_up_to(bound: float, float32: bool) -> Any:
    if not float32:
        return bound
    nearest = np.float32(bound)
    return np.float64(nearest if nearest <= bound else np.nextafter(nearest, np.float32(-np.inf)))


@_inlined
def _least_above(bound: float, float32: bool) -> Any:
    if not float32:
        return np.nextafter(bound, np.inf)
    nearest = np.float32(bound)
    return np.float64(nearest if nearest > bound else np.nextafter(nearest, np.float32(np.inf)))


@_inlined
def _write(search: _Search, cell: int, value: float, logged: int) -> int:
    if search.allowed[cell] == value:
        return logged
    search.undo_cells[logged], search.undo_values[logged] = cell, search.allowed[cell]
    search.allowed[cell] = value
    return logged + 1


@_inlined
def _undo(search: _Search, logged: int, kept: int) -> int:
    for i in range(logged - 1, kept - 1, -1):
        search.allowed[search.undo_cells[i]] = search.undo_values[i]
    return kept


@_inlined
def _allow_every_value(search: _Search) -> None:
    for cell in range(len(search.allowed)):
        search.allowed[cell] = 0.0
    for feature in range(len(search.cell_starts) - 1):
        allowed, at = search.allowed, search.cell_starts[feature]
        allowed[at + _LOW], allowed[at + _HIGH] = -np.inf, np.inf
        allowed[at + _ZERO_LOW], allowed[at + _ZERO_HIGH] = -search.zero_band, search.zero_band
        allowed[at + _NAN] = 1.0


@_inlined
def _allowed_value(search: _Search, feature: int, at_top: bool) -> Any:
    """An end of one of the feature's two allowed ranges, or NaN if both are empty.

    An end is chosen because it lies on or beside a threshold.
    """
    allowed, at = search.allowed, search.cell_starts[feature]
    low, high = allowed[at + _LOW], allowed[at + _HIGH]
    if low <= high:
        is_numeric = search.cell_starts[feature + 1] == at + _FIRST_WORD
        return high if at_top and is_numeric and abs(high) > search.zero_band else low
    if allowed[at + _ZERO_LOW] <= allowed[at + _ZERO_HIGH]:
        return allowed[at + (_ZERO_HIGH if at_top else _ZERO_LOW)]
    return np.nan
