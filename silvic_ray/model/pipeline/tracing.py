"""Follow each input through a pipeline's fitted steps, without running them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from silvic_ray.errors import ModelError
from silvic_ray.model.features import Level, python_levels
from silvic_ray.model.pipeline.lanes import Change, Lane, LaneState, opaque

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
    """Follows lanes through steps, and records what the steps need of each input.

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

    def trace(self, steps: Sequence[Any], lanes: list[Lane], width: int) -> list[Lane]:
        """The lanes after these steps. `width` is how many columns the last step gives."""
        for step in flattened(steps):
            lanes = self._through(step, _as_many(lanes, getattr(step, "n_features_in_", None)))
        return _as_many(lanes, width)

    def encoded(self, lane: Lane, levels: Sequence[Level], has_none: bool) -> Lane:
        """The lane after a step that looks it up among these levels."""
        if lane.state in ("scaled", "opaque"):
            return opaque([lane])
        known = self.levels[lane.sources[0]]  # This also records that the input is encoded.
        if lane.state == "raw":
            known |= dict.fromkeys(levels)
            if has_none:
                self.null_is_none.update(lane.sources)
        return Lane(lane.sources, "encoded", lane.changes)

    def _through(self, step: Any, lanes: list[Lane]) -> list[Lane]:
        name = sklearn_name(step)
        if name == "ColumnTransformer":
            return self._column_transformer(step, lanes)
        if name in _ENCODERS:
            return self._encoder(step, lanes)
        if name == "SimpleImputer" and _is_null(step.missing_values):
            return self._imputer(step, lanes)
        if changes_of := _SCALERS.get(name):
            return [_changed(lane, changes_of(step, i), "scaled") for i, lane in enumerate(lanes)]
        return self._unknown(step, lanes)

    def _column_transformer(self, step: Any, lanes: list[Lane]) -> list[Lane]:
        result = []
        for name, transformer, positions in branches(step):
            place = step.output_indices_[name]
            inputs = [lanes[position] for position in positions]
            outputs = self.trace([transformer], inputs, width=place.stop - place.start)
            is_weighted = name in (step.transformer_weights or ())
            result += [opaque([lane]) for lane in outputs] if is_weighted else outputs
        return result

    def _encoder(self, step: Any, lanes: list[Lane]) -> list[Lane]:
        # How many columns each lane becomes.
        widths = [len(step.get_feature_names_out()) // len(lanes)] * len(lanes)
        if sklearn_name(step) == "OneHotEncoder":
            widths = step._n_features_outs
        result = []
        for lane, categories, width in zip(lanes, step.categories_, widths):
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
                result += [self.encoded(lane, levels, has_none)] * width
            except ModelError:  # Categories of other types, such as dates.
                result += self._unknown(None, [lane]) * width
        return result

    def _imputer(self, step: Any, lanes: list[Lane]) -> list[Lane]:
        if step.missing_values is None:
            self.null_is_none.update(_raw_inputs(lanes))
        result = []
        for lane, fill in zip(lanes, step.statistics_):
            if step.keep_empty_features or not _is_nan(fill):
                # A text fill value means a column of categories. Such a lane's `changes` are never
                # read, so NaN can stand in for the text.
                number = np.nan if isinstance(fill, str) else np.array(fill, step._fill_dtype)
                result.append(_changed(lane, [Change("fill", float(number))], lane.state))
        if step.add_indicator:
            for position in step.indicator_.features_:
                result.append(_changed(lanes[position], [Change("is_missing")], "flag"))
        return result

    def _unknown(self, step: Any, lanes: list[Lane]) -> list[Lane]:
        """Trace a step that we do not know. All its output lanes are opaque.

        An output with the name of an input is taken to come from that input alone. Any other output
        may come from all the inputs.
        """
        self.unknown.update(_raw_inputs(lanes))
        if sklearn_name(step) == "FunctionTransformer" and isinstance(step.func, np.ufunc):
            return [opaque([lane]) for lane in lanes]
        if sklearn_name(step) in (None, "FunctionTransformer"):
            self.read_by_user_code.update(_raw_inputs(lanes))
        # A user's step may fail in any way when it is asked for names.
        with suppress(Exception):
            names = getattr(step, "feature_names_in_", [f"x{i}" for i in range(len(lanes))])
            by_name = dict(zip(names, lanes))
            outputs = [str(name) for name in step.get_feature_names_out()]
            if sklearn_name(step) in _EXPANDERS:
                outputs = [_input_name(name, by_name) for name in outputs]
            from_all = opaque(lanes)
            return [opaque([by_name[name]]) if name in by_name else from_all for name in outputs]
        return [opaque(lanes)]


def _raw_inputs(lanes: list[Lane]) -> list[int]:
    return [lane.sources[0] for lane in lanes if lane.state == "raw"]


def _input_name(output: str, inputs: Collection[str]) -> str:
    """The input that an output is named after: "age" for "age_sp_3". Empty if there is none."""
    name = output.rpartition("_")[0]
    while name and name not in inputs:
        name = name.rpartition("_")[0]
    return name


def _as_many(lanes: list[Lane], count: int | None) -> list[Lane]:
    """`count` opaque lanes if `count` is given and is not `len(lanes)`. Otherwise `lanes`.

    The counts can differ after an unknown step of unknown width, which is traced as a single lane.
    """
    if count is None or count == len(lanes):
        return lanes
    return [opaque(lanes)] * count


def _is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def _is_null(value: Any) -> bool:
    return value is None or _is_nan(value)


def _changed(lane: Lane, changes: Sequence[Change], state: LaneState) -> Lane:
    """The lane after one more step. Only a raw or scaled lane takes on the new `state`."""
    if lane.state not in ("raw", "scaled"):
        state = lane.state
    return Lane(lane.sources, state, (*lane.changes, tuple(changes)))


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
