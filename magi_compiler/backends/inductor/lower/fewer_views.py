"""Making fewer tensors in Inductor's `call` for a GPU, where each one costs the host about a microsecond.

Inductor gives a buffer the shape that its kernel was written for, and makes a view of it for each matrix product. But
a Triton kernel takes only an address. So a buffer that nothing else sees is made in the shape that a product asks for.
"""

import ast
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy

from magi_compiler._torch import cuda_launch, generated


class _Layout(NamedTuple):
    sizes: ast.Tuple
    strides: ast.Tuple

    def equals(self, other: "_Layout") -> bool:
        return list(map(ast.dump, self)) == list(map(ast.dump, other))

    def can_replace(self, other: "_Layout") -> bool:
        """Whether it has the other's element count (an empty tensor has no address) and span, and names no new size."""
        return self._extent() == other._extent() and self._names() <= other._names()

    def _extent(self) -> tuple[Any, Any]:
        sizes, strides = ([_polynomial(item) for item in each.elts] for each in self)
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        return sympy.expand(math.prod(sizes)), sympy.expand(last)

    def _names(self) -> set[str]:
        return {node.id for each in self for node in ast.walk(each) if isinstance(node, ast.Name)}


class _View(NamedTuple):
    """A `reinterpret_tensor` view at offset 0 of its base."""

    call: ast.Call
    base: str
    layout: _Layout


@dataclass(eq=False)
class _Tensor:
    """What the code does with one tensor, under any of its names."""

    views: list[_View] = field(default_factory=list)  # its views that are operands of matrix products
    is_operand: bool = False  # of a product, as it is
    is_addressed: bool = False  # by a kernel, or by any other view
    escapes: bool = False  # to the caller or to an op, which may keep it or change its shape
    layout: _Layout | None = None  # once it is chosen


def rewrite(body: list[ast.stmt], kernels: Collection[str]) -> None:
    """Remove needless views from the statements, in place. Memory is allocated and freed at the same points."""
    tensors = _Uses(body, kernels).tensors
    for statement in _statements(body):
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call() as call) if not tensors[name].escapes:
                statement.value = _made(tensors[name], call, tensors)
    replacements = dict(pair for tensor in set(tensors.values()) for pair in _spared(tensor))
    for node in [each for statement in body for each in ast.walk(statement) if isinstance(each, ast.Call)]:
        node.args = [replacements.get(each, each) for each in node.args]
        for keyword in node.keywords:
            keyword.value = replacements.get(keyword.value, keyword.value)


def _made(tensor: _Tensor, call: ast.Call, tensors: dict[str, _Tensor]) -> ast.expr:
    """Chooses the tensor's layout, if this call allocates it or makes it as a view."""
    match call:
        case ast.Call(ast.Name(cuda_launch.ALLOCATES), [ast.Tuple() as sizes, ast.Tuple() as strides, _]):
            where = slice(0, 2)
        case ast.Call(ast.Name(generated.REINTERPRETS), [_, ast.Tuple() as sizes, ast.Tuple() as strides, _]):
            where = slice(1, 3)
        case _:
            return call
    given = _Layout(sizes, strides)
    asked = (view.layout for view in tensor.views if view.layout.can_replace(given))
    wanted = given if tensor.is_operand else next(asked, None)
    if (view := _view(call)) and (held := tensors[view.base].layout):
        if held.equals(wanted) if wanted else held.can_replace(given):
            tensor.layout = held
            return ast.Name(view.base, ast.Load())
    tensor.layout = call.args[where] = wanted or given
    return call


def _spared(tensor: _Tensor) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The views that need not be made, each with what to pass instead."""
    is_only_viewed = not (tensor.escapes or tensor.is_operand or tensor.is_addressed)
    spared = []
    if tensor.layout is not None:
        spared = [view for view in tensor.views if view.layout.equals(tensor.layout)]
    elif is_only_viewed and len(tensor.views) > 1 and len({ast.dump(view.call) for view in tensor.views}) == 1:
        first, *spared = tensor.views  # an input that several products read alike becomes their view
        yield first.call, ast.NamedExpr(ast.Name(first.base, ast.Store()), first.call)
    yield from ((view.call, ast.Name(view.base, ast.Load())) for view in spared)


class _Uses(ast.NodeVisitor):
    def __init__(self, body: list[ast.stmt], kernels: Collection[str]) -> None:
        self.tensors: dict[str, _Tensor] = defaultdict(_Tensor)
        self._launches = {f"{name}.run" for name in kernels}
        names = (node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name))
        self._stores = Counter(node.id for node in names if isinstance(node.ctx, ast.Store))
        for statement in _statements(body):
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Name(source)) if self._stores[name] == 1:
                self.tensors[name] = self.tensors[source]
            case ast.Expr(ast.Call(callee, args)) if ast.unparse(callee) in self._launches:
                for operand in args:
                    self._address(operand)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(generated.EXTERNS))) as call):
                for operand in [*call.args, *(each.value for each in call.keywords)]:
                    self._operand(operand)
            case _:
                self.visit(statement)

    def _operand(self, node: ast.expr) -> None:
        if view := _view(node):
            self.tensors[view.base].views.append(view)
        elif isinstance(node, ast.Name):
            self.tensors[node.id].is_operand = True
        else:
            self.visit(node)

    def _address(self, node: ast.expr) -> None:
        if isinstance(node, ast.Name):
            self.tensors[node.id].is_addressed = True
        else:
            self.visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        if ast.unparse(node.func) == generated.REINTERPRETS:
            self._address(node.args[0])
        else:
            self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load) or self._stores[node.id] > 1:
            self.tensors[node.id].escapes = True


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield from _statements(statement.body) if isinstance(statement, ast.With) else [statement]


def _view(node: ast.expr) -> _View | None:
    match node:
        case ast.Call(
            ast.Name(generated.REINTERPRETS),
            [ast.Name(base), ast.Tuple() as sizes, ast.Tuple() as strides, ast.Constant(0)],
        ):
            return _View(node, base, _Layout(sizes, strides))
    return None


def _polynomial(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, ast.Add(), right):
            return _polynomial(left) + _polynomial(right)
        case ast.BinOp(left, ast.Mult(), right):
            return _polynomial(left) * _polynomial(right)
    return sympy.Symbol(ast.unparse(node))
