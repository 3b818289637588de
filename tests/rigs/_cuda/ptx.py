"""Parse the PTX that NVRTC writes."""

import math
import re
from dataclasses import dataclass


class UnsupportedPtx(Exception):
    pass


@dataclass(frozen=True)
class Variable:
    """A named piece of memory."""

    space: str
    name: str
    alignment: int
    size: int
    """In bytes. It is 0 for dynamic shared memory."""
    contents: bytes | None


@dataclass(frozen=True)
class Registers:
    type: str
    names: list[str]


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class JumpTable:
    name: str
    labels: list[str]


@dataclass(frozen=True)
class Brace:
    text: str


@dataclass(frozen=True)
class Instruction:
    guard: str | None
    opcode: str
    operands: list[str]


@dataclass(frozen=True)
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    max_threads: int
    body: list[Variable | Registers | Label | JumpTable | Brace | Instruction]
    words: set[str]
    """Every name that the body mentions."""


@dataclass(frozen=True)
class Module:
    functions: dict[str, Function]
    variables: list[Variable]


_IGNORED = re.compile(r"//.*|^\s*\.(?:loc|file|pragma)\s.*", re.MULTILINE)
_FUNCTION_HEAD = re.compile(
    r"\.(?:entry|func)\s+(?:\((?P<results>[^)]*)\)\s*)?(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)\{"
)
_MODULE_VARIABLE = re.compile(r"^(?:\.\w+ )?(\.(?:global|const|shared)\s[^;]*);", re.MULTILINE)
_VARIABLE = re.compile(
    r"\.(?P<space>\w+)\s+(?:\.align (?P<alignment>\d+)\s+)?\.[busf](?P<bits>\d+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+)?\.align \d+\s+)?"
    r"(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{?(?P<values>[^}]*)\}?)?"
)
_STATEMENT = re.compile(
    r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?:\s*\.branchtargets(?P<targets>[^;]*);)?"
    r"|(?P<text>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


def parse(text):
    text = _IGNORED.sub("", text)
    functions = [_function(head) for head in _FUNCTION_HEAD.finditer(text)]
    variables = [_variable(found) for found in _MODULE_VARIABLE.findall(text)]
    return Module({function.name: function for function in functions}, variables)


def items(operand):
    """The parts of a list such as `{a, b}` or `(a, b)`. A lone operand is a list of one."""
    return [item.strip() for item in operand.strip("{}()").split(",") if item.strip()]


def literal(text):
    """An integer's value or a float's bits, or None if `text` is neither."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0)
    return None


def _function(head):
    body, depth, end = [], 1, head.end()
    while depth:
        found = _STATEMENT.match(head.string, end)
        depth += {"{": 1, "}": -1}.get(found["brace"], 0)
        end = found.end()
        if depth and found["text"] != "":
            body.append(_statement(found))
    bounds = re.search(r"\.maxntid ([\d, ]+)", head["directives"])
    return Function(
        name=head["name"],
        results=[_variable(text) for text in items(head["results"] or "")],
        parameters=[_variable(text) for text in items(head["parameters"] or "")],
        max_threads=math.prod(map(int, items(bounds[1]))) if bounds else 1024,
        body=body,
        words=set(re.findall(r"[\w$%]+", head.string[head.end() : end])),
    )


def _statement(found):
    if found["brace"]:
        return Brace(found["brace"])
    if found["targets"]:
        return JumpTable(found["label"], items(found["targets"]))
    if found["label"]:
        return Label(found["label"])
    text = found["text"].strip()
    if text.startswith(".reg"):
        return _registers(text)
    if text.startswith("."):
        return _variable(text)
    guard, opcode, operands = _INSTRUCTION.fullmatch(text).groups()
    return Instruction(guard, opcode, [operand.strip() for operand in _OPERAND.findall(operands)])


def _registers(text):
    type_, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL).groups()
    if numbered := re.fullmatch(r"(.*)<(\d+)>", names):
        return Registers(type_, [f"{numbered[1]}{n}" for n in range(int(numbered[2]))])
    return Registers(type_, items(names))


def _variable(text):
    found = _VARIABLE.fullmatch(text.strip())
    values = [literal(value) for value in items(found["values"] or "")] if found else []
    if not found or None in values:
        raise UnsupportedPtx(f"unknown declaration {text.strip()}")
    width = int(found["bits"]) // 8
    count = 1 if found["count"] is None else int(found["count"] or 0)
    contents = b"".join((value % 256**width).to_bytes(width, "little") for value in values)
    return Variable(
        space=found["space"],
        name=found["name"],
        alignment=int(found["alignment"] or width),
        size=width * count,
        contents=contents.ljust(width * count, b"\0") if values else None,
    )
