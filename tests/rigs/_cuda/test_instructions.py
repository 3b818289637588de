"""Kernels give what CUDA's documentation says. A run on a real GPU checks the expected values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_max_ulp

from tests.rigs import cuda as rig
from tests.rigs._cuda.snippets import kernel, run


@pytest.fixture
def cupy(monkeypatch):
    rig.install(monkeypatch)
    import cupy

    return cupy


def signed(word, bits=32):
    return (word + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def byte(word, n):
    return word >> 8 * n & 255


def field_mask(start, length):
    return (1 << length) - 1 << start


def permuted(a, b, c):
    picked = [(byte(b << 32 | a, c >> 4 * n & 7), c >> 4 * n & 8) for n in range(4)]
    return sum((255 * (x >> 7) if sign else x) << 8 * n for n, (x, sign) in enumerate(picked))


# %0 is the result, and a, b and c are the words in %1, %2 and %3.
INTEGERS = {
    "lop3.b32 %0, %1, %2, %3, 0xca": lambda a, b, c: a & b | ~a & c,
    "prmt.b32 %0, %1, %2, %3": permuted,
    "shf.l.wrap.b32 %0, %1, %2, %3": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.l.clamp.b32 %0, %1, %2, %3": lambda a, b, c: (b << 32 | a) << min(c, 32) >> 32,
    "shf.r.wrap.b32 %0, %1, %2, %3": lambda a, b, c: (b << 32 | a) >> c % 32,
    "shf.r.clamp.b32 %0, %1, %2, %3": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "shl.b32 %0, %1, %3": lambda a, b, c: a << min(c, 32),
    "shr.u32 %0, %1, %3": lambda a, b, c: a >> c,
    "shr.s32 %0, %1, %3": lambda a, b, c: signed(a) >> c,
    "bfe.u32 %0, %1, 5, 9": lambda a, b, c: a >> 5 & 511,
    "bfe.s32 %0, %1, 5, 9": lambda a, b, c: signed(a >> 5, 9),
    "bfe.s32 %0, %1, 28, 9": lambda a, b, c: signed(a) >> 28,
    "bfi.b32 %0, %1, %2, 5, 9": lambda a, b, c: b & ~field_mask(5, 9) | a << 5 & field_mask(5, 9),
    "popc.b32 %0, %1": lambda a, b, c: a.bit_count(),
    "clz.b32 %0, %3": lambda a, b, c: 32 - c.bit_length(),
    "bfind.u32 %0, %3": lambda a, b, c: c.bit_length() - 1,
    "brev.b32 %0, %1": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "dp4a.u32.s32 %0, %1, %2, %3": lambda a, b, c: (
        c + sum(byte(a, n) * signed(byte(b, n), 8) for n in range(4))
    ),
    "dp2a.hi.s32.u32 %0, %1, %2, %3": lambda a, b, c: (
        c + signed(a, 16) * byte(b, 2) + signed(a >> 16, 16) * byte(b, 3)
    ),
    "mul.hi.u32 %0, %1, %2": lambda a, b, c: a * b >> 32,
    "mad.hi.s32 %0, %1, %2, %3": lambda a, b, c: (signed(a) * signed(b) >> 32) + c,
    "mul24.lo.s32 %0, %1, %2": lambda a, b, c: signed(a, 24) * signed(b, 24),
    "sad.u32 %0, %1, %2, %3": lambda a, b, c: abs(a - b) + c,
    "rem.s32 %0, %1, 7": lambda a, b, c: int(np.fmod(signed(a), 7)),
    "cvt.sat.u8.s32 %0, %3": lambda a, b, c: min(max(signed(c), 0), 255),
    "cvt.s32.s8 %0, %1": lambda a, b, c: signed(a, 8),
    ".reg .b64 w; mul.wide.s32 w, %1, %2; mov.b64 {_, %0}, w": lambda a, b, c: (
        signed(a) * signed(b) >> 32
    ),
    ".reg .b64 w; mov.b64 w, {%1, %2}; mul.hi.u64 w, w, w; cvt.u32.u64 %0, w": lambda a, b, c: (
        (b << 32 | a) ** 2 >> 64
    ),
}


def test_integer_instructions(cupy):
    rows = np.random.default_rng(0).integers(0, 2**32, (128, 3 + len(INTEGERS)), np.uint32)
    rows[:40, 2] = range(40)
    rows[:4, :2] = [[0], [1], [2**31], [2**32 - 1]]
    inputs = '"r"(row[0]), "r"(row[1]), "r"(row[2])'
    lines = [
        f'asm("{{{text};}}" : "=r"(row[{n}]) : {inputs});' for n, text in enumerate(INTEGERS, 3)
    ]
    got = run(
        cupy, f"unsigned* row = out + t * {rows.shape[1]}; {' '.join(lines)}", rows, len(rows)
    )
    for column, (text, meaning) in zip(got.T[3:], INTEGERS.items()):
        assert column.tolist() == [meaning(*abc) % 2**32 for abc in rows[:, :3].tolist()], text


ROUNDINGS = {
    "__double2float_rn(1 + 0.75 * ulp)": 1 + 2**-23,
    "__double2float_rz(1 + 0.75 * ulp)": 1,
    "__double2float_ru(1 + 0.25 * ulp)": 1 + 2**-23,
    "__double2float_rd(-1 - 0.25 * ulp)": -1 - 2**-23,
    "__fadd_ru(one, 0.25 * ulp)": 1 + 2**-23,
    "__fadd_rn(one, 0.25 * ulp)": 1,
    "__dadd_rd(one, -1e-30)": 1 - 2**-53,
    "__int2float_rz(one * 16777219)": 16777218,
    "__int2float_rn(one * 16777219)": 16777220,
    "__double2int_rn(one * 2.5)": 2,
    "__double2int_ru(one * 2.5)": 3,
    "__double2int_rd(one * -2.5)": -3,
    "__double2int_rz(one * -2.5)": -2,
    "__double2int_rz(one * 1e30)": 2**31 - 1,
    "__float2uint_rz(-one)": 0,
    "__float2int_rz(sqrtf(-one))": 0,
    "fmin(sqrt(-one), 4.0)": 4,
    "fma(one + 0x1p-30, one - 0x1p-30, -1.0)": -(2**-60),
}


def test_roundings(cupy):
    lines = "".join(f"out[{n}] = {text};" for n, text in enumerate(ROUNDINGS))
    body = f"const double one = out[0], ulp = one * 0x1p-23; {lines}"
    assert dict(zip(ROUNDINGS, run(cupy, body, np.ones(len(ROUNDINGS))).tolist())) == ROUNDINGS


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_libdevice(cupy, dtype):
    x = np.append(np.geomspace(1e-9, 80, 124), [0, -0.5, np.inf, np.nan]).astype(dtype)
    body = """const auto x = out[t];
    out[t] = exp(x); out[128 + t] = log(x); out[256 + t] = log1p(x); out[384 + t] = 1 / x;"""
    got, wide = run(cupy, body, np.tile(x, (4, 1)), 128), x.astype(np.float64)
    with np.errstate(all="ignore"):
        want = np.array([np.exp(wide), np.log(wide), np.log1p(wide), 1 / wide], dtype)
    assert_array_equal(np.isnan(got), np.isnan(want))
    assert_array_max_ulp(got[~np.isnan(want)], want[~np.isnan(want)], 2)


# What thread t of 64 gets.
COLLECTIVES = {
    "__shfl_sync(~0u, t, 5)": lambda t: t & 32 | 5,
    "__shfl_sync(~0u, t, 5, 8)": lambda t: t & ~7 | 5,
    "__shfl_up_sync(~0u, t, 3)": lambda t: t - 3 if t % 32 >= 3 else t,
    "__shfl_down_sync(~0u, t, 3, 16)": lambda t: t + 3 if t % 16 < 13 else t,
    "__shfl_xor_sync(~0u, t * 1.0, 9)": lambda t: t ^ 9,
    "__shfl_xor_sync(t & 16 ? 0xffff0000 : 0xffff, t, 1)": lambda t: t ^ 1,
    "__ballot_sync(~0u, t % 2 && t < 36)": lambda t: 0xAAAAAAAA if t < 32 else 0xA,
    "__any_sync(~0u, t == 40)": lambda t: t >= 32,
    "__all_sync(~0u, t != 40)": lambda t: t < 32,
    "__match_any_sync(~0u, t / 8)": lambda t: 255 << (t & 24),
    "__syncthreads_count(t % 4 == 0)": lambda t: 16,
    "__syncthreads_or(t == 40)": lambda t: 1,
    "__syncthreads_and(t != 40)": lambda t: 0,
}


def test_collectives(cupy):
    body = "".join(f"out[{64 * n} + t] = {text};" for n, text in enumerate(COLLECTIVES))
    got = run(cupy, body, np.zeros((len(COLLECTIVES), 64), np.uint32), 64)
    for row, (text, meaning) in zip(got, COLLECTIVES.items()):
        assert row.tolist() == list(map(meaning, range(64))), text


def test_reductions_over_a_warp(monkeypatch):
    """Only on the rig, as older GPUs lack them."""
    body = "out[t] = __reduce_add_sync(~0u, t); out[32 + t] = __reduce_min_sync(~0u, int(t) - 5);"
    got = run(rig.pretend(monkeypatch), body, np.zeros(64, np.int32), 32)
    assert got.tolist() == [496] * 32 + [-5] * 32


def test_atomics_in_full_blocks_of_a_2d_grid(cupy):
    body = """__shared__ int count;
    if (!t) count = 0;
    __syncthreads();
    const int ticket = atomicAdd(&count, 1);
    __syncthreads();
    atomicAdd(out, ticket);
    atomicMax(out + 1, 10 * blockIdx.y + blockIdx.x);
    atomicMin(out + 2, -count);
    atomicOr(out + 3, 1 << t % 5);
    atomicAdd(out + 4, atomicCAS(out + 5, 0, 9) == 0);
    atomicAdd((float*)out + 6, 0.5f);
    asm volatile("red.add.s32 [%0], 2;" :: "l"(out + 7));"""
    got = run(cupy, body, np.zeros(8, np.int32), 1024, grid=(2, 3))
    half_count = np.float32(3072).view(np.int32)
    assert got.tolist() == [6 * sum(range(1024)), 21, -1024, 31, 1, 9, half_count, 12288]


def test_structs_vectors_local_arrays_tables_and_calls(cupy):
    before = """struct Plan { char step; long long start; short order[4]; };
    __constant__ int TABLE[] = {100, 200, 300, 400};
    __noinline__ __device__ int2 swapped(int2 pair) { return {pair.y, pair.x}; }"""
    body = """const int4 four = out[t];
    int own[] = {four.x, four.y, four.z, four.w};
    own[plan.order[t]] = plan.start + plan.step * TABLE[t];
    ((int2*)out)[2 * t] = swapped({own[0], own[1]});
    ((int2*)out)[2 * t + 1] = {own[2], own[3]};"""
    layout = np.dtype([("step", "i1"), ("start", "i8"), ("order", "i2", 4)], align=True)
    plan, out = np.array([(-1, 7, [3, 0, 1, 2])], layout), cupy.asarray(np.arange(8, dtype="i4"))
    kernel(cupy, "Plan plan, int4* out", body, before)((1,), (2,), (plan, out))
    assert out.get().tolist() == [1, 0, 2, -93, 5, -193, 6, 7]


def test_a_jump_table(cupy):
    body = r"""asm("{ table: .branchtargets two, one, two;\n brx.idx %1, table;\n"
    "one: mov.u32 %0, 10; bra end;\n two: mov.u32 %0, 20;\n end: }" : "=r"(out[t]) : "r"(t));"""
    assert run(cupy, body, np.zeros(3, np.int32), 3).tolist() == [20, 10, 20]


CUPYS_OWN = {
    "elementwise": lambda xp, x: xp.where(x > 0, xp.logaddexp(0.0, x), x * abs(x) / 3),
    "strided_copy": lambda xp, x: xp.ascontiguousarray(x.T[::-2]),
    "casts": lambda xp, x: (x * 9).astype("f2").astype("f4").astype("i2").astype("?"),
    "sum": lambda xp, x: x.sum(axis=0),
    "argmax": lambda xp, x: x.argmax(axis=1),
    "any": lambda xp, x: xp.isnan(x).any(),
    "mask": lambda xp, x: x[x > 1],
    "take": lambda xp, x: x[:, xp.arange(6, 0, -2)],
    "concatenate": lambda xp, x: xp.concatenate([x, xp.zeros_like(x), xp.full_like(x, 2)], axis=1),
}


@pytest.mark.parametrize("compute", CUPYS_OWN.values(), ids=CUPYS_OWN)
def test_cupys_own_kernels(cupy, compute):
    x = np.random.default_rng(0).normal(size=(300, 7))
    assert_allclose(compute(cupy, cupy.asarray(x)).get(), compute(np, x), rtol=1e-12)
