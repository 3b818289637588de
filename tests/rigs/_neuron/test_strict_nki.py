"""The NumPy stand-in for NKI rejects each kind of violation, rounds as bfloat16 does and counts."""

import numpy as np
import pytest

from tests.rigs._neuron.runtime import strict_nki
from tests.rigs._neuron.runtime.strict_nki import Violation
from tests.rigs._neuron.runtime.strict_nki import isa as nisa
from tests.rigs._neuron.runtime.strict_nki import language as nl


def hbm(values, dtype=np.float32):
    return nl.NkiTensor.of_input(np.array(values, dtype))


def tile(*shape, dtype=nl.float32, buffer=nl.sbuf, fill=1.0):
    made = nl.ndarray(shape, dtype, buffer)
    made.write(np.full(shape, fill, np.float32))
    return made


def bf16(*shape):
    return tile(*shape, dtype=nl.bfloat16)


def psum(*shape):
    return tile(*shape, buffer=nl.psum)


def matmul(dst=None, stationary=None, moving=None, accumulate=False):
    dst, stationary, moving = dst or psum(4, 4), stationary or bf16(4, 4), moving or bf16(4, 4)
    nisa.nc_matmul(dst=dst, stationary=stationary, moving=moving, accumulate=accumulate)


def slices(*steps):
    """Multiply into a new tile of two banks. A step is its first column and its `accumulate`."""
    sums = nl.ndarray((4, 1024), nl.float32, nl.psum)
    for first, accumulate in steps:
        matmul(sums[:, first : first + 4], accumulate=accumulate)
    return [sums[:, first : first + 4].read()[0, 0] for first, _ in steps]


def product_beside_other_data():
    sums = nl.ndarray((4, 8), nl.float32, nl.psum)
    sums[:, 0:4].write(np.ones((4, 4), np.float32))
    matmul(sums[:, 4:8], accumulate=None)
    sums[:, 0:4].read()


def add(first, second):
    nisa.tensor_tensor(dst=tile(*first.shape), data1=first, data2=second, op=nl.add)


def compare(data, operand):
    nisa.tensor_scalar(dst=tile(*data.shape), data=data, op0=nl.equal, operand0=operand)


def reduce(data, axis):
    nisa.tensor_reduce(dst=tile(1, 1), op=nl.add, data=data, axis=axis)


def stored(source):
    result = nl.ndarray(source.shape, nl.float32, nl.shared_hbm)
    nisa.dma_copy(dst=result, src=source)
    return result


def count(body):
    return strict_nki.count(lambda: (body(), stored(tile(1, 1)))[1])


VIOLATIONS = [
    ("at most 128 partitions", lambda: tile(129, 1)),
    ("1 to 4 free axes", lambda: tile(128)),
    ("multiple of 32", lambda: tile(128, 1)[1:2, :]),
    ("multiple of 64", lambda: tile(128, 1)[32:96, :]),
    ("multiple of 128", lambda: tile(128, 1)[32:128, :]),
    ("cannot be strided", lambda: tile(128, 1)[::2, :]),
    ("out of bounds", lambda: tile(4, 4)[:, 2:5]),
    ("cannot move partitions", lambda: tile(4, 4).reshape((2, 8))),
    ("contiguous", lambda: tile(4, 4, 4)[:, :, 0:2].reshape((4, 8))),
    ("float64 is not modelled", lambda: hbm([1], np.float64)),
    ("only float32 is modelled in psum", lambda: tile(4, 4, dtype=nl.bfloat16, buffer=nl.psum)),
    ("sbuf is over capacity", lambda: [tile(1, 25_000) for _ in range(2)]),
    ("psum is over capacity", lambda: [psum(1, 1) for _ in range(9)]),
    ("unwritten", lambda: stored(nl.ndarray((4, 4), nl.float32))),
    ("unwritten", lambda: stored(nl.ndarray((4, 4), nl.uint8))),
    ("NaN", lambda: hbm([np.nan])),
    ("subnormal", lambda: hbm([1e-40])),
    ("subnormal", lambda: hbm([1], np.uint16).view(nl.bfloat16)),
    ("read-only", lambda: nisa.dma_copy(dst=hbm([[1]]), src=tile(1, 1))),
    ("DMA cannot reach psum", lambda: stored(psum(4, 4))),
    ("equal element counts", lambda: nisa.dma_copy(dst=tile(4, 4), src=tile(4, 2))),
    ("reads sbuf", lambda: matmul(moving=psum(4, 4))),
    ("writes psum", lambda: matmul(dst=tile(4, 4))),
    ("no integers", lambda: matmul(moving=tile(4, 4, dtype=nl.uint8))),
    ("float32's bits", lambda: matmul(stationary=tile(4, 4), moving=tile(4, 4))),
    ("at most 128 columns", lambda: matmul(stationary=bf16(4, 129))),
    ("at most 512 columns", lambda: matmul(psum(4, 513), moving=bf16(4, 513))),
    ("shapes disagree", lambda: matmul(moving=bf16(3, 4))),
    ("one bank", lambda: matmul(dst=psum(4, 1024)[:, 510:514])),
    ("accumulated onto", lambda: matmul(accumulate=True)),
    ("accumulated onto", lambda: matmul(accumulate=None)),
    ("accumulated onto", lambda: slices((0, False), (4, True))),
    ("accumulated onto", lambda: slices((0, None), (2, None))),
    ("unwritten, lost", lambda: slices((0, False), (4, False))),
    ("unwritten, lost", product_beside_other_data),
    ("lost this sum", lambda: slices((0, False), (4, False), (0, True))),
    ("lost this sum", lambda: slices((0, None), (4, False), (0, None))),
    ("size as a uint16", lambda: matmul(stationary=bf16(4, 1 << 16))),
    ("stride as an int16", lambda: compare(bf16(1, 2, 1 << 15)[:, :, 0], 1.0)),
    ("cannot reach HBM", lambda: compare(hbm([[1]]), 1.0)),
    ("must be float32", lambda: compare(tile(4, 4), bf16(4, 1))),
    ("one element a partition", lambda: compare(tile(4, 4), tile(4, 4))),
    ("both inputs", lambda: add(psum(4, 4), psum(4, 4))),
    ("do not broadcast", lambda: add(tile(4, 4), tile(4, 1))),
    ("partition counts", lambda: add(tile(4, 4), tile(1, 4))),
    ("last free axis", lambda: reduce(tile(1, 1), (0,))),
    ("depends on the order", lambda: reduce(tile(1, 3, fill=[1, 1e30, -1e30]), (1,))),
]


@pytest.mark.parametrize(("rule", "body"), VIOLATIONS, ids=[rule for rule, _ in VIOLATIONS])
def test_violation(rule, body):
    with pytest.raises(Violation, match=rf"{rule}.*\((.*\.rst|.*\.py|the stand-in's own limit)\)$"):
        count(body)


@pytest.mark.parametrize(
    ("steps", "sums"),
    [
        ([(0, None), (4, None), (0, None)], [8, 4, 8]),
        ([(0, False), (512, False), (0, True)], [8, 4, 8]),
        ([(0, False), (0, True), (0, False)], [4, 4, 4]),
    ],
)
def test_sums_that_a_bank_keeps(steps, sums):
    found = []
    count(lambda: found.extend(slices(*steps)))
    assert found == sums


def test_a_result_must_be_in_hbm():
    with pytest.raises(Violation, match="shared_hbm"):
        strict_nki.simulate(lambda: tile(1, 1))()


@pytest.mark.parametrize("source", ["a is None", "def f(*, a): return a", "import numpy"])
def test_python_outside_the_subset(source, tmp_path):
    (tmp_path / "kernel.py").write_text(source)
    with pytest.raises(Violation, match=r"subset|cannot import"):
        strict_nki.load(tmp_path / "kernel.py")


def test_bfloat16_rounds_to_nearest_even():
    def kernel(numbers):
        narrow = nl.ndarray(numbers.shape, nl.bfloat16)
        nisa.dma_copy(dst=narrow, src=numbers)
        return stored(narrow)

    rounded = strict_nki.simulate(kernel)(numbers=np.float32([[255, 257, 257.5, 259, -259]]))
    assert rounded.tolist() == [[255, 256, 258, 260, -260]]


@pytest.mark.parametrize(
    ("body", "cycles"),
    [
        (lambda: matmul(psum(4, 512), moving=bf16(4, 512)), {"tensor": 512}),
        (lambda: matmul(psum(128, 4), stationary=bf16(4, 128)), {"tensor": 64}),
        (lambda: compare(tile(1, 512), 1.0), {"vector": 612}),
        (lambda: compare(tile(128, 1), 1.0), {"vector": 164}),
        (lambda: compare(tile(1, 512, 8)[:, :, 0], 1.0), {"vector": 1124}),
        (lambda: add(tile(1, 512), tile(1, 512)), {"vector": 1124}),
        (lambda: add(tile(1, 512), psum(1, 512)), {"vector": 612}),
    ],
)
def test_cycles_follow_the_documented_formulas(body, cycles):
    assert count(body).cycles == cycles
