"""The outputs by name. A new one is a class that is a `base.Output`, and a line in `OUTPUTS`."""

from collections.abc import Callable, Sequence

from silvic_ray.devices.base import Quantity
from silvic_ray.errors import InputError
from silvic_ray.model.forest import Forest
from silvic_ray.scoring.outputs.base import Output
from silvic_ray.scoring.outputs.classes import Class
from silvic_ray.scoring.outputs.scores import RawScore, Score
from silvic_ray.spec import Scoring

__all__ = ["OUTPUTS", "Output", "check_names", "column_names", "exact_needs", "make_outputs"]

OUTPUTS: dict[str, Callable[[Forest, Scoring], Output]] = {
    Score.name: Score.of,
    RawScore.name: RawScore.of,
    Class.name: Class.of,
}
"""Each makes its output for a model, or raises InputError if the model has no such thing."""


def check_names(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in OUTPUTS]:
        raise InputError(
            f"option `outputs`: there is no output {unknown[0]!r}; choose from {', '.join(OUTPUTS)}"
        )


def make_outputs(forest: Forest, options: Scoring) -> tuple[Output, ...]:
    check_names(options.outputs)
    return tuple(OUTPUTS[name](forest, options) for name in options.outputs)


def exact_needs(outputs: Sequence[Output]) -> set[Quantity]:
    """What is computed for every row, and compared bit for bit. Contributions need raw scores."""
    return {"raw_scores" if o.needs == "contributions" else o.needs for o in outputs}


def column_names(outputs: Sequence[Output]) -> list[str]:
    return [field.name for output in outputs for field in output.fields]
