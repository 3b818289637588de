"""The C++ for PTX's operands.

A register is a local variable that holds unsigned bits. Each instruction casts them to its type.
"""

import re
from dataclasses import dataclass

from tests.rigs._cuda.ptx import UnsupportedPtx, literal

WINDOWS = {"shared": "SHARED", "local": "LOCAL", "param": "PARAMETERS", "const": "CONSTANTS"}
"""The spaces whose addresses are offsets, and their names in `kernel.h`."""

SHARED_START = 1024
"""The first address of a block's shared memory. Since compute capability 8.0, it is not 0."""

_VECTORS = {
    "tid": "thread_index",
    "ntid": "block_size",
    "ctaid": "block_index",
    "nctaid": "grid_size",
}
_SPECIAL = {
    "WARP_SZ": "32",
    "%laneid": "running.lane",
    "%warpid": "running.warp",
    "%lanemask_eq": "(1u << running.lane)",
    "%lanemask_lt": "((1u << running.lane) - 1)",
    "%lanemask_le": "((2u << running.lane) - 1)",
    "%lanemask_gt": "(~1u << running.lane)",
    "%lanemask_ge": "(~0u << running.lane)",
    "%dynamic_smem_size": "running.dynamic_shared_bytes",
    **{f"%{ptx}.{a}": f"running.{ours}.{a}" for ptx, ours in _VECTORS.items() for a in "xyz"},
}


def identifier(name):
    """The prefix keeps PTX's names apart from those of C++ and of `kernel.h`."""
    return "ptx_" + name.replace("%", "_")


def start_of(space):
    return SHARED_START if space == "shared" else 0


def bit_count(type_):
    return int(type_[1:])


def unsigned(type_):
    """The C++ type that holds the bits of a PTX type."""
    return "pred" if type_ == "pred" else f"u{bit_count(type_)}"


@dataclass(frozen=True)
class Scope:
    """What the names in one function stand for."""

    registers: set[str]
    addresses: dict[str, str]
    """Each variable's address within its space."""
    call_buffers: set[str]
    """The variables that carry a call's arguments and results. They are C++ arrays."""
    jump_tables: dict[str, list[str]]
    functions: set[str]

    def bits(self, operand):
        if operand in self.registers:
            return identifier(operand)
        if (number := literal(operand)) is not None:
            return f"{number % 2**64:#x}ull"
        if known := self.addresses.get(operand) or _SPECIAL.get(operand):
            return known
        if operand.startswith("!"):
            return f"!{self.bits(operand[1:])}"
        if "+" in operand:
            return f"({' + '.join(self.bits(term.strip()) for term in operand.split('+'))})"
        raise UnsupportedPtx(f"unknown operand {operand}")

    def read(self, operand, type_):
        if type_.startswith("f"):
            return f"__builtin_bit_cast({type_}, {unsigned(type_)}({self.bits(operand)}))"
        return f"{type_}({self.bits(operand)})"

    def write(self, operand, type_, value):
        """A signed value is extended to the register's width, as PTX requires."""
        if operand == "_":
            return ""
        if type_.startswith("f"):
            return (
                f"{self.bits(operand)} = __builtin_bit_cast({unsigned(type_)}, {type_}({value}));"
            )
        return f"{self.bits(operand)} = {type_}({value});"

    def pointer(self, operand, space, size):
        """A checked pointer to the `size` bytes at an operand such as `[base+8]`."""
        base, offset = re.fullmatch(r"\[\s*([^+\s]+)\s*\+?(.*)\]", operand).groups()
        if base in self.call_buffers:
            return f"({identifier(base)} + {offset or 0})"
        address = f"{self.bits(base)} + {offset or 0}"
        if space in WINDOWS:
            return f"locate_in({WINDOWS[space]}, {address} - {start_of(space)}, {size})"
        return f"locate({address}, {size})"
