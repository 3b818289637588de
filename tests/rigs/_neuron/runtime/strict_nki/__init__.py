"""A strict NumPy model of the NKI calls that we use, by AWS's rules for NeuronCore-v2.

It runs a kernel's real source and counts its cycles. Whatever it does not model is an error.
"""

import ast
import builtins
import sys

from . import isa, language
from .core import Core, running
from .rules import Page, Violation, require, restrict
from .tensor import Tensor

__all__ = ["Violation", "count", "isa", "jit", "language", "load", "simulate"]

# Narrower than the compiler's subset of Python (nki/get-started/nki-language-guide.rst).
_SYNTAX = (
    *(ast.Module, ast.Import, ast.alias, ast.FunctionDef, ast.arguments, ast.arg, ast.Return),
    *(ast.Assign, ast.For, ast.If, ast.Expr, ast.Call, ast.keyword, ast.Constant, ast.Name),
    *(ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.expr_context, ast.BinOp),
    *(ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Compare, ast.Gt, ast.Lt, ast.Eq),
)


def jit(function):
    return function


def load(path):
    """The names that a kernel's file defines, with this package standing in for `nki`."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        require(
            not isinstance(node, ast.Is | ast.IsNot),
            "`is` is outside the Python subset",
            Page.MIGRATION,
        )
        restrict(isinstance(node, _SYNTAX), f"{type(node).__name__} is outside the Python subset")
        require(
            not getattr(node, "kwonlyargs", 0),
            "keyword-only is outside the Python subset",
            Page.MIGRATION,
        )

    def only_nki(name, *_):
        restrict(name.split(".")[0] == "nki", f"a kernel cannot import {name}")
        return sys.modules[__name__]

    names = {"__builtins__": vars(builtins) | {"__import__": only_nki}}
    exec(compile(tree, path, "exec"), names)
    return names


def _run(kernel, arrays):
    core = Core()
    token = running.set(core)
    try:
        result = kernel(**{name: Tensor.of_input(array) for name, array in arrays.items()})
    finally:
        running.reset(token)
    require(
        result.buffer == language.shared_hbm,
        "a kernel's result must be in shared_hbm",
        Page.MIGRATION,
    )
    restrict(result.dtype == language.float32, "only float32 results are modelled")
    return result.read().copy(), core


def simulate(kernel):
    return lambda **arrays: _run(kernel, arrays)[0]


def count(kernel, **arrays):
    """The `Core` after one run, with its instructions and cycles."""
    return _run(kernel, arrays)[1]
