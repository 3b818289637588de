"""Each mistake that a kernel can make shows on the rig."""

import numpy as np
import pytest

from tests.rigs import cuda as rig
from tests.rigs._cuda.snippets import kernel, run

POISON = 0xDBDBDBDB
SHARED = "extern __shared__ unsigned cells[]; volatile unsigned* shared = cells;"


def words(*values):
    return np.array(values, np.uint32)


# Each body, with an `out[0]` that is right and one that is wrong.
ACCESSES = {
    "global_write": ("out[out[0]] = 1;", 3, 4, "out-of-bounds .* offset 16 of the allocation"),
    "global_read": ("out[1] = out[(int)out[0]];", 0, 2**32 - 1, "out-of-bounds|nothing is"),
    "global_alignment": ("*(uint2*)(out + out[0]) = uint2{1, 2};", 2, 1, "misaligned .* 8 bytes"),
    "shared_write": (f"{SHARED} shared[out[0]] = 1;", 7, 8, "out-of-bounds .* shared memory"),
    "shared_read": (f"{SHARED} out[1] = shared[out[0]];", 0, 2**32 - 1, "out-of-bounds .* shared"),
    "shared_alignment": (f"{SHARED} *(uint4*)(cells + out[0]) = uint4{{}};", 4, 2, "misaligned"),
    "shared_from_0": (
        f"""{SHARED} const unsigned at = out[0] * __cvta_generic_to_shared(cells);
        asm volatile("st.shared.u32 [%0], 0;" :: "r"(at));""",
        1,
        0,
        "out-of-bounds .* shared memory",
    ),
    "local": ("volatile int own[9]; own[out[0]] = 1;", 8, 9, "out-of-bounds .* local memory"),
    "atomic": ("atomicAdd(out + out[0], 1);", 3, 4, "out-of-bounds"),
    "trap": ("if (out[0]) __trap();", 0, 1, "trapped"),
}


@pytest.mark.parametrize(("body", "right", "wrong", "message"), ACCESSES.values(), ids=ACCESSES)
def test_a_bad_access_is_an_error(cupy, body, right, wrong, message):
    with pytest.raises(RuntimeError, match=message):
        run(cupy, body, words(wrong, 0, 0, 0), shared_bytes=32)
    run(cupy, body, words(right, 0, 0, 0), shared_bytes=32)


BARRIER = 'asm volatile("bar.sync 0;");'
DIVERGENT = {
    "two_barriers": (f"if (t < 32) {{ {BARRIER} out[0] = 1; }} else __syncthreads();", "different"),
    "early_return": ("if (t == 40) return; __syncthreads();", "some threads ended"),
    "absent_lane": ("if (t) __syncwarp(); __syncthreads();", "others that never come"),
    "wrong_mask": ("__syncwarp(1);", "missing from its own mask"),
}


@pytest.mark.parametrize(("body", "message"), DIVERGENT.values(), ids=DIVERGENT)
def test_a_divergent_barrier_is_an_error(cupy, body, message):
    with pytest.raises(RuntimeError, match=message):
        run(cupy, body, words(0), threads=64)


@pytest.mark.parametrize("step", ["", "__syncthreads();"])
def test_an_endless_loop_is_an_error(monkeypatch, step):
    cupy = rig.pretend(monkeypatch, block_instructions=100_000)
    body = f"while (*(volatile unsigned*)out) {{ {step} }}"
    with pytest.raises(RuntimeError, match="endless loop"):
        run(cupy, body, words(1), threads=2)
    run(cupy, body, words(0), threads=2)


@pytest.mark.parametrize(("barrier", "other"), [("__syncthreads();", 32), ("__syncwarp();", 1)])
def test_a_missing_barrier_gives_wrong_results(cupy, barrier, other):
    def swapped(between):
        body = f"{SHARED} shared[t] = t; {between} out[t] = shared[t ^ {other}];"
        return run(cupy, body, np.zeros(64, np.uint32), threads=64, shared_bytes=256)

    assert swapped(barrier).tolist() == [t ^ other for t in range(64)]
    assert POISON in swapped("")


def test_blocks_do_not_run_in_order(cupy):
    assert run(cupy, "out[0] = blockIdx.x;", words(9), grid=(3,))[0] != 2


def test_each_block_starts_with_poison_in_shared_and_local_memory(cupy):
    body = f"""{SHARED} volatile unsigned own[9]; const unsigned b = blockIdx.x, i = out[b];
    out[b] = shared[0]; out[2 + b] = own[i]; shared[0] = own[i] = 0;"""
    assert run(cupy, body, words(0, 0, 0, 0), grid=(2,), shared_bytes=4).tolist() == [POISON] * 4


def test_only_inline_assembly_keeps_subnormal_numbers(cupy):
    body = """out[1] = out[0] + out[0];
    asm("add.rn.f32 %0, %1, %1;" : "=f"(out[2]) : "f"(out[0]));
    out[3] = out[0] > 0;"""
    got = run(cupy, body, words(3, 9, 9, 9).view(np.float32))
    assert got.view(np.uint32).tolist() == [3, 0, 6, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('asm volatile("nanosleep.u32 1;");', r"unknown instruction nanosleep\.u32"),
        ('asm("add.sat.s32 %0, %0, 1;" : "+r"(out[0]));', r"unknown instruction add\.sat\.s32"),
        ("out[0] = clock();", "unknown operand %clock"),
        ("out[0] = (size_t)malloc(4);", "unknown function malloc"),
    ],
    ids=["instruction", "modifier", "register", "function"],
)
def test_what_is_not_covered_is_named(cupy, body, message):
    with pytest.raises(RuntimeError, match=message):
        run(cupy, body, words(0))


@pytest.mark.parametrize("from_module", [False, True])
def test_wrong_arguments_are_refused(cupy, from_module):
    store, out = kernel(cupy, "int* out, int value", "out[0] = value;"), cupy.empty(1, np.int32)
    if from_module:
        store = cupy.RawModule(code=store.code).get_function("snippet")
    for rest in ((), (7,), (np.int32(7), np.int32(7))):
        with pytest.raises(TypeError, match=r"takes arguments of \[8, 4\] bytes"):
            store((1,), (1,), (out, *rest))
    store((1,), (1,), (out, np.int32(7)))
    assert out.get() == 7
