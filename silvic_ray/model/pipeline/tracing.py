"""Follow each input through a pipeline's fitted steps, without running them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from silvic_ray.errors import ModelError
from silvic_ray.model.features import Level, python_levels
from silvic_ray.model.pipeline.strands import Change, Strand, StrandState, opaque

_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
# These name each output after one input, with a suffix.
_EXPANDERS = ("KBinsDiscretizer", "SplineTransformer")


def sklearn_name(step: Any) -> str | None:
    """The name of the step's class if it is scikit-learn's own, or else None.

    A user's subclass gives None, because it may behave in any way.
    """
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else None


def flattened(steps: Sequence[Any]) -> list[Any]:
    """The steps that do something, with each inner pipeline replaced by its own steps."""
    flat = []
    for step in steps:
        if sklearn_name(step) == "Pipeline":
            flat += flattened([inner for _, inner in step.steps])
        elif not (step is None or isinstance(step, str) or _is_identity(step)):
            flat.append(step)
    return flat


def _is_identity(step: Any) -> bool:
    return sklearn_name(step) == "FunctionTransformer" and step.func is None and not step.validate


def branches(step: Any) -> Iterator[tuple[str, Any, list[int]]]:
    """A ColumnTransformer's transformers that are not dropped: name, step, input positions."""
    for name, transformer, _ in step.transformers_:
        positions = list(step._transformer_to_input_indices[name])
        if positions and not (isinstance(transformer, str) and transformer == "drop"):
            yield name, transformer, positions


class Tracer:
    """Follows strands through steps, and records what the steps need of each input.

    That record accumulates over all calls to `trace`.
    """

    def __init__(self) -> None:
        self.levels: defaultdict[int, dict[Level, None]] = defaultdict(dict)
        """For each input that reaches an encoder, its levels: an ordered set, as a dict's keys."""
        self.null_is_none: set[int] = set()
        """The inputs whose missing values were None in training, and not NaN."""
        self.unknown: set[int] = set()
        """The inputs that reach an unknown step with no step before it but imputers."""
        self.read_by_user_code: set[int] = set()
        """The inputs in `unknown` whose unknown step is the user's own code."""

    def trace(self, steps: Sequence[Any], strands: list[Strand], width: int) -> list[Strand]:
        """The strands after these steps. `width` is how many columns the last step gives."""
        for step in flattened(steps):
            strands = self._through(step, _as_many(strands, getattr(step, "n_features_in_", None)))
        return _as_many(strands, width)

    def encoded(self, strand: Strand, levels: Sequence[Level], has_none: bool) -> Strand:
        """The strand after a step that looks it up among these levels."""
        if strand.state in ("scaled", "opaque"):
            return opaque([strand])
        known = self.levels[strand.sources[0]]  # This also records that the input is encoded.
        if strand.state == "raw":
            known |= dict.fromkeys(levels)
            if has_none:
                self.null_is_none.update(strand.sources)
        return Strand(strand.sources, "encoded", strand.changes)

    def _through(self, step: Any, strands: list[Strand]) -> list[Strand]:
        name = sklearn_name(step)
        if name == "ColumnTransformer":
            return self._column_transformer(step, strands)
        if name in _ENCODERS:
            return self._encoder(step, strands)
        if name == "SimpleImputer" and _is_null(step.missing_values):
            return self._imputer(step, strands)
        if changes_of := _SCALERS.get(name):
            return [
                _changed(strand, changes_of(step, i), "scaled") for i, strand in enumerate(strands)
            ]
        return self._unknown(step, strands)

    def _column_transformer(self, step: Any, strands: list[Strand]) -> list[Strand]:
        result = []
        for name, transformer, positions in branches(step):
            place = step.output_indices_[name]
            inputs = [strands[position] for position in positions]
            outputs = self.trace([transformer], inputs, width=place.stop - place.start)
            is_weighted = name in (step.transformer_weights or ())
            result += [opaque([strand]) for strand in outputs] if is_weighted else outputs
        return result

    def _encoder(self, step: Any, strands: list[Strand]) -> list[Strand]:
        # How many columns each strand becomes.
        widths = [len(step.get_feature_names_out()) // len(strands)] * len(strands)
        if sklearn_name(step) == "OneHotEncoder":
            widths = step._n_features_outs
        result = []
        for strand, categories, width in zip(strands, step.categories_, widths):
            labels = [label for label in categories if not _is_nan(label)]
            has_nan = len(labels) < len(categories)
            has_none = any(label is None for label in labels)
            if has_none and has_nan:
                raise ModelError(
                    "an encoder's categories include both None and NaN, which a table cannot "
                    "tell apart; train with one of them"
                )
            try:
                levels = python_levels((label for label in labels if label is not None), "")
                result += [self.encoded(strand, levels, has_none)] * width
            except ModelError:  # Categories of other types, such as dates.
                result += self._unknown(None, [strand]) * width
        return result

    def _imputer(self, step: Any, strands: list[Strand]) -> list[Strand]:
        if step.missing_values is None:
            self.null_is_none.update(_raw_inputs(strands))
        result = []
        for strand, fill in zip(strands, step.statistics_):
            if step.keep_empty_features or not _is_nan(fill):
                # A fill value such as a text or a date means a column of categories. Such a
                # strand's `changes` are never read, so NaN can stand in for the value.
                is_number = isinstance(fill, Real | np.bool_)
                number = np.array(fill, step._fill_dtype) if is_number else np.nan
                result.append(_changed(strand, [Change("fill", float(number))], strand.state))
        if step.add_indicator:
            for position in step.indicator_.features_:
                result.append(_changed(strands[position], [Change("is_missing")], "flag"))
        return result

    def _unknown(self, step: Any, strands: list[Strand]) -> list[Strand]:
        """Trace a step that we do not know. All its output strands are opaque.

        An output with the name of an input is taken to come from that input alone. Any other output
        may come from all the inputs.
        """
        self.unknown.update(_raw_inputs(strands))
        if sklearn_name(step) == "FunctionTransformer" and isinstance(step.func, np.ufunc):
            return [opaque([strand]) for strand in strands]
        if sklearn_name(step) in (None, "FunctionTransformer"):
            self.read_by_user_code.update(_raw_inputs(strands))
        # A user's step may fail in any way when it is asked for names.
        with suppress(Exception):
            names = getattr(step, "feature_names_in_", [f"x{i}" for i in range(len(strands))])
            by_name = dict(zip(names, strands))
            outputs = [str(name) for name in step.get_feature_names_out()]
            if sklearn_name(step) in _EXPANDERS:
                outputs = [_input_name(name, by_name) for name in outputs]
            from_all = opaque(strands)
            return [opaque([by_name[name]]) if name in by_name else from_all for name in outputs]
        return [opaque(strands)]


def _raw_inputs(strands: list[Strand]) -> list[int]:
    return [strand.sources[0] for strand in strands if strand.state == "raw"]


def _input_name(output: str, inputs: Collection[str]) -> str:
    """The input that an output is named after: "age" for "age_sp_3". Empty if there is none."""
    name = output.rpartition("_")[0]
    while name and name not in inputs:
        name = name.rpartition("_")[0]
    return name


def _as_many(strands: list[Strand], count: int | None) -> list[Strand]:
    """`count` opaque strands if `count` is given and is not `len(strands)`. Otherwise `strands`.

    The counts can differ after an unknown step of unknown width, which is traced as one strand.
    """
    if count is None or count == len(strands):
        return strands
    return [opaque(strands)] * count


def _is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def _is_null(value: Any) -> bool:
    return value is None or _is_nan(value)


def _changed(strand: Strand, changes: Sequence[Change], state: StrandState) -> Strand:
    """The strand after one more step. Only a raw or scaled strand takes on the new `state`."""
    if strand.state not in ("raw", "scaled"):
        state = strand.state
    return Strand(strand.sources, state, (*strand.changes, tuple(changes)))


def _shift_and_divide(center: Any, scale: Any, column: int) -> list[Change]:
    changes = []
    if center is not None:
        changes.append(Change("add", -float(center[column])))
    if scale is not None:
        changes.append(Change("divide", float(scale[column])))
    return changes


def _clipped(step: Any, low: float, high: float) -> list[Change]:
    is_clipped = getattr(step, "clip", False)
    return [Change("at_least", low), Change("at_most", high)] if is_clipped else []


# What each scaler `s` does to its column `i`.
_SCALERS: dict[str | None, Callable[[Any, int], list[Change]]] = {
    "StandardScaler": lambda s, i: _shift_and_divide(s.mean_ if s.with_mean else None, s.scale_, i),
    "RobustScaler": lambda s, i: _shift_and_divide(s.center_, s.scale_, i),
    "MaxAbsScaler": lambda s, i: _shift_and_divide(None, s.scale_, i) + _clipped(s, -1, 1),
    "MinMaxScaler": lambda s, i: [
        Change("multiply", float(s.scale_[i])),
        Change("add", float(s.min_[i])),
        *_clipped(s, *s.feature_range),
    ],
}
