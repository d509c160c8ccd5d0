"""Translating the statements of Inductor's generated `call` into a plan.

Allocations, views and sizes become data. Calls of kernels and sites become native steps. Any other statement stays
Python, in a small function of its own that is called with real tensors.
"""

import ast
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from magi_compiler._torch import generated
from magi_compiler._torch.inductor.buffer_layouts import BufferLayout, Layouts
from magi_compiler.backends.inductor.lower.plan_integers import Integers
from magi_compiler.backends.inductor.lower.plan_memory import place_buffers
from magi_compiler.runtime import plan
from magi_compiler.runtime.plan import Plan, Step, Storage, Unplannable, Value

_OPERATORS = {ast.Add: plan.ADD, ast.Mult: plan.MULTIPLY, ast.FloorDiv: plan.FLOOR_DIVIDE, ast.Mod: plan.MODULO}
_EXTREMES = {"min": plan.MINIMUM, "max": plan.MAXIMUM}


def plan_call(
    body: Sequence[ast.stmt],
    layouts: Layouts,
    kernels: Mapping[str, Sequence[str]],
    sites: Collection[str],
    constants: Sequence[str],
) -> Plan | None:
    """The plan for `call`, or None if it must run as Python. `kernels` has the C++ types of each kernel's arguments."""
    try:
        return _Planner(layouts, kernels, sites).translate(body, constants)
    except Unplannable:
        return None


@dataclass
class _PythonStep:
    """A statement that stays Python, with those after it that only unpack or check its result."""

    operands: dict[str, Value]
    statements: list[ast.stmt] = field(default_factory=list)
    results: list[str] = field(default_factory=list)


class _Planner:
    def __init__(self, layouts: Layouts, kernels: Mapping[str, Sequence[str]], sites: Collection[str]) -> None:
        self.layouts, self.kernels, self.sites = layouts, kernels, sites
        self.integers = Integers()
        self.zero = self.integers.constant(0)
        self.inputs = 0
        self.storages: list[Storage] = []
        self.values: dict[Value, int] = {}
        self.steps: list[Step] = []
        self.names: dict[str, Value] = {}
        self.site_results: dict[str, list[Value]] = {}
        self.laid_out: dict[int, Value] = {}  # the sizes and strides of each storage's own object, where known
        self.buffers: dict[int, Value] = {}  # the storages that the piece must provide
        self.escaping: set[int] = set()
        self.pending: _PythonStep | None = None

    def translate(self, body: Sequence[ast.stmt], constants: Sequence[str]) -> Plan:
        match body:
            case [ast.Assign([ast.Tuple(targets)], ast.Name("args")), ast.Expr(), *body]:  # and `args.clear()`
                inputs = list(map(ast.unparse, targets))
            case _:
                inputs = []
        self.inputs = len(inputs)
        for name in (*inputs, *constants):
            self._bind(name, self._new_object(name))
        for statement in body:
            self._statement(statement)
        if not self.steps or self.steps[-1].kind != plan.RETURN:
            raise Unplannable
        buffers = {storage: self._index(value) for storage, value in self.buffers.items()}
        draft = Plan(self.inputs, constants, [], self.storages, list(self.values), self.steps, -1, self.zero)
        return place_buffers(draft, self.integers, buffers, self.escaping)

    def _statement(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Delete):  # a storage is freed after its last use
            return
        if self.pending is not None and self._follows_up(statement, self.pending):
            return self._extend(self.pending, statement)
        self._end_python()
        match statement:
            case ast.Return(ast.Tuple(items)):
                outputs = list(map(self._value, items))
                self._let_escape(outputs)
                self.steps.append(Step(plan.RETURN, self._indices(outputs)))
            case ast.Expr(ast.Call(ast.Name(callee), args, [])) if callee in self.kernels:
                self._call_kernel(callee, args)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name(callee)) as call) if callee in self.sites:
                if not self._call_site(name, callee, call):
                    self._begin_python(statement)
            case ast.Assign([ast.Name(name)], source) if (value := self._known(source)) is not None:
                self._bind(name, value)
            case _:
                self._begin_python(statement)

    # Names and values

    def _bind(self, name: str, value: Value) -> None:
        if name in self.names:
            raise Unplannable
        self.names[name] = value

    def _index(self, value: Value) -> int:
        return self.values.setdefault(value, len(self.values))

    def _indices(self, values: Sequence[Value]) -> list[int]:
        return list(map(self._index, values))

    def _new_object(self, name: str) -> Value:
        """Add a storage for an input, a constant or a Python result. Its sizes may name integers not yet bound."""
        layout = self.layouts.get(name)
        self.storages.append(Storage(layout.dtype if isinstance(layout, BufferLayout) else None, self.zero))
        return Value(plan.WHOLE, len(self.storages) - 1, self.zero)

    def _new_buffer(self, sizes: ast.expr, strides: ast.expr, dtype: str) -> Value:
        value = Value(plan.WHOLE, len(self.storages), self.zero, self._integers(sizes), self._integers(strides))
        self.storages.append(Storage(dtype, self.integers.span(value.sizes, value.strides, _item_size(dtype))))
        self.buffers[value.storage] = self.laid_out[value.storage] = value
        return value

    def _known(self, node: ast.expr) -> Value | None:
        """The value of an expression that needs no Python."""
        match node:
            case ast.Constant(None):
                return Value(plan.NOTHING, 0, self.zero)
            case ast.Name(name) if name in self.names:
                return self.names[name]
            case ast.Name(name) if len(self.site_results.get(name, ())) == 1:
                return self.site_results[name][0]
            case ast.Subscript(ast.Name(name), ast.Constant(int(index))) if name in self.site_results:
                return self.site_results[name][index]
            case ast.Call(ast.Name(generated.ALLOCATES), [sizes, strides, ast.Attribute(ast.Name("torch"), dtype)], []):
                return self._new_buffer(sizes, strides, dtype)
            case ast.Call(ast.Name(generated.REINTERPRETS), [source, sizes, strides, offset], []):
                base = self._known(source)
                if base is None or base.kind < plan.WHOLE or self.storages[base.storage].dtype is None:
                    return None
                start = self.integers.apply(plan.ADD, base.number, self._integer(offset))
                return Value(plan.VIEW, base.storage, start, self._integers(sizes), self._integers(strides))
        try:
            return Value(plan.INTEGER, 0, self._integer(node))
        except Unplannable:
            return None

    def _value(self, node: ast.expr) -> Value:
        """The value of an expression, computed by a Python step of its own if need be."""
        if (value := self._known(node)) is not None:
            return value
        name = f"value{len(self.steps)}"
        self._begin_python(ast.parse(f"{name} = {ast.unparse(node)}").body[0])
        self._end_python()
        return self.names[name]

    def _integer(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(number) if type(number) is int:
                return self.integers.constant(number)
            case ast.Name(name) if name in self.names:
                value = self.names[name]
                if value.kind == plan.INTEGER:
                    return value.number
                if value.kind == plan.WHOLE and value.storage < self.inputs and not self.storages[value.storage].dtype:
                    return self.integers.input(value.storage)
            case ast.UnaryOp(ast.USub(), operand):
                return self.integers.apply(plan.MULTIPLY, self.integers.constant(-1), self._integer(operand))
            case ast.BinOp(left, ast.Sub(), right):
                return self._integer(ast.BinOp(left, ast.Add(), ast.UnaryOp(ast.USub(), right)))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self.integers.apply(_OPERATORS[type(op)], self._integer(left), self._integer(right))
            case ast.Call(ast.Name(function), [_, _, *_] as args, []) if function in _EXTREMES:
                return self.integers.fold(_EXTREMES[function], map(self._integer, args))
        raise Unplannable

    def _integers(self, node: ast.expr) -> tuple[int, ...]:
        if not isinstance(node, ast.Tuple):
            raise Unplannable
        return tuple(map(self._integer, node.elts))

    def _with_layout(self, value: Value) -> Value | None:
        """The value with its sizes and strides, if it is a tensor and Inductor knows them."""
        if value.kind != plan.WHOLE:
            return None if value.kind == plan.INTEGER else value
        if value.storage not in self.laid_out:
            layout = self.layouts.get(next(name for name, each in self.names.items() if each == value))
            if not isinstance(layout, BufferLayout):
                return None
            try:
                sizes, strides = (self._integers(_parsed(text)) for text in (layout.sizes, layout.strides))
            except Unplannable:
                return None
            self.laid_out[value.storage] = value._replace(sizes=sizes, strides=strides)
        return self.laid_out[value.storage]

    # Native steps

    def _address(self, values: Sequence[Value]) -> None:
        for value in (each for each in values if each.kind >= plan.WHOLE):
            storage, laid_out = self.storages[value.storage], self._with_layout(value)
            if storage.bytes == self.zero and storage.dtype and laid_out and value.storage not in self.buffers:
                size = self.integers.span(laid_out.sizes, laid_out.strides, _item_size(storage.dtype))
                storage = storage._replace(bytes=size)
            self.storages[value.storage] = storage._replace(is_addressed=True)

    def _call_kernel(self, name: str, args: Sequence[ast.expr]) -> None:
        operands = []
        for kind, node in zip(self.kernels[name], args, strict=True):
            is_pointer = kind.endswith("*")
            if not (is_pointer or kind.endswith("int64_t")):
                raise Unplannable
            operands.append(self._value(node) if is_pointer else Value(plan.INTEGER, 0, self._integer(node)))
            if is_pointer and operands[-1].kind < plan.WHOLE:
                raise Unplannable
        self._address(operands)
        self.steps.append(Step(plan.KERNEL, self._indices(operands), callee=name))

    def _call_site(self, target: str, name: str, call: ast.Call) -> bool:
        """Add a native step for a call site. False if an operand or result cannot be described to native code."""
        groups = [each.elts if isinstance(each, ast.List) else [each] for each in call.args]
        known = [self._known(node) for group in groups for node in group]
        operands = list(filter(None, map(self._with_layout, filter(None, known))))
        if call.keywords or len(operands) < len(known) or (layouts := self.layouts.get(target)) is None:
            return False
        results = [
            self._new_buffer(_parsed(layout.sizes), _parsed(layout.strides), layout.dtype)
            for layout in (layouts if isinstance(layouts, list) else [layouts])
        ]
        self.site_results[target] = results
        self._address([*operands, *results])
        sizes = dict.fromkeys(size for each in operands for size in each.sizes)
        varying = [size for size in sizes if not self.integers.is_constant(size)]
        source = _site_source(call.args, len(operands))
        self.steps.append(
            Step(plan.SITE, self._indices(operands), self._indices(results), (), (), varying, name, source)
        )
        return True

    # Python steps

    def _let_escape(self, values: Sequence[Value]) -> None:
        self.escaping.update(each.storage for each in values if each.kind >= plan.WHOLE)

    def _begin_python(self, statement: ast.stmt) -> None:
        self.pending = _PythonStep({})
        self._extend(self.pending, statement)
        match statement:
            case ast.Expr(ast.Call(callee)) | ast.Assign(_, ast.Call(callee)):
                path = ast.unparse(callee)
                if path in self.sites or path.startswith(f"{generated.EXTERNS}."):  # these keep no operand
                    return
        self._let_escape(list(self.pending.operands.values()))

    def _follows_up(self, statement: ast.stmt, step: _PythonStep) -> bool:
        match statement:
            case ast.Assign(_, ast.Name(name) | ast.Subscript(ast.Name(name))):
                return name in step.results
            case ast.Expr(ast.Call(ast.Name(function), [ast.Name(name), *_])):
                return name in step.results and function in generated.LAYOUT_CHECKS
        return False

    def _extend(self, step: _PythonStep, statement: ast.stmt) -> None:
        if not isinstance(statement, ast.Assign | ast.Expr | ast.Assert | ast.If):
            raise Unplannable
        for node in ast.walk(statement):
            match node:
                case ast.Return() | ast.Delete() | ast.Name("args"):
                    raise Unplannable
                case ast.Name(name, ast.Store()) if isinstance(statement, ast.Assign) and name not in self.names:
                    step.results.append(name)
                case ast.Name(_, ast.Store()):
                    raise Unplannable
                case ast.Name(name) if name in self.names or name in self.site_results:
                    if (value := self._known(node)) is None:
                        raise Unplannable
                    step.operands[name] = value
                case ast.Call(callee) if _changes_a_layout(ast.unparse(callee)):
                    raise Unplannable
        step.statements.append(statement)

    def _end_python(self) -> None:
        step, self.pending = self.pending, None
        if step is None:
            return
        for name in step.results:
            self._bind(name, self._new_object(name))
        lines = "\n".join(map(ast.unparse, step.statements)).split("\n")
        lines.append(f"return ({''.join(f'{name}, ' for name in step.results)})")
        source = f"def run({', '.join(step.operands)}):\n" + "".join(f"    {line}\n" for line in lines)
        operands, results = list(step.operands.values()), [self.names[name] for name in step.results]
        self.steps.append(Step(plan.PYTHON, self._indices(operands), self._indices(results), source=source))


def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _item_size(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)


def _site_source(args: Sequence[ast.expr], count: int) -> str:
    """A function that puts a site's flat operands back into their lists."""
    parameters = [f"operand{number}" for number in range(count)]
    names = iter(parameters)
    grouped = [
        f"[{', '.join(next(names) for _ in each.elts)}]" if isinstance(each, ast.List) else next(names) for each in args
    ]
    return f"def run(function, {', '.join(parameters)}):\n    return function({', '.join(grouped)})\n"


def _changes_a_layout(callee: str) -> bool:
    """Whether the op changes a tensor's sizes or memory in place, which the plan's views would not follow."""
    first, *rest = callee.split(".")
    op: Any = generated.WRAPPER_NAMES.get(first)
    for name in rest:
        op = getattr(op, name, None)
    overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
    return any(torch.Tag.inplace_view in getattr(each, "tags", ()) for each in overloads)
