"""Vector primitives for Numba, written as portable LLVM IR.

LLVM lowers the generic vectors to AVX-512, AVX2 or NEON. Only `_shuffle_bytes` names an
instruction. Addresses are plain integers, and nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from .processor import SHUFFLE

MASK_BYTES = 128
TILE_ROWS = 8 * MASK_BYTES
LINE_BYTES = 64
REGISTER_BYTES = SHUFFLE.lanes

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


class Bits(types.Type):  # type: ignore[misc]
    """64-bit words that live in vector registers."""

    def __init__(self, byte_count: int) -> None:
        self.vector = ir.VectorType(I64, byte_count // 8)
        super().__init__(f"Bits{byte_count}")


register_model(Bits)(lambda manager, bits: models.PrimitiveModel(manager, bits, bits.vector))


def at(builder: Any, address: Any, pointee: Any, offset: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, I64(offset)), pointee.as_pointer())


def _pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return _pick(builder, one, one, [0] * lanes)


def _loader(bits: Bits) -> Any:
    def typer(_: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(at(builder, args[0], bits.vector), align=1)

        return bits(types.int64), build

    return intrinsic(typer)


load_mask = _loader(Bits(MASK_BYTES))
load_line = _loader(Bits(LINE_BYTES))
REGISTER = Bits(REGISTER_BYTES)


@intrinsic
def store(_: Any, address: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], at(builder, args[0], bits.vector), align=1)

    return types.void(types.int64, bits), build


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    """Give `Bits` an operator. An integer on the right stands for that value in every word."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            other = args[1] if right == left else splat(builder, args[1], left.vector.count)
            return getattr(builder, instruction)(args[0], other)

        return left(left, left if right == left else types.int64), build

    @overload(symbol, strict=False)
    def for_bits(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if isinstance(left, Bits) else None


_define(operator.and_, "and_")
_define(operator.or_, "or_")
_define(operator.xor, "xor")
_define(operator.lshift, "shl")
_define(operator.rshift, "lshr")


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """The address as a pointer that can be indexed."""
    pointer_type = types.CPointer(dtype.instance_type)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64, dtype), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Bring an address into the cache by an atomic load, which LLVM cannot remove.

    Prefetch hints would not do: the processor drops most of a long burst of them.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.load_atomic(at(builder, args[0], I8), "monotonic", align=1)

    return types.void(types.int64), build


@intrinsic
def float_bits(_: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], I32)

    return types.int32(types.float32), build


@intrinsic
def count_four_below(_: Any, address: Any, value: Any) -> Any:
    """How many of the four floats at `address`, of the type of `value`, are below it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cuts = builder.load(at(builder, args[0], ir.VectorType(args[1].type, 4)), align=4)
        below = builder.fcmp_ordered("<", cuts, splat(builder, args[1], 4))
        return builder.ctpop(builder.zext(builder.bitcast(below, ir.IntType(4)), I64))

    return types.int64(types.int64, value), build


def _shuffle_bytes(builder: Any, name: str | None, table: Any, index: Any) -> Any:
    """`table[index & 15]` within each 16 bytes, or 0 where the index is negative."""
    vector = table.type
    if name is None:
        result = vector(None)
        for lane in map(I32, range(vector.count)):
            at = builder.and_(builder.extract_element(index, lane), I8(15))
            result = builder.insert_element(result, builder.extract_element(table, at), lane)
        return builder.select(builder.icmp_signed("<", index, vector(None)), vector(None), result)
    if "neon" in name:
        # NEON gives 0 for any index over 15, so clear the bits that x86 ignores.
        index = builder.and_(index, vector([0x8F] * vector.count))
    shuffle = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector] * 2), name
    )
    return builder.call(shuffle, [table, index])


def interleave(builder: Any, first: Any, second: Any, unit: Any) -> list[Any]:
    """Zip two vectors by `unit` within each 16 bytes: the low halves, then the high halves."""
    per_16 = 128 // unit.width
    count = first.type.count * first.type.element.width // unit.width
    first, second = (builder.bitcast(v, ir.VectorType(unit, count)) for v in (first, second))
    return [
        _pick(
            builder,
            first,
            second,
            [i - i % per_16 + half + i % per_16 // 2 + i % 2 * count for i in range(count)],
        )
        for half in (0, per_16 // 2)
    ]


def emit_add_shuffled(builder: Any, lanes: int, name: str | None, args: Any) -> None:
    """The body of `add_shuffled`, separate so that tests can compile it for any processor."""
    leaves, tables, table_count, sums = args
    bytes_, words, floats = (
        ir.VectorType(*v) for v in [(I8, lanes), (I32, lanes // 4), (F32, lanes // 4)]
    )
    # Shuffle the rows first, so that they are in order again after `interleave`.
    order = [i % 4 * (lanes // 16) + i // 4 for i in range(lanes // 4)]
    # Two vectors of rows are taken at once: they share each table load, and fit 16 registers.
    indexes = [cgutils.alloca_once(builder, bytes_) for _ in range(2)]
    values = [[cgutils.alloca_once(builder, bytes_) for _ in range(4)] for _ in indexes]

    def look_up(table: Any, first: bool) -> None:
        for byte in range(4):
            row = builder.load(at(builder, table, ir.VectorType(I8, 16), 16 * byte), align=1)
            row = _pick(builder, row, row, [i % 16 for i in range(lanes)])
            for index, value in zip(indexes, values):
                found = _shuffle_bytes(builder, name, row, builder.load(index))
                builder.store(
                    found if first else builder.xor(builder.load(value[byte]), found), value[byte]
                )

    with cgutils.for_range(builder, I64(TILE_ROWS // (2 * lanes))) as rows:
        row = builder.mul(rows.index, I64(2 * lanes))
        for k, index in enumerate(indexes):
            fours = builder.load(at(builder, builder.add(leaves, row), words, k * lanes), align=1)
            builder.store(builder.bitcast(_pick(builder, fours, fours, order), bytes_), index)
        look_up(tables, first=True)
        with cgutils.for_range(builder, table_count, start=I64(1)) as later:
            for index in indexes:
                builder.store(builder.sub(builder.load(index), bytes_([16] * lanes)), index)
            look_up(builder.add(tables, builder.mul(later.index, I64(64))), first=False)
        target = builder.add(sums, builder.mul(row, I64(4)))
        for k, value in enumerate(values):
            b0, b1, b2, b3 = map(builder.load, value)
            halves = zip(interleave(builder, b0, b1, I8), interleave(builder, b2, b3, I8))
            quarters = [q for low, high in halves for q in interleave(builder, low, high, I16)]
            for q, quarter in enumerate(quarters):
                cell = at(builder, target, floats, (4 * k + q) * lanes)
                total = builder.fadd(builder.load(cell, align=4), builder.bitcast(quarter, floats))
                builder.store(total, cell, align=4)


@intrinsic
def add_shuffled(_: Any, leaves: Any, tables: Any, table_count: Any, sums: Any) -> Any:
    """`sums[row] += value[leaves[row]]` for a tile, with no gather. `leaves` has bytes below 128.

    Each table has the float32 values of 16 leaves, stored as their 16 first bytes, then their 16
    second bytes, and so on. Every value is XORed with the one in the same place of the table
    before. A row XORs together entry `leaf % 16` of tables 0 to `leaf // 16`, which cancels
    everything but its own leaf's value.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_add_shuffled(builder, SHUFFLE.lanes, SHUFFLE.intrinsic, args)

    return types.void(*[types.int64] * 4), build
