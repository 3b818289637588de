"""Lay CatBoost's projections out as the tables that `find_keys` reads.

`model/target_statistics.py` defines projections, their parts and their keys.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from silvic_ray.kernels.cpu import hashes
from silvic_ray.model.target_statistics import KEY_FACTOR, Part, Projection

_KINDS = {
    "hash": hashes.HASH,
    "above": hashes.ABOVE,
    "above_or_missing": hashes.ABOVE_OR_MISSING,
    "equal": hashes.EQUAL,
}
# A hash table of up to about this many slots is left mostly empty. This avoids collisions, which
# cause mispredicted branches. It costs little, as unread slots stay out of the processor's cache.
_MOST_SPARSE_SLOTS = 1 << 10
# A direct table (see `_direct`) may have 32 slots for each key, or 4,096 in all if that is more.
_DIRECT_SLOTS_A_KEY, _FEW_DIRECT_SLOTS = 32, 1 << 12


class _Table(NamedTuple):
    """One projection's share of `KeyTables`, which explains the fields."""

    parts: list[tuple[Any, ...]]
    shift: int
    numbers: NDArray[np.int32]
    keys: NDArray[np.uint64]


def key_tables(projections: Sequence[Projection], read: Sequence[int]) -> hashes.KeyTables:
    """The projections' tables. `read` lists the inputs that the kernel is given, in order."""
    column = {index: position for position, index in enumerate(read)}
    alone = {p.parts[0].input: row for row, p in enumerate(projections) if len(p.parts) == 1}
    tables = [_direct(p, projections, alone, column) or _hashed(p, column) for p in projections]
    parts: list[tuple[Any, ...]] = []
    places, first_slot = [], 0
    # Hashed tables go first, because direct tables are indexed by the hashed tables' results.
    order = sorted(range(len(tables)), key=lambda row: tables[row].shift == 0)
    for row in order:
        parts += tables[row].parts
        places.append((row, len(parts), first_slot, tables[row].shift, len(projections[row].keys)))
        first_slot += len(tables[row].numbers)
    return hashes.KeyTables(
        np.array(parts, hashes.PART),
        np.array(places, hashes.PROJECTION),
        np.concatenate([np.zeros(0, np.int32), *(tables[row].numbers for row in order)]),
        np.concatenate([np.zeros(0, np.uint64), *(tables[row].keys for row in order)]),
    )


def _weights(parts: Sequence[Part]) -> list[int]:
    """A key is the sum of its parts, each times its weight."""
    return [pow(KEY_FACTOR, power, 2**64) for power in range(len(parts) + 1, 1, -1)]


def _hashed(projection: Projection, column: Mapping[int, int]) -> _Table:
    parts, keys = projection
    bits = max(min(16 * len(keys), _MOST_SPARSE_SLOTS), 2 * len(keys), 1).bit_length()
    # The keys are sorted. Each takes the slot that its top bits name or, if that is taken, the
    # slot after the previous key's.
    order = np.arange(len(keys))
    shift = 64 - bits
    slots = np.maximum.accumulate((keys >> shift).astype(np.int64) - order) + order
    # One more slot stays empty, to end every search.
    size = max(1 << bits, int(slots.max(initial=0)) + 1) + 1
    numbers = np.full(size, len(keys), np.int32)
    numbers[slots] = order
    stored_keys = np.full(size, 2**64 - 1, np.uint64)
    stored_keys[slots] = keys
    records = [
        (column[part.input], _KINDS[part.kind], part.value, weight)
        for part, weight in zip(parts, _weights(parts))
    ]
    return _Table(records, shift, numbers, stored_keys)


def _direct(
    projection: Projection,
    projections: Sequence[Projection],
    alone: Mapping[int, int],
    column: Mapping[int, int],
) -> _Table | None:
    """A table with a slot for every combination of the parts' values.

    Returns None if there is only one part, or if the combinations are unknown or too many.

    `alone` maps an input to the projection made of only that input, if there is one. That
    projection gives each of the input's categories a number.
    """
    parts, keys = projection
    if len(parts) == 1 or any(part.kind == "hash" and part.input not in alone for part in parts):
        return None
    values = [
        projections[alone[part.input]].hashes if part.kind == "hash" else np.arange(2)
        for part in parts
    ]
    # A hashed part has a place for each known hash, and one more for all unseen categories.
    shape = [len(known) + (part.kind == "hash") for part, known in zip(parts, values)]
    if math.prod(shape) > max(_DIRECT_SLOTS_A_KEY * len(keys), _FEW_DIRECT_SLOTS):
        return None
    terms = [
        known.astype(np.uint64) * np.uint64(weight)
        for known, weight in zip(values, _weights(parts))
    ]
    possible_keys: Any = sum(np.ix_(*terms))  # It has an axis for each part.
    is_known = np.isin(possible_keys, keys)
    if is_known.sum() != len(keys):
        return None
    numbers = np.full(shape, len(keys), np.int32)
    numbers[np.nonzero(is_known)] = np.searchsorted(keys, possible_keys[is_known])
    records: list[tuple[Any, ...]] = []
    for part, stride in zip(parts, numbers.strides):
        weight = stride // numbers.itemsize
        if part.kind == "hash":
            records.append((alone[part.input], hashes.NUMBER, 0, weight))
        else:
            records.append((column[part.input], _KINDS[part.kind], part.value, weight))
    return _Table(records, shift=0, numbers=numbers.ravel(), keys=np.zeros(0, np.uint64))
