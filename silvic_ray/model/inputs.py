"""What a model reads from a table. For most models, that is the features that the trees test."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from silvic_ray.model.features import Feature, InputRules, Level


class Derivation(Protocol):
    """How the trees' features are computed from the inputs: a `Pipeline` or `TargetStatistics`."""

    @property
    def digest(self) -> str:
        """Identifies it, for the model's fingerprint."""

    @property
    def sources(self) -> tuple[tuple[int, ...], ...]:
        """For each feature of the trees, the inputs that its contribution is divided among."""

    @property
    def players(self) -> NDArray[np.int32]:
        """For each feature of the trees, the feature that SHAP counts it as: usually itself."""

    @property
    def mixtures(self) -> tuple[tuple[int, ...], ...]:
        """Groups of inputs that one feature mixes, with no rule for dividing its contribution."""

    @property
    def values_held(self) -> int:
        """About how many 4-byte numbers are in memory for each row while features are derived."""

    def undo(self, feature: int, values: NDArray[np.float64]) -> NDArray[np.float64] | None:
        """Convert a feature's values back to the units of its input.

        None unless the feature is one input, unchanged or rescaled.
        """


@dataclass(frozen=True, eq=False)
class Inputs:
    """The features that a table must supply.

    `rules`, `named` and `unpaired_levels` are as in `Forest`.
    """

    features: tuple[Feature, ...]
    used: tuple[int, ...]
    """The indexes of the features whose values are read. The others must still have a column."""
    rules: InputRules
    named: bool
    unpaired_levels: tuple[tuple[Level, ...], ...] = ()
    derivation: Derivation | None = None

    @cached_property
    def sources(self) -> tuple[tuple[int, ...], ...]:
        if self.derivation:
            return self.derivation.sources
        return tuple((index,) for index in range(len(self.features)))


class OtherColumns(NamedTuple):
    """The names of a job's vector column and offset column, if it has them."""

    vector: str | None = None
    """A column of lists or of Spark's vectors, which holds every input."""
    offset: str | None = None


class Shares:
    """Gives each derived feature's contribution to its inputs, in equal parts."""

    def __init__(self, inputs: Inputs, players: NDArray[Any]) -> None:
        """`players` are the derived features that can have a contribution."""
        sources = [inputs.sources[player] for player in players.tolist()]
        # The bias is the last item of both `derived` and the result in `__call__`. So it is treated
        # as one more player, whose whole contribution goes to one more input.
        input_counts = np.array([*map(len, sources), 1])
        # A share goes from an origin (a player) to a target (an input). The shares are sorted by
        # target, so that `reduceat` can add up those of each input.
        origins = np.repeat(np.append(players, -1), input_counts)
        targets = np.array([*chain.from_iterable(sources), len(inputs.features)])
        order = np.argsort(targets, kind="stable")
        self._origins = origins[order]
        self._divisors = np.repeat(input_counts, input_counts)[order].astype(np.float64)
        self._targets, self._starts = np.unique(targets[order], return_index=True)

    def __call__(self, derived: NDArray[Any]) -> NDArray[Any]:
        """From shape (..., derived features + 1) to (..., inputs + 1), in the same type."""
        result = np.zeros((*derived.shape[:-1], self._targets[-1] + 1), derived.dtype)
        shares = derived.take(self._origins, axis=-1) / self._divisors
        result[..., self._targets] = np.add.reduceat(shares, self._starts, axis=-1)
        return result
