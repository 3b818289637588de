"""Compute the features that a model derives from its inputs."""

from collections.abc import Callable, Sequence

from silvic_ray.columns.bad_cells import BadCells
from silvic_ray.columns.derived.pipeline import PipelineDeriver
from silvic_ray.columns.derived.target_statistics import StatisticsDeriver
from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.columns.values import Features
from silvic_ray.model.inputs import Inputs
from silvic_ray.model.pipeline.derivation import Pipeline
from silvic_ray.model.target_statistics import TargetStatistics

Deriver = Callable[[Features, Sequence[str]], tuple[InPlaceValues, list[BadCells]]]
"""Takes the inputs and their columns' names. Gives the feature values that the trees test, and any
further bad cells."""


def deriver_for(inputs: Inputs) -> Deriver:
    """The deriver for these inputs. It is safe to share between threads."""
    derivation = inputs.derivation
    if isinstance(derivation, Pipeline):
        return PipelineDeriver(inputs, derivation)
    if isinstance(derivation, TargetStatistics):
        statistics = StatisticsDeriver(derivation)
        return lambda features, _: (statistics(features.values), [])
    return lambda features, _: (features.values, [])
