"""Find the byte-shuffle instructions of the processor that Numba compiles for.

We have LLVM compile a small shuffle, and search the assembly for the instruction that it chose.
The answer therefore respects both NUMBA_CPU_NAME and NUMBA_CPU_FEATURES.
"""

import re
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
from numba.core.registry import cpu_target

_ORDER = ", ".join(f"i32 {37 * lane % 64}" for lane in range(64))
_PROBE = f"""
define <64 x i8> @probe(<64 x i8> %old) {{
  %new = shufflevector <64 x i8> %old, <64 x i8> %old, <64 x i32> <{_ORDER}>
  ret <64 x i8> %new
}}
"""


@dataclass(frozen=True)
class Shuffle:
    lanes: int
    intrinsic: str | None
    """LLVM's name for the shuffle within each 16 bytes, or None if the processor has none."""
    permutes: bool = False
    """Whether bytes can also cross a whole 512-bit register (AVX-512 VBMI)."""


_BY_ASSEMBLY = {
    r"vpermb": Shuffle(64, "llvm.x86.avx512.pshuf.b.512", permutes=True),
    r"vpshufb.*zmm": Shuffle(64, "llvm.x86.avx512.pshuf.b.512"),
    r"vpshufb.*ymm": Shuffle(32, "llvm.x86.avx2.pshuf.b"),
    r"pshufb": Shuffle(16, "llvm.x86.ssse3.pshuf.b.128"),
    r"\btbl\b": Shuffle(16, "llvm.aarch64.neon.tbl1.v16i8"),
}


def shuffle_of(machine: Any) -> Shuffle:
    assembly = machine.emit_assembly(llvm.parse_assembly(_PROBE))
    found = (shuffle for sign, shuffle in _BY_ASSEMBLY.items() if re.search(sign, assembly))
    return next(found, Shuffle(16, None))


def _numba_machine() -> Any:
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return llvm.Target.from_triple(triple).create_target_machine(name, features)


SHUFFLE = shuffle_of(_numba_machine())
