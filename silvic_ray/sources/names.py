"""Match a wanted name with a table's columns, which a warehouse may have spelled another way."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from silvic_ray.errors import InputError


@lru_cache(1 << 14)
def fold(name: str) -> str:
    """Normalise a name, so that letter case, spacing, and a space in place of `_` do not matter."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_kept(name: str, columns: Sequence[str], flag: str = "--keep") -> str:
    """The column that `name` means: an exact match, or else the only one with the same `fold`."""
    found = [name] * columns.count(name) or [c for c in columns if fold(c) == fold(name)]
    role = "to keep" if flag == "--keep" else f"for {flag}"
    if not found:
        raise InputError(f"the column {name!r} {role} is absent; check {flag}")
    if len(found) > 1:
        raise InputError(
            f"the column {name!r} {role} is there twice, as {found}; rename or drop all but one"
        )
    return found[0]
