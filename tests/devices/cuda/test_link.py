"""Casts and links of arrays that stay on the GPU give what NumPy's do."""

from dataclasses import replace

import numpy as np
import pytest

from silvic_ray import Predictor
from silvic_ray.devices.cuda.link import linked
from silvic_ray.floats import cast
from silvic_ray.model import links
from silvic_ray.model.links import Link
from silvic_ray.verify.selftest import probe_values
from tests.forests import random_forest
from tests.rigs import cuda as rig

EDGES = [0, -0.0, 1e-45, -1e-40, 1e-20, 1, -1, 88, -88, -100, 750, -750, 3e38, np.inf, -np.inf]


@pytest.mark.parametrize("function", links._FUNCTIONS)
@pytest.mark.parametrize(("scale", "divisor"), [(1.0, 1), (-0.3, 7)])
def test_every_link(cupy, function, scale, divisor):
    rng, link = np.random.default_rng(0), Link(function, scale, divisor)
    raw = np.vstack([5 * rng.normal(size=(300, 4)), rng.choice([*EDGES, np.nan], (600, 4))])
    raw = raw.astype(np.float32)
    with np.errstate(all="ignore"):
        want = link(raw).astype(np.float32)
    got = linked(link, cupy.asarray(raw), want.shape[1]).get()
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    np.testing.assert_array_max_ulp(got[~np.isnan(want)], want[~np.isnan(want)], 1)


@pytest.mark.parametrize("function", ["softmax", "sorted", "argmax"])
def test_a_predictor_links_on_the_gpu(cupy, function):
    forest = replace(random_forest(outputs=3), link=Link(function, scale=0.01))
    predictor, rows = Predictor(forest, "cuda", verify_rate=1), probe_values(forest, 200).T
    scores, want = predictor.predict(cupy.asarray(rows)), Predictor(forest).predict(rows)
    assert isinstance(scores, cupy.ndarray)
    np.testing.assert_array_max_ulp(scores.get(), want, 1)
    assert predictor.predict(cupy.asarray(rows[:0])).shape == want[:0].shape


def test_a_predictor_links_in_float64_on_the_gpu(cupy):
    forest = replace(random_forest(outputs=3), link=Link("softmax", scale=0.01))
    predictor, rows = Predictor(forest, "cuda", precision="library"), probe_values(forest, 200).T
    scores, want = predictor.predict(cupy.asarray(rows)).get(), predictor.predict(rows)
    assert scores.dtype == np.float64
    np.testing.assert_array_max_ulp(scores, want, 8)


def test_a_sigmoid_takes_one_launch(cupy):
    forest = replace(random_forest(), link=Link("sigmoid", scale=0.01))
    predictor, rows = Predictor(forest, "cuda"), cupy.asarray(probe_values(forest, 200).T)
    counts = [rig.launch_count()]
    for raw in (True, False):
        predictor.predict(rows, raw)
        counts.append(rig.launch_count())
    assert np.diff(counts, 2) == 1


@pytest.mark.parametrize(("old", "new"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_casts_keep_subnormal_numbers(cupy, old, new):
    sizes = np.append(2.0**-149 * np.array([0, 0.4, 0.5, 1, 1.5, 2.5, 2**23 - 0.5, 2**23]), 3)
    values = np.array([*sizes, *-sizes, np.inf], old)
    assert cast(cupy.asarray(values), new).get().tobytes() == values.astype(new).tobytes()
