"""The stand-in for the Neuron runtime refuses races, and whatever nrtpy's ancestor refuses."""

from importlib import import_module

import numpy as np
import pytest

from silvic_ray.devices.neuron import sdk
from tests.rigs import neuron as rig

pytestmark = pytest.mark.skipif(rig.ON_HARDWARE, reason="the real runtime has this name")


@pytest.fixture
def nrtpy(monkeypatch):
    rig.install(monkeypatch)
    for name, value in sdk.runtime_settings().items():
        monkeypatch.setenv(name, value)
    return import_module("nrtpy")


def zeros(nrtpy, shape=(2, 3), dtype="float32"):
    return nrtpy.NrtpyTensor.from_numpy(np.zeros(shape, dtype))


def model_of(nrtpy, run=lambda x: x + 1):
    return nrtpy.NrtpyModel(run, {"x": ([2, 3], "float32")})


@pytest.mark.parametrize("wrong", ["x", "output_0"])
@pytest.mark.parametrize("form", [{"shape": (3, 2)}, {"dtype": "int32"}])
def test_a_tensor_of_the_right_size_in_the_wrong_form(nrtpy, wrong, form):
    x, y = (zeros(nrtpy, **form if name == wrong else {}) for name in ("x", "output_0"))
    with pytest.raises(AssertionError, match=f"{wrong} has {min(form)}"):
        model_of(nrtpy)({"x": x}, {"output_0": y})


def test_names(nrtpy):
    model, x, y = model_of(nrtpy), zeros(nrtpy), zeros(nrtpy)
    with pytest.raises(ValueError, match="no tensor z"):
        model({"z": x}, {"output_0": y})
    with pytest.raises(ValueError, match="no tensor z"):
        model({"x": x}, {"z": y})
    with pytest.raises(nrtpy.NrtError, match="x is missing"):
        model({}, {"output_0": y})
    model({"x": x}, {"output_0": y})
    assert (y.numpy() == 1).all()


def test_a_write_of_another_size(nrtpy):
    with pytest.raises(ValueError, match="4 bytes for a tensor of 24"):
        zeros(nrtpy).write_from_numpy(np.zeros(1, np.float32))


def test_a_tensor_in_use(nrtpy):
    x, y = zeros(nrtpy), zeros(nrtpy)
    write_input = model_of(nrtpy, lambda **arrays: x.write_from_numpy(arrays["x"]))
    read_output = model_of(nrtpy, lambda **_: y.numpy())
    for model, output in (write_input, y), (read_output, y), (model_of(nrtpy), x):
        with pytest.raises(nrtpy.NrtError, match="in use"):
            model({"x": x}, {"output_0": output})
