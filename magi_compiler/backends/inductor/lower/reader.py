"""Reading Inductor's Python wrapper into a plan, its form as data, for any device and for forward or backward.

Allocations, views and sizes become data. Calls of kernels and of call sites become steps of their own kinds. Any other
statement becomes a Python step, whose results are objects of which the plan knows no more than Inductor has recorded.
"""

import ast
import itertools
from collections.abc import Collection, Sequence
from contextlib import suppress

import torch

from magi_compiler._torch import generated
from magi_compiler._torch.inductor.buffer_layouts import BufferLayout
from magi_compiler._torch.inductor.codegen import Wrapper
from magi_compiler.backends.inductor.lower import call_sites, statements
from magi_compiler.backends.inductor.lower.python_steps import PythonStep
from magi_compiler.backends.inductor.lower.statements import Parsed, Unplannable
from magi_compiler.backends.inductor.lowered import StoredSite
from magi_compiler.backends.inductor.printer import ALLOCATORS, GPU_NAMES
from magi_compiler.kernels.sites import site_class
from magi_compiler.kernels.sites.base import Site
from magi_compiler.runtime import plan
from magi_compiler.runtime.integers import Integers, NotARegister
from magi_compiler.runtime.plan import Plan, Step, Storage, Value

_DEVICES = {allocator: device for device, allocator in ALLOCATORS.items()}
_UNKNOWN_NUMBER = "a size or a kernel's argument is not integer arithmetic on the piece's inputs"


class Reader:
    """Reads one wrapper. `read` gives the plan, after which `sites` and `obstacle` are filled in.

    Args:
        library_kinds: the kinds of site that may replace Inductor's library calls.
        is_standalone: whether the plan must run without the globals of the wrapper, and so without Inductor.
    """

    def __init__(self, wrapper: Wrapper, parsed: Parsed, library_kinds: Collection[str], is_standalone: bool) -> None:
        self.integers = Integers()
        self.sites: dict[str, StoredSite] = {}
        # A plan makes a view where it is used, and not where the wrapper does. That is wrong if an op changes the base
        # in between, so in such a wrapper all tensors are left to Python steps.
        changing = next(statements.layout_changes(parsed.body), None)
        self.obstacle = f"{changing} may change a tensor's layout" if changing else ""  # to using the native runner
        self._describes_tensors, self._layouts = not changing, {} if changing else wrapper.layouts
        self._parsed, self._constants, self._library_kinds = parsed, list(wrapper.constants), library_kinds
        self._launches = {f"{name}.run": name for name in wrapper.gpu.kernels} if wrapper.gpu else {}
        self._provided = {*parsed.kernels, *(GPU_NAMES if wrapper.gpu else ())} if is_standalone else None
        self._device = "cuda" if wrapper.gpu else "cpu"  # of the results of call sites
        self._zero = self.integers.constant(0)
        self._storages: list[Storage] = []
        self._values: dict[Value, int] = {}
        self._steps: list[Step] = []
        self._names: dict[str, Value] = {}
        self._site_results: dict[str, list[Value]] = {}
        self._recorded: dict[int, BufferLayout] = {}  # by storage, for those that the piece does not allocate
        self._pending: PythonStep | None = None

    def read(self) -> Plan:
        for name in (*self._parsed.inputs, *self._constants):
            self._bind_object(name)
        for statement in self._parsed.body:
            self._statement(statement)
        if not self._steps or self._steps[-1].kind != plan.RETURN:
            raise Unplannable("its generated code does not end by returning a tuple")
        inputs = len(self._parsed.inputs)
        return Plan(inputs, self._constants, [], self._storages, list(self._values), self._steps, -1)

    def _statement(self, statement: ast.stmt) -> None:
        checked = self._names.get(statements.checked_name(statement) or "")
        if any(checked in results for results in self._site_results.values()):  # a site makes the layout it promised
            return
        if self._pending is not None and self._pending.is_continued_by(statement) and not self._renames(statement):
            return self._pending.add(statement)
        self._end_python()
        call, callee = statements.call_in(statement), statements.callee_of(statement)
        match statement:
            case ast.Return(ast.Tuple(items)):
                outputs = [self._described(each) or each for each in map(self._value, items)]
                self._steps.append(Step(plan.RETURN, self._indices(outputs), keeps=True))
            case ast.Expr(ast.Call(_, args, [ast.keyword("stream")])) if callee in self._launches:
                self._add_kernel(self._launches[callee], list(map(self._value, args)))
            case ast.Expr(ast.Call(_, args, [])) if callee in self._parsed.kernels:
                self._call_cpp_kernel(statement, callee, args)
            case _ if call and (site := call_sites.as_site(call, self._library_kinds)):
                self._call_site(statement, call, site)
            case ast.Assign([ast.Name(name)], source) if (value := self._known(source)) is not None:
                self._names[name] = value
            case _:
                self._begin_python(statement)

    def _renames(self, statement: ast.stmt) -> bool:
        """Whether a statement gives a buffer whose layout is known another name, as Inductor does to reuse it."""
        match statement:
            case ast.Assign([ast.Name(new)], ast.Name(old)):
                return isinstance(self._layouts.get(old), BufferLayout) and new not in self._layouts
        return False

    # Values

    def _indices(self, values: Sequence[Value]) -> list[int]:
        return [self._values.setdefault(value, len(self._values)) for value in values]

    def _bind_object(self, name: str) -> Value:
        """Add a storage for an input, a constant or a Python step's result."""
        storage, dtype = len(self._storages), None
        if isinstance(layout := self._layouts.get(name), BufferLayout):
            self._recorded[storage], dtype = layout, layout.dtype
        self._storages.append(Storage(dtype, self._zero))
        self._names[name] = Value(plan.WHOLE, storage, self._zero)
        return self._names[name]

    def _new_buffer(self, sizes: ast.expr, strides: ast.expr, dtype: str, device: str) -> Value:
        value = Value(plan.WHOLE, len(self._storages), self._zero, self._integers(sizes), self._integers(strides))
        (layout,) = self._indices([value])
        self._storages.append(Storage(dtype, self._bytes(value, dtype), layout=layout, device=device))
        return value

    def _bytes(self, value: Value, dtype: str) -> int:
        return self.integers.span(value.sizes, value.strides, getattr(torch, dtype).itemsize)

    def _known(self, node: ast.expr) -> Value | None:
        """The value of an expression that needs no Python."""
        match node:
            case ast.Constant(None):
                return Value(plan.NOTHING, 0, self._zero)
            case ast.Name(name) if name in self._names:
                return self._names[name]
            case ast.Subscript(ast.Name(name), ast.Constant(int(index))) if name in self._site_results:
                return self._site_results[name][index]
            case ast.Call(ast.Name(callee)) if callee == generated.REINTERPRETS or callee in _DEVICES:
                try:
                    return self._tensor(node) if self._describes_tensors else None
                except NotARegister:
                    self.obstacle = _UNKNOWN_NUMBER
        with suppress(NotARegister):
            return Value(plan.INTEGER, 0, self._integer(node))
        return None

    def _tensor(self, call: ast.Call) -> Value | None:
        match call:
            case ast.Call(ast.Name(allocator), [sizes, strides, ast.Attribute(ast.Name("torch"), dtype)], []):
                return self._new_buffer(sizes, strides, dtype, _DEVICES[allocator])
            case ast.Call(_, [source, sizes, strides, offset], []):
                base = self._known(source)
                if base is not None and base.kind >= plan.WHOLE and self._storages[base.storage].dtype:
                    start = self.integers.apply(plan.ADD, base.number, self._integer(offset))
                    return Value(plan.VIEW, base.storage, start, self._integers(sizes), self._integers(strides))
        return None

    def _value(self, node: ast.expr) -> Value:
        """The value of an expression, computed by a Python step of its own if need be."""
        if (value := self._known(node)) is not None:
            return value
        self._begin_python(ast.parse(f"_ = {ast.unparse(node)}").body[0])
        self._end_python()
        return self._names.pop("_")

    def _integer(self, node: ast.expr) -> int:
        return self.integers.of_expression(node, self._register_of)

    def _register_of(self, name: str) -> int | None:
        if (value := self._names.get(name)) is None:
            return None
        if value.kind == plan.INTEGER:
            return value.number
        is_input = value.kind == plan.WHOLE and value.storage < len(self._parsed.inputs)
        return self.integers.input(value.storage) if is_input and not self._storages[value.storage].dtype else None

    def _integers(self, node: ast.expr) -> tuple[int, ...]:
        if not isinstance(node, ast.Tuple):
            raise NotARegister
        return tuple(map(self._integer, node.elts))

    def _with_layout(self, value: Value | None) -> Value:
        """A tensor's value with its sizes and strides, or the value of None. Raises `NotARegister` for any other."""
        if value is None or value.kind == plan.INTEGER:
            raise NotARegister
        if value.kind != plan.WHOLE or self._storages[value.storage].layout >= 0:
            return value
        if (layout := self._recorded.get(value.storage)) is None:
            raise NotARegister
        sizes, strides = map(self._integers, _sizes_and_strides(layout))
        return value._replace(sizes=sizes, strides=strides)

    def _described(self, value: Value) -> Value | None:
        """On a GPU, a tensor with its layout, from which CUDA graphs learn which steps vary. None if it has none."""
        if self._device == "cpu" or value.kind != plan.WHOLE or not self._storages[value.storage].dtype:
            return value
        with suppress(NotARegister):
            return self._with_layout(value)
        return None

    # Kernels and call sites

    def _address(self, values: Sequence[Value]) -> None:
        """Note how many bytes native code may find at the addresses of these values."""
        for value in (each for each in values if each.kind >= plan.WHOLE):
            if (storage := self._storages[value.storage]).dtype and storage.bytes == self._zero:
                with suppress(NotARegister):
                    size = self._bytes(self._with_layout(value), storage.dtype)
                    self._storages[value.storage] = storage._replace(bytes=size)

    def _add_kernel(self, name: str, operands: Sequence[Value]) -> None:
        self._address(operands)
        self._steps.append(Step(plan.KERNEL, self._indices(operands), callee=name))

    def _call_cpp_kernel(self, statement: ast.stmt, name: str, args: Sequence[ast.expr]) -> None:
        try:
            typed = zip(self._parsed.kernels[name][0], args, strict=True)
            self._add_kernel(name, [self._cpp_argument(*each) for each in typed])
        except NotARegister:
            self.obstacle = self.obstacle or _UNKNOWN_NUMBER
            self._begin_python(statement)

    def _cpp_argument(self, cpp_type: str, node: ast.expr) -> Value:
        if cpp_type.endswith("int64_t"):
            return Value(plan.INTEGER, 0, self._integer(node))
        if cpp_type.endswith("*") and (value := self._value(node)).kind >= plan.WHOLE:
            return value
        raise NotARegister

    def _call_site(self, statement: ast.stmt, call: ast.Call, site: StoredSite) -> None:
        """Add the step for a call of one of our autotuned kernels (a call site).

        The native runner makes the call if the plan knows where each tensor lies. Otherwise it is a Python step.
        """
        name = f"{site.kind}{len(self.sites)}"
        self.sites[name], call.func = site, ast.Name(name, ast.Load())
        if self._provided is not None:
            self._provided.add(name)
        kind = site_class(site.kind)
        groups = [each.elts if isinstance(each, ast.List) else [each] for each in call.args]
        try:
            operands = [self._with_layout(self._known(node)) for group in groups for node in group]
            results = self._results_of(statement.targets[0], kind) if isinstance(statement, ast.Assign) else []
        except NotARegister:
            return self._begin_python(statement)
        self._address([*operands, *results])
        sizes = dict.fromkeys(size for each in operands for size in each.sizes)
        varying = [size for size in sizes if not self.integers.is_constant(size)]
        step = Step(plan.SITE, self._indices(operands), self._indices(results), varying=varying, callee=name)
        self._steps.append(step._replace(code=_regrouped(call.args)))

    def _results_of(self, target: ast.expr, kind: type[Site]) -> list[Value]:
        """Make the buffers that a site fills, and bind its target to them."""
        if (layouts := self._layouts.get(name := ast.unparse(target))) is None:
            raise NotARegister
        layouts = layouts if isinstance(layouts, list) else [layouts]
        if len(layouts) == 1 and kind.schema.endswith("[]"):  # a step's single result is taken to be no list
            raise NotARegister
        results = [self._new_buffer(*_sizes_and_strides(each), each.dtype, self._device) for each in layouts]
        self._site_results[name] = results
        if len(results) == 1:
            self._names[name] = results[0]
        return results

    # Python steps

    def _begin_python(self, statement: ast.stmt) -> None:
        self._pending = PythonStep(statement, self._known, self._provided)

    def _end_python(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        values = [*pending.operands, *map(self._bind_object, pending.results)]
        indices = self._indices([self._described(each) or each for each in values])
        operands, results = indices[: len(pending.operands)], indices[len(pending.operands) :]
        callee = pending.callee
        only_reads = callee in (*self.sites, *generated.LAYOUT_CHECKS) or callee.startswith(f"{generated.EXTERNS}.")
        keeps = not (only_reads and all(map(self._described, values)))
        callee = f"{self.sites[callee].kind} site" if callee in self.sites else callee
        self._steps.append(Step(plan.PYTHON, operands, results, callee=callee, code=pending.code, keeps=keeps))


def _sizes_and_strides(layout: BufferLayout) -> tuple[ast.expr, ast.expr]:
    return ast.parse(layout.sizes, mode="eval").body, ast.parse(layout.strides, mode="eval").body


def _regrouped(args: Sequence[ast.expr]) -> str:
    """A site's arguments as slots for its flat operands, with those that were in a list put back in one."""
    slots = (f"{{0[{number}]}}" for number in itertools.count())
    return ", ".join(
        f"[{', '.join(next(slots) for _ in each.elts)}]" if isinstance(each, ast.List) else next(slots) for each in args
    )
