"""Match a wanted name with a table's columns, which a warehouse may have spelled another way."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from silvic_ray.errors import InputError


@lru_cache(1 << 14)
def fold(name: str) -> str:
    """The same for names that differ only in letter case, spacing, or a space for `_`."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_kept(name: str, columns: Sequence[str], flag: str = "--keep") -> str:
    """A column named just so wins. Otherwise exactly one must be alike."""
    found = [name] * columns.count(name) or [c for c in columns if fold(c) == fold(name)]
    role = "to keep" if flag == "--keep" else f"for {flag}"
    if not found:
        raise InputError(f"the column {name!r} {role} is absent; check {flag}")
    if len(found) > 1:
        raise InputError(
            f"the column {name!r} {role} is there twice, as {found}; rename or drop all but one"
        )
    return found[0]
