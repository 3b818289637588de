"""The outputs by name. A new one is a class that is a `base.Output`, and a line in `OUTPUTS`."""

from collections.abc import Callable, Sequence

from silvic_ray.devices.base import Quantity
from silvic_ray.errors import InputError
from silvic_ray.model import precision
from silvic_ray.model.forest import Forest
from silvic_ray.model.links import UNKNOWN
from silvic_ray.scoring.outputs.base import Output
from silvic_ray.scoring.outputs.classes import Class
from silvic_ray.scoring.outputs.contributions import Contributions
from silvic_ray.scoring.outputs.leaves import Leaves
from silvic_ray.scoring.outputs.reasons import Reasons
from silvic_ray.scoring.outputs.scores import RawScore, Score
from silvic_ray.spec import Scoring

__all__ = [
    "OUTPUTS",
    "Output",
    "check_names",
    "column_names",
    "device_needs",
    "exact_needs",
    "extras_for",
    "make_outputs",
    "reasons_among",
    "require_link",
    "values_out",
    "with_columns",
]

OUTPUTS: dict[str, Callable[[Forest, Scoring], Output]] = {
    Score.name: Score.of,
    RawScore.name: RawScore.of,
    Class.name: Class.of,
    Reasons.name: Reasons.of,
    Contributions.name: Contributions.of,
    Leaves.name: Leaves.of,
}
"""Each makes its output for a model, or raises InputError if the model has no such thing."""

_SHAP_EXTRAS = (*precision.EXTRAS, "split_covers", "leaf_covers")
_EXTRAS = {
    Reasons.name: _SHAP_EXTRAS,
    Contributions.name: _SHAP_EXTRAS,
    Leaves.name: ("leaf_numbers",),
}
# Reasons take little memory but much time. Counting them as this many values a row makes batches
# small enough to finish in seconds.
_VALUES_FOR_REASONS = 64
# Intermediate values are held while features are derived. This is how many of those values take
# as much memory as one value of an output.
_DERIVED_IN_A_VALUE = 4


def check_names(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in OUTPUTS]:
        raise InputError(
            f"option `outputs`: there is no output {unknown[0]!r}; choose from {', '.join(OUTPUTS)}"
        )


def make_outputs(forest: Forest, options: Scoring) -> tuple[Output, ...]:
    check_names(options.outputs)
    if Score.name in options.outputs or options.reasons_beyond is not None:
        require_link(forest)
    outputs = tuple(OUTPUTS[name](forest, options) for name in options.outputs)
    if twice := set(options.keep) & set(column_names(outputs)):
        raise InputError(f"the output would have two columns named {min(twice)!r}; drop one")
    return outputs


def require_link(forest: Forest) -> None:
    if forest.link.function == UNKNOWN:
        raise InputError(
            f"the link of the objective {forest.objective!r} is not known, so the model has no "
            "`score`; ask for `raw_score`, and apply the link yourself"
        )


def with_columns(outputs: Sequence[Output], columns: Sequence[str]) -> tuple[Output, ...]:
    """The outputs, with reasons that name each feature by its column in the input."""
    return tuple(o.with_columns(columns) if isinstance(o, Reasons) else o for o in outputs)


def reasons_among(outputs: Sequence[Output]) -> Reasons | None:
    return next((output for output in outputs if isinstance(output, Reasons)), None)


def extras_for(forest: Forest, options: Scoring) -> set[str]:
    """The forest's extras that the outputs read."""
    extras = {extra for name in options.outputs for extra in _EXTRAS.get(name, ())}
    is_exact = options.precision == "library" or precision.is_float64(forest, options.precision)
    return extras.union(precision.EXTRAS) if is_exact else extras


def values_out(forest: Forest, outputs: Sequence[Output]) -> int:
    """About how many values are held for each row of a batch."""
    reasons = reasons_among(outputs)
    widths = {
        Reasons.name: max(_VALUES_FOR_REASONS, reasons.count if reasons else 0),
        Contributions.name: forest.output_count * (len(forest.inputs.features) + 1),
        Leaves.name: forest.tree_count,
    }
    derivation = forest.inputs.derivation
    derived = derivation.values_held // _DERIVED_IN_A_VALUE if derivation else 0
    return max(forest.output_count, derived, sum(widths.get(output.name, 0) for output in outputs))


def device_needs(
    forest: Forest, outputs: Sequence[Output], offset: str | None
) -> frozenset[Quantity]:
    """The quantities that a device should compute for these outputs.

    Linear trees, and offsets that replace the base, also need leaves: the host may have to add up
    their raw scores from the leaves that an accelerator finds.
    """
    needs = frozenset(output.needs for output in outputs)
    return (
        needs | {"leaves"} if forest.linear or (offset and forest.offset_replaces_base) else needs
    )


def exact_needs(outputs: Sequence[Output]) -> set[Quantity]:
    """The quantities that are computed for every row, and compared bit for bit.

    An output that needs contributions counts here as needing raw scores instead.
    """
    return {"raw_scores" if o.needs == "contributions" else o.needs for o in outputs}


def column_names(outputs: Sequence[Output]) -> list[str]:
    return [field.name for output in outputs for field in output.fields]
