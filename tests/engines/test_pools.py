"""How many actors share a device, and what each asks Ray for."""

import pytest

from silvic_ray.devices import KINDS
from silvic_ray.engines.ray.pools import size_pool


@pytest.mark.parametrize(
    ("kind", "devices", "cores", "most", "size", "cores_each"),
    [
        ("cuda", 1, 4, None, 1, 4),
        ("cuda", 2, 30, None, 16, 4),
        ("cuda", 1, 96, None, 8, 12),
        ("cuda", 4, 30, 4, 4, 30),
        ("cuda", 4, 30, 2, 2, 30),
        ("cuda", 2, 30, 7, 6, 10),
        ("neuron", 2, 30, None, 2, 30),
        ("cpu", 16, 1, None, 16, 1),
    ],
)
def test_a_gpu_with_many_cores_gets_several_actors(kind, devices, cores, most, size, cores_each):
    pool = size_pool(KINDS[kind], devices, cores, most)
    assert (pool.size, pool.cores) == (size, cores_each)


@pytest.mark.parametrize("cores", range(1, 40, 4))
def test_the_actors_shares_fill_a_gpu_and_fit_it(cores):
    pool = size_pool(KINDS["cuda"], 1, cores, None)
    assert 0.999 < pool.size * pool.request["num_gpus"] <= 1
