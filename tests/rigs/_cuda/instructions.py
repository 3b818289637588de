"""The C++ for each PTX instruction. The functions that it calls are in `runtime/`.

An opcode such as `mul.wide.u32` or `add.rn.ftz.f32` has a name (`mul.wide`, `add`), types, and
options. Any word that is not a known type or option is part of the name, so an instruction with an
unknown modifier is unknown too.
"""

import re
from dataclasses import dataclass
from functools import partial

from tests.rigs._cuda.operands import WINDOWS, Scope, bit_count, identifier, start_of, unsigned
from tests.rigs._cuda.ptx import UnsupportedPtx, items

_TYPE = re.compile(r"[bus](8|16|32|64)|f(16|32|64)|pred")
_DIRECTED_ROUNDINGS = {"rz": "TOWARD_ZERO", "rm": "DOWNWARD", "rp": "UPWARD"}
_TO_WHOLE_NUMBER = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
# These change nothing where one thread runs at a time and there are no caches.
_HINTS = re.compile(
    r"uni|aligned|nc|ca|cg|cs|lu|cv|wb|wt|L[12]::\w+|volatile|weak|relaxed|acquire|release|acq_rel"
    r"|sc|cta|gl|gpu|sys"
)
_OPTIONS = {"ftz", "rn", "v2", "v4", "global", *WINDOWS, *_DIRECTED_ROUNDINGS, *_TO_WHOLE_NUMBER}


@dataclass(frozen=True)
class Operation:
    name: str
    types: list[str]
    options: set[str]
    operands: list[str]
    scope: Scope

    @property
    def type(self):
        return self.types[-1]

    @property
    def space(self):
        return next(iter(self.options & {"global", *WINDOWS}), None)

    @property
    def rounding(self):
        return next((way for word, way in _DIRECTED_ROUNDINGS.items() if word in self.options), "")

    def read(self, position, type_=None):
        type_ = type_ or self.type
        return self._as_float_options_ask(self.scope.read(self.operands[position], type_), type_)

    def write(self, value, type_=None):
        type_ = type_ or self.type
        value = self._as_float_options_ask(f"{type_}({value})", type_)
        statement = self.scope.write(self.operands[0], type_, value)
        return f"Rounding way({self.rounding}); {statement}" if self.rounding else statement

    def _as_float_options_ask(self, value, type_):
        if self.rounding:
            value = f"opaque({value})"
        return f"flushed({value})" if "ftz" in self.options and type_ == "f32" else value


def translate_instruction(instruction, scope):
    name, types, options = [], [], set()
    for word in instruction.opcode.replace("shared::cta", "shared").split("."):
        if _TYPE.fullmatch(word):
            types.append(word.replace("b", "u"))
        elif word in _OPTIONS:
            options.add(word)
        elif not _HINTS.fullmatch(word):
            name.append(word)
    operation = Operation(".".join(name), types, options, instruction.operands, scope)
    kind = types[-1][0] if types else None
    translator = _BY_KIND_OF_TYPE.get(kind, {}).get(operation.name) or _ANY.get(operation.name)
    if not translator:
        raise UnsupportedPtx(f"unknown instruction {instruction.opcode}")
    guard = f"if ({scope.bits(instruction.guard)}) " if instruction.guard else ""
    return f"{guard}{{ {translator(operation)} }}"


def _formula(expression, signature=""):
    """An instruction that computes its first operand from the others: {0}, {1} and so on.

    `signature` gives the operands' types, where they are not all the instruction's last type `T`.
    `FIRST` is the instruction's first type, and `WIDE` has twice the bits of `T`.
    """

    def translate(op):
        named = {"T": op.type, "FIRST": op.types[0]}
        if "WIDE" in signature:
            named["WIDE"] = f"{op.type[0]}{2 * bit_count(op.type)}"
        types = [named.get(word, word) for word in signature.split()]
        types = types or [op.type] * len(op.operands)
        arguments = [op.read(position, types[position]) for position in range(1, len(op.operands))]
        return op.write(expression.format(*arguments, **named), types[0])

    return translate


def _compare(expression, joiner, op):
    results = op.operands[0].split("|")
    other = f" {joiner} {op.read(3, 'pred')}" if joiner else ""
    holds = expression.format(op.read(1), op.read(2))
    writes = map(op.scope.write, results, ["pred"] * 2, [f"holds{other}", f"!holds{other}"])
    return f"const pred holds = {holds}; {' '.join(writes)}"


def _comparisons(expressions):
    joiners = {"": "", ".and": "&", ".or": "|", ".xor": "^"}
    return {
        f"setp.{name}{suffix}": partial(_compare, expression, joiner)
        for name, expression in expressions.items()
        for suffix, joiner in joiners.items()
    }


def _convert(op, saturate=False):
    (new, old), value = op.types, op.read(1)
    for option in op.options & _TO_WHOLE_NUMBER.keys():
        value = f"__builtin_{_TO_WHOLE_NUMBER[option]}({value})"
    if new.startswith("f"):
        value = f"within_0_and_1({value})" if saturate else value
    elif old.startswith("f"):
        value = f"to_integer<{new}, {old}>({value})"
    elif saturate:
        value = f"clamped<{new}>(s128({value}))"
    return op.write(value, new)


def _convert_address(sign, op):
    start = f"address_of({WINDOWS[op.space]})" if op.space in WINDOWS else "0"
    return op.write(f"{op.read(1)} {sign} ({start} - {start_of(op.space)})")


def _move(op):
    """A list on either side is the value's equal parts, the lowest first."""
    scope, (targets, sources) = op.scope, map(items, op.operands)
    if len(targets) == len(sources) == 1:
        return op.write(op.read(1))
    width = bit_count(op.type) // max(len(targets), len(sources))
    if len(sources) > 1:
        parts = [f"u64({scope.read(s, f'u{width}')}) << {n * width}" for n, s in enumerate(sources)]
        return op.write(" | ".join(parts))
    writes = [scope.write(t, f"u{width}", f"whole >> {n * width}") for n, t in enumerate(targets)]
    return f"const u64 whole = {op.read(1)}; {' '.join(writes)}"


def _cells(op, address, type_, count=1):
    pointer = op.scope.pointer(address, op.space, count * bit_count(type_) // 8)
    return f"{type_}* const cells = ({type_}*){pointer};"


def _load(op):
    targets, type_ = items(op.operands[0]), op.type.replace("f", "u")
    writes = [op.scope.write(target, type_, f"cells[{n}]") for n, target in enumerate(targets)]
    return " ".join([_cells(op, op.operands[1], type_, len(targets)), *writes])


def _store(op):
    sources, type_ = items(op.operands[1]), unsigned(op.type)
    writes = [f"cells[{n}] = {op.scope.read(source, type_)};" for n, source in enumerate(sources)]
    return " ".join([_cells(op, op.operands[0], type_, len(sources)), *writes])


def _update(expression, op):
    """`atom` also gives the old value, in an operand before the address. `red` does not."""
    at = int(op.name.startswith("atom"))
    new = expression.format(*(op.read(position) for position in range(at + 1, len(op.operands))))
    if op.type == "f32" and op.name.endswith("add") and op.space != "shared":
        # In global memory this sum always flushes subnormal numbers.
        new = f"flushed(flushed(old) + flushed({op.read(at + 1)}))"
    update = f"const {op.type} old = *cells; *cells = {new};"
    return f"{_cells(op, op.operands[at], op.type)} {update} {op.write('old') if at else ''}"


def _barrier(op):
    if op.operands != ["0"]:
        raise UnsupportedPtx(f"unknown instruction {op.name} {', '.join(op.operands)}")
    return "wait_for_block(__LINE__, false);"


def _counting_barrier(expression, op):
    if op.operands[1:-1] != ["0"]:
        raise UnsupportedPtx(f"unknown instruction {op.name} {', '.join(op.operands)}")
    return op.write(expression.format(op.read(2, "pred")))


def _shuffle(mode, op):
    target, _, in_range = op.operands[0].partition("|")
    value, lane, bounds, members = (op.read(position) for position in range(1, 5))
    return (
        f"const Shuffled got = shuffle({mode}, {value}, {lane}, {bounds}, {members}); "
        + op.scope.write(target, "u32", "got.value")
        + op.scope.write(in_range or "_", "pred", "got.in_range")
    )


def _jump_by_table(op):
    labels = op.scope.jump_tables[op.operands[1]]
    cases = "".join(f"case {n}: goto {identifier(label)}; " for n, label in enumerate(labels))
    return f"switch ({op.read(0, 'u32')}) {{ {cases}default: trap(); }}"


def _call(op):
    """The operands are an optional list of results, the function, and a list of arguments."""
    function = next(operand for operand in op.operands if not operand.startswith("("))
    if function not in op.scope.functions:
        raise UnsupportedPtx(f"unknown function {function}")
    buffers = [item for operand in op.operands if operand != function for item in items(operand)]
    return f"{identifier(function)}({', '.join(map(identifier, buffers))});"


_ORDERS = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_ORDERS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_REDUCTIONS = {
    "add": "a + b",
    "min": "least(a, b)",
    "max": "greatest(a, b)",
    **{name: f"a {sign} b" for name, sign in _LOGIC.items()},
}
_UPDATES = {
    "add": "old + {0}",
    "min": "least(old, {0})",
    "max": "greatest(old, {0})",
    "exch": "{0}",
    "cas": "old == {0} ? {1} : old",
    "inc": "old >= {0} ? 0 : old + 1",
    "dec": "old == 0 || old > {0} ? {0} : old - 1",
    **{name: f"old {sign} {{0}}" for name, sign in _LOGIC.items()},
}

_PREDICATE = {
    "not": _formula("!{0}"),
    **{name: _formula(f"{{0}} {sign} {{1}}") for name, sign in _LOGIC.items()},
    "vote.sync.any": _formula("ballot({0}, {1}) != 0", "T T u32"),
    "vote.sync.all": _formula("ballot(!{0}, {1}) == 0", "T T u32"),
    "bar.red.or": partial(_counting_barrier, "wait_for_block(__LINE__, {0}) != 0"),
    "bar.red.and": partial(_counting_barrier, "wait_for_block(__LINE__, !{0}) == 0"),
}

_INTEGER = {
    "add": _formula("{0} + {1}"),
    "sub": _formula("{0} - {1}"),
    "mul.lo": _formula("{0} * {1}"),
    "mul.hi": _formula("high_product({0}, {1})"),
    "mul.wide": _formula("{WIDE}({0}) * {1}", "WIDE T T"),
    "mad.lo": _formula("{0} * {1} + {2}"),
    "mad.hi": _formula("high_product({0}, {1}) + {2}"),
    "mad.wide": _formula("{WIDE}({0}) * {1} + {2}", "WIDE T T WIDE"),
    "mul24.lo": _formula("extract_field({0}, 0, 24) * extract_field({1}, 0, 24)"),
    "sad": _formula("greatest({0}, {1}) - least({0}, {1}) + {2}"),
    "div": _formula("quotient({0}, {1})"),
    "rem": _formula("{0} - quotient({0}, {1}) * {1}"),
    "neg": _formula("-{0}"),
    "abs": _formula("{0} < 0 ? -{0} : {0}"),
    "min": _formula("least({0}, {1})"),
    "max": _formula("greatest({0}, {1})"),
    "not": _formula("~{0}"),
    **{name: _formula(f"{{0}} {sign} {{1}}") for name, sign in _LOGIC.items()},
    "lop3": _formula("look_up_bits({0}, {1}, {2}, {3})"),
    "shl": _formula("shift_left({0}, {1})", "T T u32"),
    "shr": _formula("shift_right({0}, {1})", "T T u32"),
    "shf.l.wrap": _formula("joined({0}, {1}) << ({2} & 31) >> 32"),
    "shf.l.clamp": _formula("joined({0}, {1}) << least({2}, 32u) >> 32"),
    "shf.r.wrap": _formula("joined({0}, {1}) >> ({2} & 31)"),
    "shf.r.clamp": _formula("joined({0}, {1}) >> least({2}, 32u)"),
    "bfe": _formula("extract_field({0}, {1}, {2})", "T T u8 u8"),
    "bfi": _formula("insert_field({0}, {1}, {2}, {3})", "T T T u8 u8"),
    "popc": _formula("__builtin_popcountll({0})", "u32 T"),
    "clz": _formula("BITS<{T}> - 1 - highest_bit({0})", "u32 T"),
    "bfind": _formula("highest_bit({0})", "u32 T"),
    "bfind.shiftamt": _formula("shift_to_top({0})", "u32 T"),
    "brev": _formula("reversed({0})"),
    "prmt": _formula("permute_bytes({0}, {1}, {2})"),
    "dp4a": _formula("dot_of_bytes({0}, {1}) + {2}", "u32 FIRST T u32"),
    "dp2a.lo": _formula("dot_of_halves({0}, {1}, 0) + {2}", "u32 FIRST T u32"),
    "dp2a.hi": _formula("dot_of_halves({0}, {1}, 2) + {2}", "u32 FIRST T u32"),
    **_comparisons(
        {
            n: f"{{0}} {sign} {{1}}"
            for n, sign in (_ORDERS | _UNSIGNED_ORDERS | {"ne": "!="}).items()
        }
    ),
    **{f"shfl.sync.{m}": partial(_shuffle, m.upper()) for m in ("up", "down", "bfly", "idx")},
    "vote.sync.ballot": _formula("ballot({0}, {1})", "T pred u32"),
    "match.any.sync": _formula("lanes_with({0}, {1})", "u32 T u32"),
    **{
        f"redux.sync.{name}": _formula(
            f"reduce({{0}}, {{1}}, [](auto a, auto b) {{{{ return {e}; }}}})"
        )
        for name, e in _REDUCTIONS.items()
    },
    # Each thread runs alone, which CUDA allows wherever nothing makes a warp meet.
    "activemask": _formula("1u << running.lane"),
    "bar.red.popc": partial(_counting_barrier, "wait_for_block(__LINE__, {0})"),
}

_FLOAT = {
    "add": _formula("canonical({0} + {1})"),
    "sub": _formula("canonical({0} - {1})"),
    "mul": _formula("canonical({0} * {1})"),
    "fma": _formula("canonical(fused({0}, {1}, {2}))"),
    **dict.fromkeys(["div", "div.full", "div.approx"], _formula("canonical({0} / {1})")),
    "rcp": _formula("canonical(1 / {0})"),
    "rcp.approx": _formula("rough(1 / {0})"),
    **dict.fromkeys(["sqrt", "sqrt.approx"], _formula("canonical({T}(__builtin_sqrt({0})))")),
    "rsqrt.approx": _formula("1 / __builtin_sqrt({0})"),
    "ex2.approx": _formula("__builtin_exp2({0})"),
    "lg2.approx": _formula("__builtin_log2({0})"),
    "tanh.approx": _formula("__builtin_tanh({0})"),
    "neg": _formula("-{0}"),
    "abs": _formula("__builtin_signbit({0}) ? -{0} : {0}"),
    "copysign": _formula("!__builtin_signbit({0}) == !__builtin_signbit({1}) ? {1} : -{1}"),
    "min": _formula("least_number({0}, {1})"),
    "max": _formula("-least_number(-{0}, -{1})"),
    **_comparisons(
        {
            **{name: f"{{0}} {sign} {{1}}" for name, sign in _ORDERS.items()},
            **{f"{n}u": f"unordered({{0}}, {{1}}) || {{0}} {s} {{1}}" for n, s in _ORDERS.items()},
            "ne": "{0} < {1} || {0} > {1}",
            "neu": "{0} != {1}",
            "nan": "unordered({0}, {1})",
            "num": "!unordered({0}, {1})",
        }
    ),
}

_BY_KIND_OF_TYPE = {"p": _PREDICATE, "u": _INTEGER, "s": _INTEGER, "f": _FLOAT}

_ANY = {
    "mov": _move,
    "selp": _formula("{2} ? {0} : {1}", "T T T pred"),
    "cvt": _convert,
    "cvt.sat": partial(_convert, saturate=True),
    "cvta": partial(_convert_address, "+"),
    "cvta.to": partial(_convert_address, "-"),
    "ld": _load,
    "st": _store,
    **{f"{k}.{name}": partial(_update, e) for k in ("atom", "red") for name, e in _UPDATES.items()},
    "bar.sync": _barrier,
    "barrier.sync": _barrier,
    "bar.warp.sync": lambda op: f"exchange(0, {op.read(0, 'u32')});",
    **dict.fromkeys(["membar", "fence", "prefetch.L1", "prefetch.L2"], lambda op: ""),
    "bra": lambda op: f"goto {identifier(op.operands[0])};",
    "brx.idx": _jump_by_table,
    "call": _call,
    "ret": lambda op: "return;",
    "trap": lambda op: "trap();",
}
