"""Find texts among a feature's levels, by a hash table with linear probing.

A text's *key* is its length, its first 8 bytes and its last 8 bytes. That is all of a text of up to
16 bytes, so most look-ups compare three words and follow no pointer.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from silvic_ray.jit import cached_njit

from .vectors import pointer

# An empty slot has a length of -1 and a position of NaN. `start` is the text's place in `texts`.
SLOT = np.dtype(
    [("head", "u8"), ("tail", "u8"), ("position", "f8"), ("length", "i4"), ("start", "u4")]
)
_MASKS = np.array([(1 << (8 * length)) - 1 for length in range(9)], np.uint64)
_KEY_BYTES, _INLINE_BYTES = 16, 12
_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class TextTable(NamedTuple):
    slots: NDArray[Any]
    """The number of slots is a power of two."""
    texts: NDArray[np.uint8]
    """The levels, end to end, and then 8 spare bytes."""


@njit(inline="always")
def _word(address: int) -> Any:
    return pointer(address, np.uint64)[0]


@njit
def _mix_middle(state: Any, address: int, length: int) -> Any:
    for at in range(8, length - 8, 8):
        state = (state ^ (state >> np.uint64(32)) ^ _word(address + at)) * _ODD
    return state


@njit
def _same_middle(first: int, second: int, length: int) -> bool:
    difference = np.uint64(0)
    for at in range(8, length - 8, 8):
        difference |= _word(first + at) ^ _word(second + at)
    return bool(difference == 0)


@njit(inline="always")
def _find(slots: Any, texts: int, address: int, length: int) -> Any:
    """The text's slot, or the empty one where it belongs; then its head and its tail.

    At least 8 bytes must be readable at `address`, even if the text is shorter.
    """
    mask = _MASKS[np.uint64(min(length, 8))]
    head, tail = _word(address) & mask, _word(address + max(length - 8, 0)) & mask
    state = (head * _ODD) ^ ((tail + np.uint64(length)) * _OTHER_ODD)
    if length > _KEY_BYTES:
        state = _mix_middle(state, address, length)
    state = ((state ^ (state >> np.uint64(32))) * _ODD) >> np.uint64(32)
    while True:
        place = state & np.uint64(len(slots) - 1)
        slot = slots[place]
        has_same_key = (slot.head ^ head) | (slot.tail ^ tail) | np.uint64(
            slot.length ^ length
        ) == 0
        if has_same_key and (
            length <= _KEY_BYTES or _same_middle(texts + slot.start, address, length)
        ):
            break
        if slot.length < 0:
            break
        state += np.uint64(1)
    return place, head, tail


@cached_njit()
def fill_table(table: TextTable, starts: Any, positions: Any) -> None:
    slots, texts = table.slots, np.int64(table.texts.ctypes.data)
    for number, position in enumerate(positions):
        start, length = starts[number], starts[number + 1] - starts[number]
        place, head, tail = _find(slots, texts, texts + start, length)
        slot = slots[place]
        slot.head, slot.tail, slot.length = head, tail, length
        slot.position, slot.start = position, start


# Without Numba's runtime, which would count references to the table for each row.
@cached_njit(_nrt=False)
def find_by_offsets(table: TextTable, offsets: Any, data: int, padded: Any, found: Any) -> None:
    """For Arrow's strings and bytes. `found` gets each row's position among the levels, or NaN.

    `padded` has room for 8 bytes.
    """
    slots, texts = table.slots, np.int64(table.texts.ctypes.data)
    copy, end = np.int64(padded.ctypes.data), offsets[-1]
    for row in range(len(found)):
        address, length = data + offsets[row], np.int64(offsets[row + 1] - offsets[row])
        if offsets[row] + 8 > end:  # `_find` would read past the end of the data.
            for at in range(length):
                padded[at] = pointer(address, np.uint8)[at]
            address = copy
        found[row] = slots[_find(slots, texts, address, length)[0]].position


@cached_njit(_nrt=False)
def find_by_views(table: TextTable, views: int, buffers: Any, found: Any) -> None:
    """As `find_by_offsets`, for Arrow's views. `buffers` has each buffer's address and size."""
    slots, texts = table.slots, np.int64(table.texts.ctypes.data)
    for row in range(len(found)):
        # A view is four uint32: the length, then the text itself if it is short. A longer text has
        # its first 4 bytes there, then its buffer's number, then its offset in that buffer.
        view = pointer(views + 16 * row, np.uint32)
        address, length = views + 16 * row + 4, np.int64(view[0])
        if length > _INLINE_BYTES:
            # A null row's view may hold anything.
            if view[2] < len(buffers) and view[3] + length <= buffers[view[2], 1]:
                address = buffers[view[2], 0] + view[3]
            else:
                length = np.int64(0)
        found[row] = slots[_find(slots, texts, address, length)[0]].position
