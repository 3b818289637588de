"""The Neuron device at the edges of its shapes, and its speed on paper."""

from dataclasses import replace

import numpy as np
import pytest

from silvic_ray import ModelError
from silvic_ray.devices import neuron
from silvic_ray.devices.neuron import grouping
from silvic_ray.devices.neuron.grouping import MAX_INSTRUCTIONS, SMALLEST_VALUE, group_forest
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from tests.forests import assert_same_bits, random_forest
from tests.rigs import neuron as rig
from tests.rigs._neuron.estimate import LAUNCH_S, READ_MIB_S, WRITE_MIB_S, estimate


@pytest.fixture
def score(monkeypatch):
    """Score probe rows, compare their bits with the reference's, and return them."""
    rig.install(monkeypatch)

    def score(forest):
        values = probe_values(forest, 600)
        scores = neuron.load(forest).raw_scores(values)
        assert_same_bits(scores, reference.raw_scores(forest, values))
        return scores

    return score


def test_a_million_rows_a_second_on_paper_even_if_no_engines_overlap():
    paper = estimate(random_forest(trees=500, leaves=63, features=50, thresholds=254))
    assert paper.overlapped_rows_per_s > paper.serial_rows_per_s >= 1e6


def test_copies_and_launches_bound_a_tiny_forest_on_paper():
    paper = estimate(random_forest(trees=2))
    copies_s = WRITE_MIB_S + READ_MIB_S
    assert paper.tile_rows / paper.overlapped_rows_per_s == pytest.approx(copies_s)
    assert paper.tile_rows / paper.serial_rows_per_s > copies_s + LAUNCH_S


def test_the_program_is_bounded_however_many_trees():
    paper = estimate(random_forest(trees=3000, leaves=31))
    assert paper.launches > 2
    assert MAX_INSTRUCTIONS / 2 < paper.instructions <= MAX_INSTRUCTIONS


def test_the_widest_program_fits_on_the_chip():
    forest = random_forest(trees=130, leaves=64, features=400_000, thresholds=2)
    forest = replace(forest, missing_left=np.ones_like(forest.missing_left))
    shape = group_forest(forest).shape
    assert shape.plane_panels == shape.term_panels == grouping.MAX_TERMS // 128
    assert estimate(forest).instructions <= MAX_INSTRUCTIONS


def test_totals_carry_across_launches_even_inside_a_tree(score, monkeypatch):
    monkeypatch.setattr(grouping, "_CHUNK_MATRICES", 2)
    monkeypatch.setattr(grouping, "MAX_INSTRUCTIONS", 150)
    forest = random_forest(trees=5, leaves=(150, 200), outputs=2)
    grouped = group_forest(forest)
    assert min(map(grouped.shape.launches, grouped.bands)) >= 3
    score(forest)


def test_three_byte_codes(score):
    # A forest that needs a third byte is slow to score, so a small one's codebook gets extra cuts.
    forest = random_forest(trees=3, features=1)
    codebook = grouping.build_codebook(forest)
    (channel,) = codebook.channels
    cuts = np.union1d(channel.cuts, np.linspace(-1, 1, 140_000) * np.median(np.abs(channel.cuts)))
    rank = np.searchsorted(cuts, forest.threshold).astype(np.int32) + 1
    assert rank.min() < 1 << 16 < rank.max()
    wide = replace(codebook, channels=(replace(channel, cuts=cuts),), rank=rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouping, "build_codebook", lambda _: wide)
        score(forest)


def test_the_deepest_tree(score):
    forest = random_forest(trees=2, leaves=129, chain=True)
    assert forest.leaf_depths.max() == 128
    score(forest)


def test_wide_leaves_that_overlap_and_outputs_without_trees(score):
    forest = random_forest(trees=4, outputs=60, leaf_width=20)
    score(replace(forest, tree_output=[0, 7, 13, 0]))


def test_leaf_values_from_the_smallest_to_overflow(score):
    forest = random_forest(trees=4, outputs=2)
    bits = np.random.default_rng(0).integers(1 << 23, size=forest.leaf_values.shape)
    scale = np.repeat([SMALLEST_VALUE, 2.0**127] * 2, np.diff(forest.leaf_starts))[:, None]
    scores = score(replace(forest, base=[0, 0], leaf_values=scale * (1 + bits / 2**23)))
    assert (scores[:, 0] < 4 * SMALLEST_VALUE).all() and np.isinf(scores[:, 1]).all()


def test_zero_keeps_its_sign(score):
    # XGBoost's logistic base is -0.0, and so is a leaf that L1 regularisation has emptied.
    forest = random_forest(1, trees=4, leaves=6, outputs=2)
    values = np.tile([-0.0, 1.0, -0.0, -1.0, 0.0, -0.0], 4)[:, None]
    scores = score(replace(forest, base=[-0.0, 0.0], leaf_values=values))
    assert set(np.signbit(scores[scores[:, 0] == 0, 0])) == {False, True}


@pytest.mark.parametrize(
    ("shape", "changes", "reason"),
    [
        ({"leaves": 130, "chain": True}, {}, "129 splits deep"),
        ({"trees": 1, "leaves": 1}, {"leaf_values": [[1e-32]]}, "leaf value 1e-32"),
        ({}, {"base": [-1e-40]}, "base score -1e-40"),
        ({"categorical": 6, "categories": 3000}, {}, "terms, and the limit is 8,192"),
    ],
)
def test_refusals_give_the_reason_without_the_sdk(shape, changes, reason):
    forest = replace(random_forest(**shape), **changes)
    for step in (neuron.check, neuron.load):
        with pytest.raises(ModelError, match=f"neuron.*{reason}"):
            step(forest)


def test_a_forest_too_large_for_hbm_is_refused(monkeypatch):
    monkeypatch.setattr(grouping, "MAX_FOREST_BYTES", 1 << 20)
    neuron.check(random_forest(trees=20, leaves=63))
    with pytest.raises(ModelError, match="its matrices take 3 MiB"):
        neuron.check(random_forest(trees=100, leaves=63))
