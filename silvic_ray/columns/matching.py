"""Find each feature's column by its name, or explain why there is none."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from silvic_ray.errors import InputError
from silvic_ray.model.forest import InputRules
from silvic_ray.sources.names import name_key

_MOST_NAMES_LISTED = 8


def saved_name(name: str, rules: InputRules) -> str:
    """A column's name as the training library would have stored it."""
    return name.replace(" ", "_") if rules.names_lose_spaces else name


@dataclass(frozen=True)
class NameMatcher:
    """`wanted` has a column name for each feature. The other fields are as in `Binding`."""

    wanted: Sequence[str]
    given: frozenset[str]
    named: bool
    rules: InputRules

    def find(self, names: Sequence[str]) -> list[int]:
        """Each feature's position among a table's column names."""
        as_written, as_saved = defaultdict(list), defaultdict(list)
        for position, name in enumerate(names):
            as_written[name].append(position)
            as_saved[saved_name(name, self.rules)].append(position)
        found = [as_written[name] if name in self.given else as_saved[name] for name in self.wanted]
        if not all(found):
            found = self._match_loosely(found, names)
        absent = [name for name, positions in zip(self.wanted, found) if not positions]
        if absent:
            raise InputError(self._absence_message(absent, names))
        for name, positions in zip(self.wanted, found):
            if len(positions) > 1:
                raise InputError(
                    f"the columns {[names[p] for p in positions]} all match the feature "
                    f"{name!r}; drop all but one, or choose with --features FEATURE=COLUMN"
                )
        if not self.named and not self.given:
            self._refuse_lookalikes(names)
        return [positions[0] for positions in found]

    def _match_loosely(self, found: list[list[int]], names: Sequence[str]) -> list[list[int]]:
        """`found`, with unmatched features matched to unused columns, ignoring case and spacing."""
        taken = {position for positions in found for position in positions}
        unused = defaultdict(list)
        for position, name in enumerate(names):
            if position not in taken:
                unused[name_key(name)].append(position)
        # Made-up names such as f0 say too little to be matched loosely.
        keys = {
            index: name_key(name)
            for index, name in enumerate(self.wanted)
            if not found[index] and (self.named or name in self.given)
        }
        # If two features would take the same column, neither does.
        key_counts = Counter(keys.values())
        matches = {index: unused[key] for index, key in keys.items() if key_counts[key] == 1}
        return [matches.get(index, positions) for index, positions in enumerate(found)]

    def _refuse_lookalikes(self, names: Sequence[str]) -> None:
        """Refuse if the model's names are made up (f0, f1) and the table has more like them."""
        wanted = set(self.wanted)
        pattern = re.escape(self.wanted[0].removesuffix("0")) + r"\d+"
        for name in names:
            if name not in wanted and re.fullmatch(pattern, name):
                raise InputError(
                    f"the model's features have no names, and the column {name!r} could be one "
                    f"of them; list all {len(wanted)} columns in model order with --features"
                )

    def _absence_message(self, absent: list[str], names: Sequence[str]) -> str:
        listed = ", ".join(map(repr, absent[:_MOST_NAMES_LISTED]))
        if len(absent) > _MOST_NAMES_LISTED:
            listed += f" and {len(absent) - _MOST_NAMES_LISTED} more"
        if not self.named and absent[0] not in self.given:
            return (
                f"the model's features have no names, and there is no column {listed}; "
                f"list all {len(self.wanted)} columns in model order with --features"
            )
        unused = {name.lower(): name for name in set(names) - set(self.wanted)}
        close = get_close_matches(absent[0].lower(), sorted(unused), n=1)
        hint = f" (is {unused[close[0]]!r} meant?)" if close else ""
        return (
            f"the model needs the column {listed}, which is absent{hint}; "
            "add it, or map it with --features FEATURE=COLUMN"
        )
