"""Calibrate raw scores with scikit-learn's own calibrators.

What a calibrator is given, be it a raw score, a probability or its logit, differs between versions
of scikit-learn. So we let scikit-learn's code choose, and give it a stand-in for each forest.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from silvic_ray.errors import ModelError
from silvic_ray.model import fingerprint
from silvic_ray.model.forest import Forest
from silvic_ray.model.pipeline.state import digest_of

# XGBoost caps an exponent at this, as `exp` of slightly more overflows float32.
_LARGEST_EXPONENT = np.float32(88.7)


class _StandIn:
    """Stands in for a forest's classifier. It is given raw scores in place of rows of features."""

    _estimator_type = "classifier"

    def __init__(self, forest: Forest, classes: Any, has_decisions: bool | None) -> None:
        self.link = forest.link
        self.classes_ = classes
        self._has_decisions = has_decisions
        self._is_float32 = forest.format == "XGBoost"

    def __sklearn_tags__(self) -> Any:
        from sklearn.dummy import DummyClassifier

        return DummyClassifier().__sklearn_tags__()

    @property
    def decision_function(self) -> Any:
        # scikit-learn tests for this method with `hasattr`.
        if self._has_decisions is False:
            raise AttributeError("decision_function")
        return self._decisions

    def _decisions(self, raw: Any) -> Any:
        if self._has_decisions is None:
            raise ModelError(
                "its calibration depends on the version of LightGBM, which a skops file does not "
                "record; save it with joblib, or calibrate it with scikit-learn 1.10 or later"
            )
        decisions = raw.astype(np.float64)
        return decisions[:, 0] if raw.shape[1] == 1 else decisions

    def predict_proba(self, raw: Any) -> Any:
        scores = _as_xgboost_does(raw) if self._is_float32 else self.link(raw)
        return np.hstack([1 - scores, scores]) if raw.shape[1] == 1 else scores


def _as_xgboost_does(raw: Any) -> Any:
    """Sigmoid or softmax, rounded to float32 at each step as in XGBoost.

    The rounding must match, because isotonic calibration magnifies it.
    """

    def exp(z: Any) -> Any:
        return np.exp(np.minimum(z, _LARGEST_EXPONENT), dtype=np.float64).astype(np.float32)

    raw = raw.astype(np.float32)
    if raw.shape[1] == 1:
        return 1 / (exp(-raw) + 1)
    weights = exp(raw - raw.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Calibrators:
    """A `Calibration`: the mean of its members' calibrated probabilities."""

    members: tuple[Any, ...]
    is_steep: bool

    @classmethod
    def of(cls, model: Any, forests: Sequence[Forest], has_decisions: bool | None) -> "Calibrators":
        """`has_decisions` says whether the estimators have a `decision_function`, if known."""
        members = tuple(map(copy, model.calibrated_classifiers_))
        for member, forest in zip(members, forests):
            member.estimator = _StandIn(forest, model.classes_, has_decisions)
        # An isotonic curve can rise sharply. So does the logit near 0 and 1, and a calibrator may
        # take the logit of an averaged forest's probability.
        return cls(members, is_steep=model.method == "isotonic" or forests[0].averaged)

    @cached_property
    def digest(self) -> str:
        links = [fingerprint.LINK.encode(member.estimator.link) for member in self.members]
        return digest_of([links, [(member.method, member.calibrators) for member in self.members]])

    @property
    def member_count(self) -> int:
        return len(self.members)

    def __call__(self, raw: Any) -> Any:
        by_member = np.split(np.nan_to_num(raw), len(self.members), axis=1)
        if not len(raw):
            return by_member[0].astype(np.float64)
        with np.errstate(all="ignore"):
            total: Any = sum(
                member.predict_proba(scores) for member, scores in zip(self.members, by_member)
            )
        # Of two classes, only the second has a score.
        width = by_member[0].shape[1]
        return total[:, -width:] / len(self.members)
