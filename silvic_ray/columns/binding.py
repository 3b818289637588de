"""Decide, once per job, which column feeds each feature and what its categories mean."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from silvic_ray.columns.cells import CellParser
from silvic_ray.columns.kinds import ValueKind, kind_of, pandas_categories
from silvic_ray.columns.levels import LevelIndex
from silvic_ray.columns.matching import NameMatcher, saved_name
from silvic_ray.columns.offsets import Offset
from silvic_ray.columns.pairing import level_kinds, pair_levels
from silvic_ray.columns.times import is_moment, unit_shown_by
from silvic_ray.columns.vectors import is_vector
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Feature, Forest, InputRules, Level
from silvic_ray.model.inputs import OtherColumns
from silvic_ray.model.pipeline.derivation import Pipeline
from silvic_ray.sources.base import ColumnTypeError
from silvic_ray.sources.names import find_column

ColumnNames = Sequence[str] | Mapping[str, str]
"""One of: a list of every feature's column, in model order; a list of the one column that holds all
the features; a mapping from some features to their columns."""


def _kinds(feature: Feature) -> set[ValueKind]:
    if feature.takes:
        return {"number", "text", "other"} if feature.takes == "any" else {"number", "text"}
    return level_kinds(feature.levels) if feature.levels else {"number"}


@dataclass(frozen=True)
class Binding:
    """The model's inputs, each renamed after the column that feeds it, and given its levels."""

    features: tuple[Feature, ...]
    used: tuple[int, ...]
    """The indexes of the features that are read. The others must still have a column."""
    rules: InputRules
    given: frozenset[str]
    """The column names that came from the user (`--features`), and not from the model."""
    named: bool
    """False if the model was trained without feature names, and has made-up names such as f0."""
    spellings: tuple[str, ...] = ()
    """Each feature's column name as the table spells it, or empty before `bind`. If `vector` is
    set, it holds the features' own names instead."""
    vector: str | None = None
    """The column that holds all the features, if one does. The features are then not renamed."""
    offset: Offset | None = None
    is_derived: bool = False
    """Whether the trees test other features, which are derived from these."""

    @property
    def others(self) -> OtherColumns:
        return OtherColumns(self.vector, self.offset.name if self.offset else None)

    @cached_property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def strict_features(self) -> list[int]:
        """The used features that refuse an unseen category, or a missing category or timestamp."""
        rules = self.rules
        features = {index: self.features[index] for index in self.used}
        return [
            index
            for index, feature in features.items()
            if feature.time_unit
            or (rules.refuses_unseen and feature.levels is not None)
            or (rules.refuses_missing_category and feature.categorical)
        ]

    @cached_property
    def kinds(self) -> list[set[ValueKind]]:
        """For each feature, the kinds of value that its column may hold."""
        return list(map(_kinds, self.features))

    @cached_property
    def level_indexes(self) -> list[LevelIndex | None]:
        return [None if f.levels is None else LevelIndex(f.levels) for f in self.features]

    @cached_property
    def level_keys(self) -> list[str]:
        """A key for each feature. Equal keys mean equal category codes, even across models."""
        return [repr((f.name, f.levels, f.null_is_level)) for f in self.features]

    @cached_property
    def cell_parsers(self) -> list[CellParser]:
        return [CellParser(feature) for feature in self.features]

    @cached_property
    def _matcher(self) -> NameMatcher:
        return NameMatcher(self.names, self.given, self.named, self.rules)

    def find(self, names: Sequence[str]) -> list[int]:
        """Each feature's position among a table's column names."""
        if self.vector:
            return [names.index(find_column(self.vector, names, "--features"))] * len(self.features)
        return self._matcher.find(names)

    def locate(self, schema: pa.Schema, declared: Collection[str] | None = None) -> list[int]:
        """Like `find`, and check that each column that is read has a type that fits.

        `declared` names the columns that have pandas' category type. By default they are read from
        the schema's pandas metadata.
        """
        names, types = schema.names, schema.types
        positions = self.find(names)
        if self.vector:
            self._check_vector(types[positions[0]])
            return positions
        declared = pandas_categories(schema) if declared is None else declared
        for index in self.used:
            name, data_type = names[positions[index]], types[positions[index]]
            feature, wanted = self.features[index], self.kinds[index]
            value_kind = kind_of(data_type)
            if feature.time_unit and is_moment(data_type):
                continue
            if feature.takes == "hashed" and not _can_be_hashed(data_type):
                raise ColumnTypeError(
                    f"column {name!r} is {data_type}, but a category of CatBoost's is a text or "
                    "an integer; give it the type that it had in training",
                    column=name,
                )
            # The library would score a column of text or pandas categories by its category codes.
            # If the model stores no levels for the feature, we cannot work those codes out.
            if (
                feature.categorical
                and feature.is_number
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

    def _check_vector(self, data_type: pa.DataType) -> None:
        if not is_vector(data_type):
            # A CSV's columns have the null type, as do columns that hold no value.
            found = "text or empty" if pa.types.is_null(data_type) else data_type
            raise ColumnTypeError(
                f"--features lists 1 column, but the model has {len(self.features)} features, and "
                f"{self.vector!r} is {found}, not a list of numbers or a vector of Spark's",
                column=self.vector,
            )
        for index in self.used:
            if "number" not in self.kinds[index] or self.features[index].takes == "hashed":
                name = self.features[index].name
                raise InputError(f"feature {name!r} needs text, so give it a column of its own")


def _can_be_hashed(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        return _can_be_hashed(data_type.value_type)
    return not (pa.types.is_floating(data_type) or getattr(data_type, "scale", 0))


def name_columns(
    forest: Forest, columns: ColumnNames | None = None, offset: str | None = None
) -> Binding:
    """A binding made from names alone. `bind` adds what depends on the columns' types."""
    inputs = forest.inputs
    binding = Binding(
        inputs.features,
        inputs.used,
        inputs.rules,
        given=frozenset(),
        named=inputs.named,
        offset=Offset.of(forest, offset) if offset else None,
        is_derived=inputs.derivation is not None,
    )
    names = [feature.name for feature in inputs.features]
    columns = [columns] if isinstance(columns, str) else columns
    given: Collection[str] = ()
    if isinstance(columns, Mapping):
        saved = {saved_name(name, inputs.rules): column for name, column in columns.items()}
        if unknown := sorted(set(saved) - set(names)):
            raise InputError(f"the model has no feature {unknown[0]!r}; see `silvic-ray inspect`")
        names = [saved.get(name, name) for name in names]
        given = saved.values()
    elif columns is not None:
        if len(columns) == 1 and len(names) > 1:
            return _in_one_column(binding, columns[0])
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
    features = tuple(replace(f, name=name) for f, name in zip(inputs.features, names))
    return replace(binding, features=features, given=frozenset(given))


def _in_one_column(binding: Binding, column: str) -> Binding:
    """Bind all the features to one column of vectors.

    Each vector is read as the training library reads a row of an array.
    """
    features = binding.features
    if binding.rules.arrays_hold_codes and not binding.is_derived:
        features = tuple(replace(feature, levels=None) for feature in features)
    spellings = tuple(feature.name for feature in features)
    return replace(binding, features=features, vector=column, spellings=spellings)


def _fitted_to(forest: Forest, index: int, feature: Feature, data_type: pa.DataType) -> Feature:
    """The feature, with `categorical` or `time_unit` set if its column's type decides them."""
    if feature.takes == "any":
        return replace(feature, categorical=kind_of(data_type) == "text")
    # A pipeline's steps convert dates and timestamps in their own way, so the thresholds do not
    # show which unit of time was used.
    if isinstance(forest.inputs.derivation, Pipeline):
        return feature
    if is_moment(data_type) and feature.is_number and not feature.categorical:
        return replace(feature, time_unit=unit_shown_by(forest.input_thresholds[index]))
    return feature


def bind(
    forest: Forest,
    schema: pa.Schema,
    columns: ColumnNames | None = None,
    categories: Sequence[str] | None = None,
    declared: Collection[str] | None = None,
    offset: str | None = None,
) -> Binding:
    """Bind a forest to tables like `schema`.

    `categories` is the user's list of the columns that have levels. `declared` is as in `locate`.
    """
    declared = pandas_categories(schema) if declared is None else declared
    binding = name_columns(forest, columns, offset)
    fields = [schema.field(position) for position in binding.find(schema.names)]
    if len(fields) == 1 and is_vector(fields[0].type) and binding.features[0].takes != "any":
        binding = _in_one_column(binding, binding.features[0].name)
    if binding.vector:
        binding.locate(schema)
        return binding
    levels = _levels_by_feature(forest, binding, fields, categories, declared)
    features = tuple(
        replace(feature, levels=levels[index])
        if index in levels
        else _fitted_to(forest, index, feature, fields[index].type)
        for index, feature in enumerate(binding.features)
    )
    binding = replace(binding, features=features, spellings=tuple(field.name for field in fields))
    binding.locate(schema, declared)
    return binding


def _levels_by_feature(
    forest: Forest,
    binding: Binding,
    fields: Sequence[pa.Field],
    categories: Sequence[str] | None,
    declared: Collection[str],
) -> dict[int, tuple[Level, ...]]:
    """The model's unnamed level lists, by the index of the feature that each belongs to.

    `categories` names those features. If it is None, they are deduced.
    """
    lists = forest.unpaired_levels
    if not lists:
        if categories:
            raise InputError("the model stores no unnamed category lists; leave --categories out")
        return {}
    if categories is None:
        marked = [index for index, field in enumerate(fields) if field.name in declared]
        return pair_levels(forest, [kind_of(field.type) for field in fields], marked)
    chosen = [
        index
        for index, field in enumerate(fields)
        if {field.name, forest.features[index].name, binding.names[index]} & set(categories)
    ]
    if not len(chosen) == len(categories) == len(lists):
        raise InputError(
            f"--categories must name {len(lists)} of the model's features, one for each stored "
            f"category list, but {len(chosen)} of {list(categories)} are features"
        )
    return dict(zip(chosen, lists))
