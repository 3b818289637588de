"""A search that forests share changes nothing that any of them computes."""

import numpy as np
import pytest
from silvic_ray.kernels.cpu.columns import INDEX

from silvic_ray.columns.in_place import InPlaceValues
from silvic_ray.devices import cpu
from silvic_ray.devices.shared_search import SharedSearch
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from tests.forests import assert_same_bits, random_forest

SHAPES = {
    "codes of one byte": {},
    "codes of two bytes": {"thresholds": 300, "trees": 30, "leaves": 50},
    "zero is missing": {"zero_missing": 0.5},
    "categories": {"categorical": 3},
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES)
def test_rounded_values_go_the_same_way(shape, dtype):
    forests = [random_forest(seed, **SHAPES[shape]) for seed in range(3)] + [random_forest(3)]
    matrix = np.hstack([probe_values(forest, 1100, dtype) for forest in forests])
    search = SharedSearch(forests, [{feature: feature for feature in range(6)}] * 4)
    for forest, values in zip(forests, search.rounded([InPlaceValues.of(matrix)] * 4)):
        assert (values.columns["storage"] == INDEX).all()
        device = cpu.load(forest)
        assert_same_bits(device.raw_scores(values), reference.raw_scores(forest, matrix))
        # With this few rows, the encoder searches each row's value instead of the table's entries.
        few = values[:, 5:25]
        assert_same_bits(device.raw_scores(few), reference.raw_scores(forest, matrix[:, 5:25]))
        assert_same_bits(device.contributions(few), device.contributions(matrix[:, 5:25]))


def test_only_features_with_equal_keys_are_shared():
    forests = [random_forest(seed) for seed in range(3)]
    keys = [{0: "a", 1: "b"}, {2: "a", 1: "b"}, {0: "a", 1: "c"}]
    values = [InPlaceValues.of(np.zeros((6, 10)))] * 3
    shared = [
        own.columns["storage"] == INDEX for own in SharedSearch(forests, keys).rounded(values)
    ]
    assert [np.flatnonzero(own).tolist() for own in shared] == [[0], [2], [0]]
