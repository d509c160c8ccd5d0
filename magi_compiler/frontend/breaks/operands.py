"""Hoisting operands into temporaries, so that a graph break in one call leaves the rest of its statement compiled.

`return helper(x * 2) + 1` becomes `a = helper; b = x * 2; c = a(b); return c + 1`. Everything is still evaluated once,
and in Python's order. Each *temporary* is assigned once and read once.
"""

import ast
import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch

from magi_compiler.frontend.breaks import variables

TEMPORARY = "magi_value"  # how the name of each temporary begins
# The fields that each kind of node always evaluates, in order, before it does anything itself.
_OPERANDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((ast.Assign, ast.Return, ast.Expr, ast.Attribute, ast.keyword), ("value",)),
    **dict.fromkeys((ast.Tuple, ast.List), ("elts",)),
    ast.If: ("test",),
    ast.AugAssign: ("value",),
    ast.BinOp: ("left", "right"),
    ast.UnaryOp: ("operand",),
    ast.Compare: ("left",),
    ast.Subscript: ("value", "slice"),
    ast.Call: ("func", "args", "keywords"),
}
_UNMOVABLE = (ast.Starred, ast.Slice, ast.GeneratorExp, ast.Lambda, ast.JoinedStr)


def lower(block: list[ast.stmt], fixed: Collection[str]) -> None:
    """Hoist each statement's operands, in place. `fixed` names are surely bound, and no callee can rebind them."""
    lowered: list[ast.stmt] = []
    for statement in block:
        for inner in variables.bodies(statement):
            lower(inner, fixed)
        lowering = _Lowering(fixed)
        if _can_lower(statement, fixed):
            lowering.open(statement)
        lowered += [*lowering.made, statement]
    block[:] = lowered


def is_temporary(node: Any) -> bool:
    return isinstance(node, ast.Name) and node.id.startswith(TEMPORARY)


def is_hoisted(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and is_temporary(statement.targets[0])


def as_written(node: Any) -> Any:
    """The expression that a temporary stands for, or else the node itself."""
    return getattr(node, "hoisted", node)


def looks_like_tensor_work(root: ast.AST) -> bool:
    """Guess whether the code runs tensor ops. A wrong guess only costs speed, as callees are compiled either way."""
    nodes = list(ast.walk(_Restorer().visit(copy.deepcopy(root))))
    methods = (getattr(node.func, "attr", "") for node in nodes if isinstance(node, ast.Call))
    has_op = any(hasattr(torch.Tensor, name) or hasattr(torch.nn.functional, name) for name in methods)
    return has_op or any(isinstance(node, ast.BinOp) for node in nodes)


def source_text(temporary: Any) -> str:
    """The text of the expression that a temporary stands for, in brackets if an attribute of it would need them."""
    return ast.unparse(ast.Attribute(_Restorer().visit(copy.deepcopy(temporary)), "")).removesuffix(".")


class _Restorer(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> Any:
        return node if as_written(node) is node else self.visit(as_written(node))


def _can_lower(statement: ast.stmt, fixed: Collection[str]) -> bool:
    if isinstance(statement, ast.AugAssign) and getattr(statement.target, "id", None) not in fixed:
        return False  # Python loads the target before the value
    own = statement.test if isinstance(statement, ast.If) else statement
    return not any(isinstance(node, ast.NamedExpr) for node in ast.walk(own))


def _movable_operands(node: ast.AST) -> Iterator[tuple[Any, Any]]:
    """Yield a node's operands in evaluation order, each with its parent, up to the first that cannot be hoisted."""
    for field in _OPERANDS.get(type(node), ()):
        value = getattr(node, field)
        for operand in value if isinstance(value, list) else filter(None, [value]):
            if not _can_move(operand):
                return
            yield (operand, operand.value) if isinstance(operand, ast.keyword) else (node, operand)


def _can_move(node: Any) -> bool:
    if isinstance(node, ast.keyword):
        return node.arg is not None and _can_move(node.value)
    return not any(isinstance(each, _UNMOVABLE) for each in (node, *getattr(node, "elts", ())))


def _needs_a_statement(node: ast.AST, parent: ast.AST) -> bool:
    """Whether an operand gets its own statement: a call, a variable index, or arithmetic that feeds a call or `if`."""
    if isinstance(parent, ast.Assign | ast.Return | ast.Expr):
        return False
    if isinstance(node, ast.Call) or (isinstance(node, ast.Subscript) and variables.read(node.slice)):
        return True
    return isinstance(parent, ast.Call | ast.If) and isinstance(node, ast.BinOp | ast.Compare)


def _yields_statements(node: ast.AST, parent: ast.AST) -> bool:
    return _needs_a_statement(node, parent) or any(
        _yields_statements(each, node) for _, each in _movable_operands(node)
    )


class _Lowering:
    def __init__(self, fixed: Collection[str]) -> None:
        self.fixed = fixed
        self.made: list[ast.stmt] = []

    def open(self, node: ast.AST) -> None:
        """Hoist the operands that need a statement of their own, and all that Python evaluates before them."""
        operands = list(_movable_operands(node))
        while operands and not _yields_statements(operands[-1][1], node):
            operands.pop()
        for holder, operand in operands:
            self.open(operand)
            if operand is not operands[-1][1] or _needs_a_statement(operand, node):
                self._hoist(holder, operand)

    def _hoist(self, holder: Any, node: Any) -> None:
        if isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and node.id in self.fixed):
            return
        name = f"{TEMPORARY}{len(self.made)}"
        stored, loaded = (ast.copy_location(ast.Name(name, context), node) for context in (ast.Store(), ast.Load()))
        vars(loaded)["hoisted"] = node
        self.made.append(ast.copy_location(ast.Assign([stored], node), node))
        for field, value in ast.iter_fields(holder):
            if value is node or (isinstance(value, list) and node in value):
                setattr(holder, field, loaded if value is node else [loaded if x is node else x for x in value])
