"""Table look-ups that stay in registers, for processors with AVX-512 VBMI.

One instruction can look an index up in a table that fills two registers. For a larger table, the
index is looked up in both halves, and its top bit chooses between the results. On other processors
these functions compile to nothing, so callers must check PERMUTES and use their portable paths.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .processor import SHUFFLE
from .vectors import F32, F64, I8, I32, I64, LINE_BYTES, TILE_ROWS, at, splat

PERMUTES = SHUFFLE.permutes
TABLE_SIZE = 256
SEARCH_ROWS = 64
_BYTES_AHEAD = 1024

_NAMES = {I8: ("qi", 8), F32: ("ps", 32), F64: ("pd", 64)}


def _vectors(element: Any) -> tuple[Any, Any]:
    """The types of a register of such elements, and of a register of indexes for them."""
    bits = _NAMES[element][1]
    return ir.VectorType(element, 512 // bits), ir.VectorType(ir.IntType(bits), 512 // bits)


def _load_table(builder: Any, address: Any, element: Any, size: int) -> list[Any]:
    vector, _ = _vectors(element)
    starts = range(0, LINE_BYTES * max(size // vector.count, 1), LINE_BYTES)
    return [builder.load(at(builder, address, vector, start), align=1) for start in starts]


def _select(builder: Any, table: list[Any], index: Any) -> Any:
    """In each lane, entry `index % entries` of the table, which is given as a list of registers."""
    vector = table[0].type
    if len(table) <= 2:
        name = f"llvm.x86.avx512.vpermi2var.{_NAMES[vector.element][0]}.512"
        signature = ir.FunctionType(vector, [vector, index.type, vector])
        permute = cgutils.get_or_insert_function(builder.module, signature, name)
        return builder.call(permute, [table[0], index, table[-1]])
    half = len(table) // 2
    top_bit = builder.and_(index, index.type([half * vector.count] * vector.count))
    low, high = (_select(builder, side, index) for side in (table[:half], table[half:]))
    return builder.select(builder.icmp_unsigned("==", top_bit, index.type(None)), low, high)


def _for_table_size(builder: Any, count: Any, least: int, emit: Callable[[int], None]) -> None:
    """Call `emit(size)` for each power of two from `least` to TABLE_SIZE.

    At run time, only the instructions for the first size that is at least `count` are run.
    """
    if least == TABLE_SIZE:
        emit(least)
        return
    with builder.if_else(builder.icmp_signed("<=", count, I64(least))) as (fits, larger):
        with fits:
            emit(least)
        with larger:
            _for_table_size(builder, count, 2 * least, emit)


def _procedure(emit: Callable[..., None], *arg_types: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if PERMUTES:
            emit(builder, *args)

    return types.void(*arg_types), build


def _look_up_tile(
    builder: Any, element: Any, indexes: Any, table: Any, count: Any, target: Any
) -> None:
    vector, index_type = _vectors(element)

    def emit(size: int) -> None:
        registers = _load_table(builder, table, element, size)
        with cgutils.for_range(builder, I64(TILE_ROWS // vector.count)) as loop:
            source = builder.add(indexes, builder.mul(loop.index, I64(vector.count)))
            index = builder.load(at(builder, source, ir.VectorType(I8, vector.count)), align=1)
            found = _select(builder, registers, builder.zext(index, index_type))
            line = builder.add(target, builder.mul(loop.index, I64(LINE_BYTES)))
            cell = at(builder, line, vector)
            if element == F32:
                found = builder.fadd(builder.load(cell, align=4), found)
            builder.store(found, cell, align=1)

    _for_table_size(builder, count, 2 * vector.count, emit)


@intrinsic
def add_permuted(_: Any, leaves: Any, values: Any, count: Any, sums: Any) -> Any:
    """`sums[row] += values[leaves[row]]` for a tile. `values` must be padded to TABLE_SIZE."""
    return _procedure(lambda b, *args: _look_up_tile(b, F32, *args), *[types.int64] * 4)


@intrinsic
def map_bytes(_: Any, codes: Any, table: Any, count: Any, target: Any) -> Any:
    """`target[row] = table[codes[row]]` for a tile. `table` must be padded to TABLE_SIZE."""
    return _procedure(lambda b, *args: _look_up_tile(b, I8, *args), *[types.int64] * 4)


def _prefetch_hint(builder: Any, address: Any) -> None:
    """Start to load an address, which need not be valid."""
    signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    # The constants mean: for reading, into every level of the cache, as data.
    builder.call(prefetch, [address, I32(0), I32(3), I32(1)])


def _search(
    builder: Any, element: Any, source: Any, rows: Any, heap: Any, depth: Any, band: Any, codes: Any
) -> None:
    vector, index_type = _vectors(element)
    lanes, item_size = vector.count, LINE_BYTES // vector.count
    one = index_type([1] * lanes)
    band = splat(builder, builder.fptrunc(band, element), lanes)
    first_leaf = builder.shl(one, splat(builder, builder.trunc(depth, one.type.element), lanes))
    # Each step of a search waits for the one before, so several searches are interleaved.
    nodes = [cgutils.alloca_once(builder, index_type) for _ in range(SEARCH_ROWS // lanes)]
    with cgutils.for_range_slice(builder, I64(0), rows, I64(SEARCH_ROWS)) as (row, _):
        start = builder.add(source, builder.mul(row, I64(item_size)))
        values = _load_table(builder, start, element, SEARCH_ROWS)
        for line in range(len(values)):
            _prefetch_hint(builder, at(builder, start, I8, _BYTES_AHEAD + line * LINE_BYTES))
        for node in nodes:
            builder.store(one, node)
        for at_depth in range(8):
            with builder.if_then(builder.icmp_signed(">", depth, I64(at_depth))):
                first = (1 << at_depth) // lanes * LINE_BYTES
                cuts = _load_table(builder, builder.add(heap, I64(first)), element, 1 << at_depth)
                for node, value in zip(nodes, values):
                    index = builder.load(node)
                    below = builder.fcmp_ordered("<", _select(builder, cuts, index), value)
                    left = builder.add(index, index)
                    builder.store(builder.select(below, builder.or_(left, one), left), node)
        for k, (node, value) in enumerate(zip(nodes, values)):
            code = builder.add(builder.sub(builder.load(node), first_leaf), one)
            present = builder.or_(
                builder.fcmp_ordered(">", value, band),
                builder.fcmp_ordered("<", value, builder.fneg(band)),
            )
            narrow = ir.VectorType(I8, lanes)
            code = builder.trunc(builder.select(present, code, index_type(None)), narrow)
            builder.store(code, at(builder, builder.add(codes, row), narrow, k * lanes), align=1)


def _searcher(element: Any) -> Any:
    """Make an intrinsic that finds the one-byte codes of contiguous values by binary search.

    `rows` must be a multiple of SEARCH_ROWS.

    `heap` holds `2 ** depth - 1` cuts from index 1 on; the children of `i` are `2 * i` and
    `2 * i + 1`. NaN and magnitudes up to `band` get code 0.
    """

    def typer(_: Any, source: Any, rows: Any, heap: Any, depth: Any, band: Any, codes: Any) -> Any:
        arg_types = *[types.int64] * 4, types.float64, types.int64
        return _procedure(lambda b, *args: _search(b, element, *args), *arg_types)

    return intrinsic(typer)


search_singles, search_doubles = _searcher(F32), _searcher(F64)
