"""Group consecutive items into bundles of limited size."""

from collections.abc import Iterable
from typing import Protocol


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


def bundle[T: _Sized](items: Iterable[T], most_bytes: int, most_items: int) -> list[list[T]]:
    """Bundles of consecutive items. An item over `most_bytes` is a bundle of its own."""
    bundles: list[list[T]] = []
    size = 0
    for item in items:
        if not bundles or size + item.size > most_bytes or len(bundles[-1]) == most_items:
            bundles.append([])
            size = 0
        bundles[-1].append(item)
        size += item.size
    return bundles
