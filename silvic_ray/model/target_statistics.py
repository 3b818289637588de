"""The features that CatBoost derives from categories.

A category's *hash* is the low 32 bits of the CityHash64 of its text, as a signed integer. A
*projection* combines some categories and some yes-or-no tests into a 64-bit key. A *statistic*
has a number for each key that its projection met in training.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

KEY_FACTOR = 0x4906BA494954CB65
"""A key starts as 0. Each part in turn makes it `KEY_FACTOR * (key + KEY_FACTOR * part)`."""


class Part(NamedTuple):
    """One number in a key: the input's hash, or 1 or 0 for a test of the input against `value`."""

    input: int
    kind: Literal["hash", "above", "above_or_missing", "equal"]
    value: float = 0.0


class Projection(NamedTuple):
    parts: tuple[Part, ...]
    keys: NDArray[np.uint64]
    """In ascending order."""

    @property
    def hashes(self) -> NDArray[np.int64]:
        """The category hash behind each key. Only for a projection whose sole part is a hash."""
        # Such a key is `KEY_FACTOR**2 * hash`, modulo 2**64.
        inverse = np.uint64(pow(KEY_FACTOR, -2, 2**64))
        return (self.keys * inverse).view(np.int64)


class Statistic(NamedTuple):
    projection: int
    values: NDArray[np.float32]
    """One value for each of the projection's keys, then one for all keys not met in training."""


@dataclass(frozen=True, eq=False)
class TargetStatistics:
    """A `Derivation`. The trees' features are the inputs, then `one_hots`, then `statistics`."""

    input_count: int
    one_hots: tuple[Part, ...]
    projections: tuple[Projection, ...]
    statistics: tuple[Statistic, ...]
    mixtures: ClassVar[tuple[tuple[int, ...], ...]] = ()

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr(list(map(tuple, self.one_hots))).encode())
        for parts, keys in self.projections:
            digest.update(repr(list(map(tuple, parts))).encode() + keys.astype("<u8").tobytes())
        for projection, values in self.statistics:
            digest.update(b"%d:" % projection + values.astype("<f4").tobytes())
        return digest.hexdigest()

    @cached_property
    def sources(self) -> tuple[tuple[int, ...], ...]:
        """CatBoost credits a statistic to its hashed parts only, and not to its yes-or-no tests."""
        hashed_inputs = [
            tuple(p.input for p in parts if p.kind == "hash") for parts, _ in self.projections
        ]
        return (
            *((index,) for index in range(self.input_count)),
            *((part.input,) for part in self.one_hots),
            *(hashed_inputs[statistic.projection] for statistic in self.statistics),
        )

    @cached_property
    def players(self) -> NDArray[np.int32]:
        """For each feature, the first with equal `sources`. CatBoost's SHAP counts them as one."""
        first_with: dict[tuple[int, ...], int] = {}
        for feature, sources in enumerate(self.sources):
            first_with.setdefault(sources, feature)
        return np.array([first_with[sources] for sources in self.sources], np.int32)

    @property
    def values_held(self) -> int:
        return len(self.projections)

    def undo(self, feature: int, values: NDArray[np.float64]) -> NDArray[np.float64] | None:
        return values if feature < self.input_count else None
