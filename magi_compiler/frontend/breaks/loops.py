"""Choosing which statements to leave to Python around a loop whose trip count depends on a tensor's size.

Compiled code would specialise on that count. The choice is made from the syntax, and a wrong guess only costs speed.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from magi_compiler.frontend.breaks import operands, variables
from magi_compiler.frontend.breaks.outline import FunctionOutline, Statement
from magi_compiler.frontend.breaks.variables import Names

_GROWING = ("append", "extend", "insert")
_SIZES = ("shape", "size")


class Loop(NamedTuple):
    statements: list[Statement]  # the statements to run in Python
    sequences: Names  # the variables whose length may depend on the trip count, if they hold a list or a tuple


def around(outline: FunctionOutline, statement: Statement) -> Loop:
    """Choose the statements that run in Python so that a loop whose count depends on a size is not unrolled.

    `statement` is such a loop, calls into one, or reads a list that one has built.
    """
    root = next((each for each in reversed(list(statement.lineage())) if isinstance(each.node, ast.For)), statement)
    inside = outline.within([root])
    loops = [each for each in inside if isinstance(each.node, ast.For)]
    loops = [each for each in loops if each in statement.lineage() or _counts_locals(each, outline)]
    in_python = {each for loop in loops for each in loop.lineage()}
    changing = variables.bound(root.node)
    indexing = [each for each in inside if _is_indexed_by(each, changing) and in_python.issuperset(_loops_around(each))]
    grown = frozenset(name for node in variables.own_nodes(root.node) for name in _grown_by(node))
    return Loop([statement, *loops, *indexing], (grown | variables.bound(*statement.own_parts)) & outline.locals)


def _counts_locals(loop: Statement, outline: FunctionOutline) -> bool:
    """Whether a loop is over a `range` of local numbers, as for tiles. A loop over layers is better unrolled."""
    iterable = loop.node.iter
    if not (isinstance(iterable, ast.Call) and getattr(iterable.func, "id", None) == "range"):
        return False
    owners = (node.value for node in ast.walk(iterable) if isinstance(node, ast.Attribute) and node.attr not in _SIZES)
    return bool((variables.read(iterable) - variables.read(*owners)) & outline.locals)


def _loops_around(statement: Statement) -> Iterator[Statement]:
    return (each for each in statement.lineage() if isinstance(each.node, ast.For))


def _is_indexed_by(statement: Statement, names: Names) -> bool:
    """Whether the statement is `y = x[...]` indexed by `names`. In Python it is cheap, and guards no index."""
    value = statement.node.value if isinstance(statement.node, ast.Assign) else None
    return isinstance(value, ast.Subscript) and bool(variables.read(value.slice) & names)


def _grown_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Attribute) and node.attr in _GROWING:
        yield from variables.read(operands.as_written(node.value))
    elif isinstance(node, ast.AugAssign):
        yield from variables.bound(node.target)
    elif isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp | ast.List | ast.Tuple):
        yield from variables.bound(node) & variables.read(node)  # as in `rows = rows + [row]`
