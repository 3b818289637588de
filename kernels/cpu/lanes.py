"""Float32 arithmetic for Numba on LANES rows at once, written as portable LLVM IR.

Each operation rounds as IEEE 754 says, so no result depends on the processor or on LANES. A
processor with no fused multiply-add calls the C library for it, which is slow.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from .processor import SHUFFLE
from .vectors import F32, I8, I32, I64, LINE_BYTES, at, splat

# LANES floats fill two registers, so that one load of a constant serves both.
LANES = SHUFFLE.lanes // 2
_HAS_MASK_REGISTERS = SHUFFLE.lanes == 64
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_BITS = ir.VectorType(ir.IntType(1), LANES)


class Lanes(types.Type):  # type: ignore[misc]
    """A value for each of LANES rows, in vector registers."""

    def __init__(self, name: str, vector: Any) -> None:
        self.vector = vector
        super().__init__(f"{name}{LANES}")


register_model(Lanes)(lambda manager, lanes: models.PrimitiveModel(manager, lanes, lanes.vector))
_floats = Lanes("Floats", _FLOATS)
# Without mask registers, `choose` reads the sign bit of a word in each lane.
_flags = Lanes("Flags", _BITS if _HAS_MASK_REGISTERS else _WORDS)


def _emitting(signature: Any, emit: Callable[..., Any]) -> Any:
    return signature, lambda context, builder, _, args: emit(builder, *args)


@intrinsic
def load_floats(_: Any, address: Any) -> Any:
    return _emitting(_floats(types.int64), lambda b, a: b.load(at(b, a, _FLOATS), align=4))


@intrinsic
def store_floats(_: Any, address: Any, floats: Any) -> Any:
    def emit(builder: Any, address: Any, floats: Any) -> None:
        builder.store(floats, at(builder, address, _FLOATS), align=4)

    return _emitting(types.void(types.int64, _floats), emit)


@intrinsic
def spread(_: Any, value: Any) -> Any:
    """The value in every lane."""
    return _emitting(_floats(types.float32), lambda b, value: splat(b, value, LANES))


@intrinsic
def add(_: Any, x: Any, y: Any) -> Any:
    return _emitting(_floats(_floats, _floats), lambda b, x, y: b.fadd(x, y))


@intrinsic
def multiply(_: Any, x: Any, y: Any) -> Any:
    return _emitting(_floats(_floats, _floats), lambda b, x, y: b.fmul(x, y))


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, rounded once."""

    def emit(builder: Any, *args: Any) -> Any:
        signature = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        fma = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fma.v{LANES}f32")
        return builder.call(fma, args)

    return _emitting(_floats(_floats, _floats, _floats), emit)


@intrinsic
def load_flags(_: Any, address: Any) -> Any:
    """The LANES bits at an address, low bit first, in the form that `choose` takes."""

    def emit(builder: Any, address: Any) -> Any:
        bits = builder.load(at(builder, address, ir.IntType(LANES)), align=1)
        if _HAS_MASK_REGISTERS:
            return builder.bitcast(bits, _BITS)
        to_sign = _WORDS([31 - lane for lane in range(LANES)])
        return builder.shl(splat(builder, builder.zext(bits, I32), LANES), to_sign)

    return _emitting(_flags(types.int64), emit)


@intrinsic
def choose(_: Any, flags: Any, yes: Any, no: Any) -> Any:
    def emit(builder: Any, flags: Any, yes: Any, no: Any) -> Any:
        is_set = flags if _HAS_MASK_REGISTERS else builder.icmp_signed("<", flags, _WORDS(None))
        return builder.select(is_set, yes, no)

    return _emitting(_floats(_flags, _floats, _floats), emit)


@intrinsic
def bytes_above(_: Any, address: Any, minus: Any, limit: Any) -> Any:
    """A bit for each of 64 unsigned bytes: whether `(byte - minus) % 256 > limit`."""

    def emit(builder: Any, address: Any, minus: Any, limit: Any) -> Any:
        line = builder.load(at(builder, address, ir.VectorType(I8, LINE_BYTES)), align=1)
        line = builder.sub(line, splat(builder, minus, LINE_BYTES))
        above = builder.icmp_unsigned(">", line, splat(builder, limit, LINE_BYTES))
        return builder.bitcast(above, I64)

    return _emitting(types.uint64(types.int64, types.uint8, types.uint8), emit)


@intrinsic
def opaque(_: Any, number: Any) -> Any:
    """The same number, but LLVM cannot see that. It keeps a loop from being unrolled."""

    def emit(builder: Any, number: Any) -> Any:
        return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [number], side_effect=False)

    return _emitting(types.int64(types.int64), emit)
