"""Taking apart the statement that has a break, so that its other work can join the regions before and after it.

If the break is in `helper`, `return helper(x * 2) + 1` becomes `a = x * 2; b = helper(a); return b + 1`. Everything is
still evaluated once, and in Python's order.
"""

import ast
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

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


class Position(NamedTuple):
    """Where the break is. The columns are those of its instruction, if Python and torch record them."""

    line: int
    columns: tuple[int, ...] = ()


class Lowered(NamedTuple):
    statements: list[ast.stmt]
    staying: ast.stmt  # the one that has the break


def lowered(statement: Any, where: Position, fixed: Collection[str], new_name: Callable[[], str]) -> Lowered | None:
    """`fixed` are the names that are sure to be bound, and that no callee can rebind."""
    own = statement.test if isinstance(statement, ast.If) else statement
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(own)):
        return None
    if isinstance(statement, ast.AugAssign) and getattr(statement.target, "id", None) not in fixed:
        return None
    lowering = _Lowering(fixed, new_name)
    if (path := _path_to_call(statement, where)) is not None:
        return lowering.around(path)
    is_one_value = isinstance(own, ast.Call | ast.Compare) and len(getattr(own, "ops", ())) < 2
    if is_one_value and _looks_like_tensor_work(own) and own.lineno <= where.line:
        if where.line <= (own.end_lineno or 0) and not any(_is_at(node, where) for node in ast.walk(own)):
            lowering.hoist(statement, own)  # the branch itself is the break
            return Lowered([*lowering.made, statement], statement)
    return None


def _operands(node: ast.AST) -> Iterator[Any]:
    for field in _OPERANDS.get(type(node), ()):
        value = getattr(node, field)
        yield from value if isinstance(value, list) else filter(None, [value])


def _is_at(node: Any, where: Position) -> bool:
    if not isinstance(node, ast.Call) or where.columns[1:] != (node.end_col_offset,):
        return False
    # Python places the call of a method on the line of the method's name.
    is_moved = isinstance(node.func, ast.Attribute) and node.lineno != node.func.end_lineno
    return (
        node.func.end_lineno == where.line
        if is_moved
        else (node.lineno, node.col_offset) == (where.line, where.columns[0])
    )


def _path_to_call(node: ast.AST, where: Position) -> list[Any] | None:
    if _is_at(node, where):
        return [node]
    for operand in _operands(node):
        if (path := _path_to_call(operand, where)) is not None:
            return [node, *path]
        if not _can_move(operand):
            break
    return None


def _looks_like_tensor_work(root: ast.AST) -> bool:
    """A wrong guess is only slower. The modules and functions that Python calls are compiled either way."""
    methods = (getattr(node.func, "attr", "") for node in ast.walk(root) if isinstance(node, ast.Call))
    has_op = any(hasattr(torch.Tensor, name) or hasattr(torch.nn.functional, name) for name in methods)
    return has_op or any(isinstance(node, ast.BinOp) for node in ast.walk(root))


def _can_move(node: Any) -> bool:
    if isinstance(node, ast.keyword):
        return node.arg is not None and _can_move(node.value)
    return not any(isinstance(each, _UNMOVABLE) for each in (node, *getattr(node, "elts", ())))


class _Lowering:
    def __init__(self, fixed: Collection[str], new_name: Callable[[], str]) -> None:
        self.fixed, self.new_name = fixed, new_name
        self.made: list[ast.stmt] = []

    def around(self, path: list[Any]) -> Lowered:
        statement, call = path[0], path[-1]
        for parent, child in zip(path, path[1:], strict=False):
            operands = list(_operands(parent))
            for operand in operands[: operands.index(child)]:
                self.hoist(parent, operand)
        operands = list(_operands(call))
        movable = operands[: next((i for i, each in enumerate(operands) if not _can_move(each)), None)]
        while movable and not _looks_like_tensor_work(movable[-1]):
            movable.pop()
        for operand in movable:
            self.hoist(call, operand)
        if len(path) == 2:
            return Lowered([*self.made, statement], statement)
        self.hoist(path[-2], call)
        return Lowered([*self.made, statement], self.made[-1])

    def hoist(self, parent: Any, node: Any) -> None:
        """Evaluate the node now, into a new variable. The method of a tensor is still looked up where it is called."""
        is_method = isinstance(node, ast.Attribute) and node is getattr(parent, "func", None)
        if isinstance(node, ast.keyword) or (is_method and callable(getattr(torch.Tensor, node.attr, None))):
            self.hoist(node, node.value)
        elif not (isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and node.id in self.fixed)):
            name = self.new_name()
            stored, loaded = (ast.copy_location(ast.Name(name, context), node) for context in (ast.Store(), ast.Load()))
            self.made.append(ast.copy_location(ast.Assign([stored], node), node))
            for field, value in ast.iter_fields(parent):
                if value is node or (isinstance(value, list) and node in value):
                    setattr(parent, field, loaded if value is node else [loaded if x is node else x for x in value])
