"""Translate one kernel of a PTX module to C++, with the functions that it calls."""

from itertools import groupby

from tests.rigs._cuda.instructions import translate_instruction
from tests.rigs._cuda.operands import SHARED_START, Scope, identifier, unsigned
from tests.rigs._cuda.ptx import (
    Brace,
    Instruction,
    JumpTable,
    Label,
    Registers,
    UnsupportedPtx,
    Variable,
)


class _Layout:
    """The offsets of variables within one space."""

    def __init__(self, variables):
        self.variables, self.offsets, self.size = variables, {}, 0
        # Dynamic shared memory has no size, and comes last.
        for variable in sorted(variables, key=lambda variable: not variable.size):
            self.size += -self.size % variable.alignment
            self.offsets[variable.name] = self.size
            self.size += variable.size

    def contents(self):
        contents = bytearray(self.size)
        for variable in self.variables:
            start = self.offsets[variable.name]
            contents[start : start + variable.size] = variable.contents
        return contents


def translate(module, name):
    """The result defines `kernel`, a `Kernel` of `kernel.h`."""
    entry = module.functions[name]
    functions = _callees_first(module, entry)
    variables = [v for v in module.variables if any(v.name in f.words for f in functions)]
    variables += [s for f in functions for s in f.body if isinstance(s, Variable)]
    parameters = _Layout(entry.parameters)
    shared = _Layout([v for v in variables if v.space == "shared"])
    local = _Layout([v for v in variables if v.space == "local"])
    constants = _Layout([v for v in variables if v.space in ("const", "global")])

    offsets = parameters.offsets | shared.offsets | local.offsets | constants.offsets
    addresses = {name: f"{offset}ull" for name, offset in offsets.items()}
    addresses |= {name: f"{SHARED_START + offset}ull" for name, offset in shared.offsets.items()}
    for variable in constants.variables:
        # Each kernel has its own copy, which is right only for a table that nothing writes.
        if variable.contents is None:
            raise UnsupportedPtx(f"the variable {variable.name} has no initial value")
        if variable.space == "global":
            addresses[variable.name] = f"(address_of(CONSTANTS) + {offsets[variable.name]})"

    definitions = "\n".join(_function(f, module, addresses, f is entry) for f in functions)
    places = "".join(f"{{{offsets[p.name]}, {p.size}}}, " for p in entry.parameters)
    return f"""#include "instructions.h"
{definitions}
static const Parameter parameters[] = {{{places}{{0, 0}}}};
alignas(16) static u8 constants[] = {{{"".join(f"{byte}, " for byte in constants.contents())}0}};
extern "C" const Kernel kernel = {{
  .run_thread = {identifier(name)},
  .parameters = parameters,
  .constants = constants,
  .constant_bytes = {constants.size},
  .parameter_bytes = {parameters.size},
  .shared_bytes = {shared.size},
  .local_bytes = {local.size},
  .max_threads = {entry.max_threads},
}};
"""


def _callees_first(module, function):
    callees = [module.functions[name] for name in sorted(function.words & module.functions.keys())]
    needed = {f.name: f for callee in callees for f in _callees_first(module, callee)}
    return [*needed.values(), function]


def _function(function, module, addresses, is_entry):
    passed = [] if is_entry else [v.name for v in function.results + function.parameters]
    buffers = [s.name for s in function.body if isinstance(s, Variable) and s.space == "param"]
    registers = {name for s in function.body if isinstance(s, Registers) for name in s.names}
    jump_tables = {s.name: s.labels for s in function.body if isinstance(s, JumpTable)}
    scope = Scope(registers, addresses, {*passed, *buffers}, jump_tables, set(module.functions))
    arguments = ", ".join(f"u8* {identifier(name)}" for name in passed)
    lines = [f"static void {identifier(function.name)}({arguments}) {{"]
    for is_code, statements in groupby(function.body, lambda s: isinstance(s, Instruction)):
        if is_code:
            lines += _counted(statements, scope)
        else:
            lines += [_declaration(statement, function) for statement in statements]
    return "\n".join([*lines, "}"])


def _counted(instructions, scope):
    """Count the instructions before each jump. The count is the clock, and stops endless loops."""
    lines, count = [], 0
    for instruction in instructions:
        count += 1
        if instruction.opcode.startswith(("bra", "brx", "ret")):
            lines.append(f"count_instructions({count});")
            count = 0
        lines.append(translate_instruction(instruction, scope))
    return [*lines, f"running.instructions += {count};"] if count else lines


def _declaration(statement, function):
    match statement:
        case Brace(text):
            return text
        case Label(name):
            return f"{identifier(name)}:;"
        case Registers(type_, names):
            # C++ forbids a jump past an initialiser, but not past an assignment.
            used, type_ = (identifier(n) for n in names if n in function.words), unsigned(type_)
            return " ".join(f"{type_} {name}; {name} = {type_}(POISON);" for name in used)
        case Variable(space="param", name=name, size=size):
            return f"alignas(16) u8 {identifier(name)}[{size}];"
        case Variable() | JumpTable():
            return ""
