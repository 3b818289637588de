"""Match a wanted name with a table's columns, which a warehouse may have spelled another way."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from silvic_ray.errors import InputError


@lru_cache(1 << 14)
def name_key(name: str) -> str:
    """One key for all spellings of a name: `Mean Area` and `mean_area` have the same key."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(name: str, columns: Sequence[str], flag: str = "--keep") -> str:
    """The column named exactly `name`, or else the only one with the same `name_key`."""
    exact = [column for column in columns if column == name]
    found = exact or [column for column in columns if name_key(column) == name_key(name)]
    role = "to keep" if flag == "--keep" else f"for {flag}"
    if not found:
        raise InputError(f"the column {name!r} {role} is absent; check {flag}")
    if len(found) > 1:
        raise InputError(
            f"the column {name!r} {role} is there twice, as {found}; rename or drop all but one"
        )
    return found[0]
