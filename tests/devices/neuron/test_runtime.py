"""How scoring uses the Neuron runtime: its copies, their overlap and its errors."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from unittest import mock

import pytest

from silvic_ray import DeviceError, RunError
from silvic_ray.devices import neuron
from silvic_ray.devices.neuron.grouping import group_forest
from silvic_ray.verify import reference
from silvic_ray.verify.selftest import probe_values
from tests.forests import assert_same_bits, random_forest
from tests.rigs import neuron as rig

pytestmark = pytest.mark.skipif(rig.ON_HARDWARE, reason="these tests tamper with the stand-ins")

FOREST = random_forest(trees=2)
TILE_ROWS = group_forest(FOREST).shape.rows
PATIENCE_S = 60


@pytest.fixture
def nrtpy(monkeypatch):
    rig.install(monkeypatch)
    return import_module("nrtpy")


def check(device, rows, seed=0):
    values = probe_values(FOREST, rows, seed=seed)
    assert_same_bits(device.raw_scores(values), reference.raw_scores(FOREST, values))


def before(owner, name, action):
    """Patch a method so that `action` gets its arguments first."""
    method = getattr(owner, name)

    def patched(self, *arguments, **keywords):
        action(*arguments, **keywords)
        return method(self, *arguments, **keywords)

    return mock.patch.object(owner, name, patched)


def test_scoring_sends_only_planes_and_allocates_nothing(nrtpy):
    device, sent = neuron.load(FOREST), []
    with (
        mock.patch.object(nrtpy.NrtpyTensor, "from_numpy") as allocations,
        before(nrtpy.NrtpyTensor, "write_from_numpy", lambda array: sent.append(array.dtype)),
    ):
        check(device, 2 * TILE_ROWS + 1)
    assert not allocations.called
    assert sent == ["uint8"] * 3


def test_one_callers_write_launch_and_read_overlap(nrtpy):
    device, meeting = neuron.load(FOREST), threading.Barrier(3, timeout=PATIENCE_S)

    def meet_at_call(number):
        calls = itertools.count(1)
        return lambda *_, **__: next(calls) == number and meeting.wait()

    # The barrier breaks unless three tiles are at these three steps at once.
    with (
        before(nrtpy.NrtpyTensor, "write_from_numpy", meet_at_call(3)),
        before(nrtpy.NrtpyModel, "__call__", meet_at_call(2)),
        before(nrtpy.NrtpyTensor, "numpy", meet_at_call(1)),
    ):
        check(device, 3 * TILE_ROWS)
    assert not meeting.broken


def test_launches_of_several_callers_overlap_and_share_no_buffer(nrtpy):
    device, launches = neuron.load(FOREST), []
    meeting = threading.Barrier(neuron.TILES_IN_FLIGHT, timeout=PATIENCE_S)

    def meet(inputs, outputs):
        launches.append(inputs["planes"])
        meeting.wait()

    with before(nrtpy.NrtpyModel, "__call__", meet), ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: check(device, 100, seed), range(2 * neuron.TILES_IN_FLIGHT)))
    assert len(set(launches)) == neuron.TILES_IN_FLIGHT


@pytest.mark.parametrize("rows", [5, 7 * TILE_ROWS])
def test_a_failure_while_scoring_is_a_run_error_and_frees_the_buffers(nrtpy, rows):
    device = neuron.load(FOREST)
    failure = nrtpy.NrtError("NRT_TIMEOUT(5)")
    with mock.patch.object(nrtpy.NrtpyModel, "__call__", side_effect=failure):
        for _ in range(neuron.TILES_IN_FLIGHT):
            with pytest.raises(RunError, match=r"neuron.*NRT_TIMEOUT"):
                device.raw_scores(probe_values(FOREST, rows))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("neuron")]
    check(device, rows)


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda forms: forms.pop("paths"), "no tensor paths"),
        (lambda forms: forms["paths"].shape.reverse(), "paths has shape"),
        (lambda forms: forms.update(paths=forms["paths"]._replace(dtype="int16")), "has dtype"),
    ],
)
def test_tensors_that_the_kernel_refuses_are_a_device_error(nrtpy, alter, reason):
    device = neuron.load(FOREST)
    alter(device._model.input_tensors_info)
    with pytest.raises(DeviceError, match=f"neuron.*{reason}") as error:
        check(device, 5)
    assert not error.value.retryable


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, AssertionError])
def test_any_refusal_at_load_is_a_device_error(nrtpy, kind):
    with (
        mock.patch.object(nrtpy.NrtpyTensor, "from_numpy", side_effect=kind("planted")),
        pytest.raises(DeviceError, match="could not load the model: planted"),
    ):
        neuron.load(FOREST)
