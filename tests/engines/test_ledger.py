"""When a worker counts as late and a round as stalled, by a clock that the test moves."""

import pytest

from silvic_ray.engines.ray.blocks import blocks_of
from silvic_ray.engines.ray.ledger import VERIFIER, Ledger, Patience, WorkerId
from silvic_ray.sources.pieces import InputFile, Piece
from silvic_ray.state.records import Shard

A, B = WorkerId("a", "1", "cpu"), WorkerId("b", "2", "cpu")


class Round:
    def __init__(self):
        self.now, self.batches = 0, 0
        self.ledger = Ledger(Patience(), lambda: self.now)
        self.ledger.join(A, None)
        self.ledger.join(B, None)

    def claim(self, worker, shard, size=100):
        return self.ledger.claim(worker, self.batches, shard, size)

    def release(self, worker, shard):
        self.ledger.release(worker, self.batches, shard)

    def run(self, seconds, *alive, working=False, loading=False):
        for _ in range(seconds):
            self.now, self.batches = self.now + 1, self.batches + working
            for worker in alive:
                self.ledger.pulse(worker, self.batches, loading)
            review = self.ledger.review()
        return [late.shard for late in review.overdue], review.is_stalled

    def score(self, worker, shard, seconds, size=100, working=False):
        self.claim(worker, shard, size)
        verdict = self.run(seconds, A, B, working=working)
        self.release(worker, shard)
        return verdict


@pytest.fixture
def round_():
    return Round()


def test_a_silent_worker_is_late_but_the_round_goes_on_while_another_works(round_):
    round_.claim(A, 0, 100)
    round_.claim(B, 1, 100)
    assert round_.run(30, B) == ([], False)
    assert round_.run(500, B) == ([0], False)
    round_.release(B, 1)
    assert round_.run(4, B) == ([0], True)


def test_a_worker_that_wakes_up_is_no_longer_late(round_):
    round_.claim(A, 0, 100)
    assert round_.run(31) == ([0], False)
    assert round_.run(1, A) == ([], False)


def test_one_long_shard_may_take_hours_but_not_stand_still(round_):
    round_.claim(A, 0, 100)
    assert round_.run(10_000, A, working=True) == ([], False)
    assert round_.run(610, A) == ([0], True)


def test_slowness_is_judged_against_peers_and_by_size(round_):
    round_.score(A, 0, 10)
    assert round_.score(B, 1, 400, size=1000) == ([], False)
    round_.score(A, 2, 10)
    assert round_.score(B, 3, 69) == ([], False)
    round_.score(B, 4, 1)
    assert round_.score(B, 5, 75) == ([5], True)


def test_a_worker_that_is_a_little_late_with_every_shard_is_late(round_):
    for shard in range(20):
        round_.score(A, shard, 1)
    assert [round_.score(B, shard, 16)[0] for shard in (20, 21, 22)] == [[], [], [22]]


def test_a_shard_that_unpacks_to_many_batches_is_not_slow(round_):
    round_.score(A, 0, 1, working=True)
    assert round_.score(B, 1, 500, working=True) == ([], False)


def test_a_worker_is_not_judged_by_its_own_quick_shards(round_):
    round_.score(A, 0, 1)
    assert round_.score(A, 1, 500) == ([], False)


def test_one_pause_of_many_threads_counts_once(round_):
    round_.score(A, 99, 1)
    for shard in range(60):
        round_.claim(B, shard)
    round_.run(6, A, B)
    for shard in range(50):
        round_.release(B, shard)
    assert round_.run(1, A, B) == ([], False)


def test_a_pause_of_the_ledger_is_blamed_on_nobody(round_):
    round_.claim(A, 0)
    round_.now += 1000
    assert round_.run(1) == ([], False)


def test_scored_shards_wait_for_a_verifier_that_is_loading(round_):
    round_.score(A, 0, 1)
    round_.ledger.join(verifier := WorkerId("a", "4", VERIFIER), None)
    assert round_.run(300, verifier, loading=True) == ([], False)
    assert round_.run(70, A) == ([], True)
    assert round_.ledger.review().silent_nodes == ["a", "b"]


def test_a_round_waits_for_a_model_to_load_but_not_for_nothing(round_):
    assert round_.run(3000, A, loading=True) == ([], False)
    assert round_.run(120) == ([], False)
    assert round_.run(40) == ([], True)


def test_shards_that_nobody_takes_up_stall_the_round(round_):
    round_.score(A, 0, 1)
    assert round_.run(30, A) == ([], False)
    assert round_.run(1, A) == ([], True)


def test_a_shard_belongs_to_the_first_kind_and_its_crashes_are_counted(round_):
    claim, gpu, verifier = round_.claim, WorkerId("c", "3", "cuda"), WorkerId("a", "4", VERIFIER)
    round_.ledger.join(gpu, None)
    round_.ledger.join(verifier, None)
    assert [claim(A, 0, 1), claim(gpu, 0, 1)] == [0, None]
    assert [claim(B, 0, 1), claim(A, 0, 1), claim(verifier, 0, 1)] == [1, 2, 0]
    round_.release(A, 0)
    assert claim(B, 0, 1) == 0


@pytest.mark.parametrize(("most_workers", "least", "most"), [(None, 1000, 6500), (1, 12, 60)])
def test_blocks_are_sized_for_the_cluster_that_may_come(most_workers, least, most):
    shards = [Shard(n, (Piece(InputFile("", 8 << 20, "")),)) for n in range(12_000)]
    blocks = blocks_of(shards, 1, 1, most_workers)
    assert least <= len(blocks) <= most
    assert [shard for block in blocks for shard in block] == shards
    assert len(blocks_of(shards[:40], 1, 2, None)) == 40
