"""Decide which features add up to each possible reason."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from silvic_ray.errors import InputError
from silvic_ray.sources.names import name_key


class Group(NamedTuple):
    name: str | None
    """None for a feature that stands alone, under its column's name."""
    features: tuple[int, ...]


def group_features(columns: Sequence[str], given: Mapping[str, Sequence[str]]) -> tuple[Group, ...]:
    """Every feature is in one group. Groups are in the order of their first features."""
    owners: dict[int, str] = {}
    for name, members in given.items():
        for member in members:
            feature = _find(member, columns, name)
            if owners.setdefault(feature, name) != name:
                raise InputError(
                    f"the column {member!r} is in the reason groups {owners[feature]!r} and "
                    f"{name!r}; leave it in one"
                )
    alone = [feature for feature in range(len(columns)) if feature not in owners]
    taken = {name_key(columns[feature]) for feature in alone}
    if clashing := [name for name in given if name_key(name) in taken]:
        raise InputError(
            f"the reason group {clashing[0]!r} has the name of a column that is not in it; "
            "add that column, or rename the group"
        )
    groups = [Group(name, tuple(sorted(f for f in owners if owners[f] == name))) for name in given]
    groups += [Group(None, (feature,)) for feature in alone]
    return tuple(sorted(groups, key=lambda group: group.features))


def _find(member: str, columns: Sequence[str], group: str) -> int:
    """The index of the column named `member`, or else of the only one with its `name_key`."""
    if member in columns:
        return columns.index(member)
    matches = [
        feature for feature, column in enumerate(columns) if name_key(column) == name_key(member)
    ]
    if len(matches) != 1:
        close = get_close_matches(member, columns, n=1)
        hint = f"is {close[0]!r} meant?" if close else "see `silvic-ray inspect`"
        raise InputError(
            f"the reason group {group!r} lists {member!r}, which the model does not read; {hint}"
        )
    return matches[0]
