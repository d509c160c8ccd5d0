"""Taking the statements out of the function `call` in Inductor's wrapper, as one flat list."""

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from magi_compiler._torch import cuda_launch, generated

# The plan's own code selects the device, gets the stream and aligns the inputs.
_DEVICE_SET_UP = (cuda_launch.SETS_DEVICE, cuda_launch.GETS_STREAM, *cuda_launch.ALIGNS)


class Unplannable(Exception):
    """Raised when Inductor's wrapper cannot be lowered to data. The message completes "because ..."."""


class Parsed(NamedTuple):
    inputs: list[str]
    body: list[ast.stmt]  # what follows the unpacking of the inputs, without `del`
    kernels: dict[str, tuple[Sequence[str], str]]  # each C++ kernel's argument types and source, by name


def parse(source: str, checks_inputs: bool) -> Parsed:
    """Parse a wrapper. The checks of its inputs' layouts are dropped, or with `checks_inputs` gathered in one place."""
    module = ast.parse(source)
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    calls = [node for node in functions if node.name == generated.ENTRY_POINT]
    if len(calls) != 1:
        raise Unplannable("Inductor generated no single function for it")
    match list(_flattened(calls[0].body)):
        case [ast.Assign([ast.Tuple(targets)], ast.Name("args")), ast.Expr(), *body]:  # and `args.clear()`
            inputs = list(map(ast.unparse, targets))
        case body:
            inputs = []
    for call in filter(None, map(call_in, body)):
        if ast.unparse(call.func).startswith(f"{generated.EXTERNS}."):  # parsing these defaults takes host time
            call.keywords = [each for each in call.keywords if ast.unparse(each) not in ("alpha=1", "beta=1")]
    checks = [each for each in body if checked_name(each) in inputs]
    first = body.index(checks[0]) if checks else 0
    body = [each for each in body if checked_name(each) not in inputs]
    if checks_inputs:
        body[first:first] = checks
    return Parsed(inputs, body, dict(_cpp_kernels(module)))


def _flattened(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        match statement:
            case ast.With([ast.withitem(ast.Call(guard))]) if ast.unparse(guard) == cuda_launch.GUARDS_DEVICE:
                yield from _flattened(statement.body)
            case _ if not isinstance(statement, ast.Delete) and callee_of(statement) not in _DEVICE_SET_UP:
                yield statement


def _cpp_kernels(module: ast.Module) -> Iterator[tuple[str, tuple[Sequence[str], str]]]:
    for node in module.body:
        match node:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(attr=generated.DEFINES_CPP_KERNEL), [types, text])
            ):
                yield name, (ast.literal_eval(types), ast.literal_eval(text))


def call_in(statement: ast.stmt) -> ast.Call | None:
    """The call that a statement makes, if the statement is `f(...)` or `x = f(...)`."""
    is_simple = isinstance(statement, ast.Expr | ast.Assign)
    return statement.value if is_simple and isinstance(statement.value, ast.Call) else None  # type: ignore[attr-defined]


def callee_of(statement: ast.stmt) -> str:
    """The dotted name of the function that a statement calls, or "" if it is not a call."""
    return ast.unparse(call.func) if (call := call_in(statement)) else ""


def checked_name(statement: ast.stmt) -> str | None:
    """The name of the tensor whose layout a statement checks, if it is such a check."""
    match statement:
        case ast.Expr(ast.Call(ast.Name(function), [ast.Name(name), *_])) if function in generated.LAYOUT_CHECKS:
            return name
        case ast.Expr(ast.Call(ast.Name(generated.GROUPED_LAYOUT_CHECK), [ast.Tuple([ast.Name(name), *_]), *_])):
            return name  # a group holds only inputs
    return None


def layout_changes(body: Collection[ast.stmt]) -> Iterator[str]:
    """The ops in these statements that may change a tensor's sizes or memory in place, such as `resize_`."""
    for callee in dict.fromkeys(map(callee_of, body)):
        first, *rest = callee.split(".")
        op: Any = generated.WRAPPER_NAMES.get(first)
        for name in rest:
            op = getattr(op, name, None)
        overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
        is_tagged = any(torch.Tag.inplace_view in getattr(each, "tags", ()) for each in overloads)
        if is_tagged or callee.startswith(generated.INDUCTORS_OPS):
            yield callee
