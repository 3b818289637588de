"""Turn a byte or a word for each row into masks, which have a bit for each row, and back."""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from .vectors import (
    I8,
    I16,
    I32,
    I64,
    MASK_BYTES,
    REGISTER,
    REGISTER_BYTES,
    at,
    interleave,
    store,
)


@njit(inline="always")
def _swap(low: Any, high: Any, shift: int, keep: int) -> Any:
    # Exchange the bits of `high` that `keep` marks with those `shift` places further up in `low`.
    moved = ((low >> shift) ^ high) & keep
    return low ^ (moved << shift), high ^ moved


@njit(inline="always")
def _store_transposed(target: int, stride: int, registers: Any) -> None:
    """At each byte, bit `i` of register `k` of the eight becomes bit `k` of register `i`."""
    v0, v1, v2, v3, v4, v5, v6, v7 = registers
    v0, v1 = _swap(v0, v1, 1, 0x5555555555555555)
    v2, v3 = _swap(v2, v3, 1, 0x5555555555555555)
    v4, v5 = _swap(v4, v5, 1, 0x5555555555555555)
    v6, v7 = _swap(v6, v7, 1, 0x5555555555555555)
    v0, v2 = _swap(v0, v2, 2, 0x3333333333333333)
    v1, v3 = _swap(v1, v3, 2, 0x3333333333333333)
    v4, v6 = _swap(v4, v6, 2, 0x3333333333333333)
    v5, v7 = _swap(v5, v7, 2, 0x3333333333333333)
    for i, (low, high) in enumerate(((v0, v4), (v1, v5), (v2, v6), (v3, v7))):
        low, high = _swap(low, high, 4, 0x0F0F0F0F0F0F0F0F)
        store(target + i * stride, low)
        store(target + (i + 4) * stride, high)


def _eight(builder: Any, context: Any, registers: list[Any]) -> Any:
    return context.make_tuple(builder, types.UniTuple(REGISTER, 8), registers)


@intrinsic
def _load_eight(_: Any, address: Any, stride: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = [builder.add(args[0], builder.mul(args[1], I64(i))) for i in range(8)]
        loaded = [builder.load(at(builder, place, REGISTER.vector), align=1) for place in places]
        return _eight(builder, context, loaded)

    return types.UniTuple(REGISTER, 8)(types.int64, types.int64), build


@njit
def transpose_bytes(source: int, target: int) -> None:
    """Turn a byte for each row into a mask for each bit of those bytes, or the reverse."""
    for offset in range(0, MASK_BYTES, REGISTER_BYTES):
        _store_transposed(target + offset, MASK_BYTES, _load_eight(source + offset, MASK_BYTES))


@intrinsic
def _fetch_words(_: Any, table: Any, codes: Any, row: Any) -> Any:
    """Eight registers of `table[codes[r]]`. Register `i` starts at row `row + i * MASK_BYTES`.

    Each 16 bytes of a register hold the words of two neighbouring rows, interleaved byte by byte.
    The next 16 bytes are for the rows 16 later.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def words(first: int) -> Any:
            found = REGISTER.vector(ir.Undefined)
            for lane in range(REGISTER_BYTES // 16):
                row = builder.add(args[2], I64(first + 16 * lane))
                code = builder.zext(builder.load(builder.gep(args[1], [row])), I64)
                cell = at(builder, builder.add(args[0], builder.shl(code, I64(3))), I64)
                found = builder.insert_element(found, builder.load(cell, align=1), I32(2 * lane))
            return found

        firsts = range(0, 8 * MASK_BYTES, MASK_BYTES)
        zipped = [interleave(builder, words(first), words(first + 1), I8)[0] for first in firsts]
        return _eight(builder, context, [builder.bitcast(v, REGISTER.vector) for v in zipped])

    return types.UniTuple(REGISTER, 8)(types.int64, codes, types.int64), build


@intrinsic
def _store_pairs_transposed(_: Any, target: Any, stride: Any, registers: Any) -> Any:
    """Within each 16 bytes, byte pair `i` of register `k` becomes pair `k` of register `i`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows = [builder.extract_value(args[2], i) for i in range(8)]
        for _ in range(3):
            rows = [v for i in range(4) for v in interleave(builder, rows[i], rows[i + 4], I16)]
        for i, row in enumerate(rows):
            place = builder.add(args[0], builder.mul(args[1], I64(i)))
            builder.store(row, at(builder, place, row.type), align=1)

    return types.void(types.int64, types.int64, registers), build


@njit
def transpose_words(table: int, codes: Any, scratch: int, masks: int) -> None:
    """Make 64 masks: mask `k` has bit `k` of each row's word, which is `table[codes[row]]`.

    `scratch` has room for 64 registers.
    """
    for offset in range(0, MASK_BYTES, REGISTER_BYTES):
        for pair in range(8):
            words = _fetch_words(table, codes, offset + 2 * pair)
            _store_transposed(scratch + pair * REGISTER_BYTES, 8 * REGISTER_BYTES, words)
        for bit in range(8):
            pairs = _load_eight(scratch + 8 * bit * REGISTER_BYTES, REGISTER_BYTES)
            _store_pairs_transposed(masks + bit * MASK_BYTES + offset, 8 * MASK_BYTES, pairs)
