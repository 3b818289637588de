"""Decide, once per job, which column feeds each feature and what its categories mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property

import pyarrow as pa

from silvic_ray.columns.cells import CellParser
from silvic_ray.columns.kinds import ValueKind, kind_of, pandas_categories
from silvic_ray.columns.levels import LevelIndex
from silvic_ray.columns.pairing import level_kinds, pair_levels
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Feature, Forest, InputRules
from silvic_ray.sources.base import ColumnTypeError
from silvic_ray.sources.names import fold

ColumnNames = Sequence[str] | Mapping[str, str]
"""A list of every feature's column in model order, or a mapping from some features to columns."""


def _saved_name(name: str, rules: InputRules) -> str:
    return name.replace(" ", "_") if rules.names_lose_spaces else name


@dataclass(frozen=True)
class Binding:
    """The model's features, each renamed after the column that feeds it, and given its levels."""

    features: tuple[Feature, ...]
    used: tuple[int, ...]
    """The features that some split reads. The others must be present, but are never read."""
    rules: InputRules
    given: frozenset[str]
    """The column names that came from the user (`--features`), and not from the model."""
    named: bool
    """False if the model was trained without feature names, so that it has ones such as f0."""
    spellings: tuple[str, ...] = ()
    """Each feature's column as the bound table spells it. Empty until `bind`."""

    @cached_property
    def kinds(self) -> list[set[ValueKind]]:
        """For each feature, what its column may hold: numbers, text or either."""
        return [level_kinds(f.levels) if f.levels else {"number"} for f in self.features]

    @cached_property
    def level_indexes(self) -> list[LevelIndex | None]:
        return [None if f.levels is None else LevelIndex(f.levels) for f in self.features]

    @cached_property
    def cell_parsers(self) -> list[CellParser]:
        return [CellParser(feature) for feature in self.features]

    def find(self, names: Sequence[str]) -> list[int]:
        """Each feature's position among a table's column names."""
        as_written, as_saved = defaultdict(list), defaultdict(list)
        for position, name in enumerate(names):
            as_written[name].append(position)
            as_saved[_saved_name(name, self.rules)].append(position)
        found = [(as_written if f.name in self.given else as_saved)[f.name] for f in self.features]
        if not all(found):
            found = self._find_alike(found, names)
        absent = [feature.name for feature, places in zip(self.features, found) if not places]
        if absent:
            raise InputError(self._absence(absent, names))
        for feature, places in zip(self.features, found):
            if len(places) > 1:
                raise InputError(
                    f"the columns {[names[p] for p in places]} all match the feature "
                    f"{feature.name!r}; drop all but one, or choose with --features FEATURE=COLUMN"
                )
        if not self.named and not self.given:
            self._refuse_lookalikes(names)
        return [places[0] for places in found]

    def _find_alike(self, found: list[list[int]], names: Sequence[str]) -> list[list[int]]:
        """Match each feature that has no column to unused ones that differ in case or spacing."""
        taken = {position for places in found for position in places}
        spare = defaultdict(list)
        for position, name in enumerate(names):
            if position not in taken:
                spare[fold(name)].append(position)
        # Made-up names such as f0 say too little to be matched loosely.
        seekers = {
            index: fold(feature.name)
            for index, feature in enumerate(self.features)
            if not found[index] and (self.named or feature.name in self.given)
        }
        rivals = Counter(seekers.values())
        alike = {index: spare[name] for index, name in seekers.items() if rivals[name] == 1}
        return [alike.get(index, places) for index, places in enumerate(found)]

    def locate(self, schema: pa.Schema, declared: Collection[str] | None = None) -> list[int]:
        """Like `find`, and check that each column that is read has a type that fits.

        `declared` names the columns that have pandas' category type. By default they are read from
        the schema's pandas metadata.
        """
        names, types = schema.names, schema.types
        positions = self.find(names)
        declared = pandas_categories(schema) if declared is None else declared
        for index in self.used:
            name, data_type = names[positions[index]], types[positions[index]]
            feature, wanted = self.features[index], self.kinds[index]
            value_kind = kind_of(data_type)
            # The library would score such a column by pandas' category codes. The model stores no
            # levels for it, so we cannot work those codes out from its values.
            if (
                feature.categorical
                and feature.levels is None
                and (value_kind == "text" or (name in declared and value_kind != "unknown"))
            ):
                raise ColumnTypeError(
                    f"column {name!r} holds categories, but the model stores none for it, so it "
                    "needs a number: the code used in training, counted from 0 (R's factors count "
                    "from 1); give those as plain integers, or list the categories in `levels`",
                    column=name,
                )
            if value_kind != "unknown" and value_kind not in wanted:
                remedy = "give it the type that it had in training"
                if pa.types.is_temporal(data_type):
                    remedy = "it records no unit of time, so convert the column as training did"
                raise ColumnTypeError(
                    f"column {name!r} is {data_type}, but the model "
                    f"needs {'text' if 'text' in wanted else 'a number'}; {remedy}",
                    column=name,
                )
        return positions

    def _refuse_lookalikes(self, names: Sequence[str]) -> None:
        """Refuse if the model's names are made up (f0, f1) and the table has more like them."""
        own = {feature.name for feature in self.features}
        pattern = re.escape(self.features[0].name.removesuffix("0")) + r"\d+"
        for name in names:
            if name not in own and re.fullmatch(pattern, name):
                raise InputError(
                    f"the model's features have no names, and the column {name!r} could be one "
                    f"of them; list all {len(own)} columns in model order with --features"
                )

    def _absence(self, absent: list[str], names: Sequence[str]) -> str:
        more = f" and {len(absent) - 8} more" if len(absent) > 8 else ""
        listed = ", ".join(map(repr, absent[:8])) + more
        if not self.named and absent[0] not in self.given:
            return (
                f"the model's features have no names, and there is no column {listed}; "
                f"list all {len(self.features)} columns in model order with --features"
            )
        spare = {name.lower(): name for name in set(names) - {f.name for f in self.features}}
        close = get_close_matches(absent[0].lower(), sorted(spare), n=1)
        hint = f" (is {spare[close[0]]!r} meant?)" if close else ""
        return (
            f"the model needs the column {listed}, which is absent{hint}; "
            "add it, or map it with --features FEATURE=COLUMN"
        )


def name_columns(forest: Forest, columns: ColumnNames | None = None) -> Binding:
    """A binding with its columns' names. It lacks the levels in `forest.unpaired_levels`."""
    names = [feature.name for feature in forest.features]
    given: Collection[str] = ()
    if isinstance(columns, Mapping):
        saved = {_saved_name(name, forest.rules): column for name, column in columns.items()}
        if unknown := sorted(set(saved) - set(names)):
            raise InputError(f"the model has no feature {unknown[0]!r}; see `silvic-ray inspect`")
        names, given = [saved.get(name, name) for name in names], saved.values()
    elif columns is not None:
        if len(columns) != len(names):
            raise InputError(
                f"--features lists {len(columns)} columns, but the model has {len(names)} features"
            )
        names, given = list(columns), columns
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"the column {twice[0]!r} would feed more than one feature; "
            "give each feature a column of its own with --features"
        )
    features = tuple(replace(f, name=name) for f, name in zip(forest.features, names))
    used = tuple(forest.used_features.tolist())
    return Binding(features, used, forest.rules, frozenset(given), forest.named)


def bind(
    forest: Forest,
    schema: pa.Schema,
    columns: ColumnNames | None = None,
    categories: Sequence[str] | None = None,
    declared: Collection[str] | None = None,
) -> Binding:
    """Bind a forest to tables like `schema`.

    `categories` is the user's list of the columns that have levels. `declared` is as in `locate`.
    """
    declared = pandas_categories(schema) if declared is None else declared
    binding = name_columns(forest, columns)
    positions, lists = binding.find(schema.names), forest.unpaired_levels
    fields = [schema.field(position) for position in positions]
    if categories and not lists:
        raise InputError("the model stores no unnamed category lists; leave --categories out")
    if categories is not None:
        chosen = [
            index
            for index, field in enumerate(fields)
            if {field.name, forest.features[index].name, binding.features[index].name}
            & set(categories)
        ]
        if not len(chosen) == len(categories) == len(lists):
            raise InputError(
                f"--categories must name {len(lists)} of the model's features, one for each stored "
                f"category list, but {len(chosen)} of {list(categories)} are features"
            )
        pairing = dict(zip(chosen, lists))
    elif lists:
        marked = [index for index, field in enumerate(fields) if field.name in declared]
        pairing = pair_levels(forest, [kind_of(field.type) for field in fields], marked)
    else:
        pairing = {}
    features = [
        replace(f, levels=pairing[i]) if i in pairing else f for i, f in enumerate(binding.features)
    ]
    binding = replace(binding, features=tuple(features), spellings=tuple(f.name for f in fields))
    binding.locate(schema, declared)
    return binding
