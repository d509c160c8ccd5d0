"""Running a target that has graph breaks.

A function with a break is split (see `frames/`): the statement with the break runs in Python, and the regions around it
and the functions that it calls become *parts*. A part is a target like any other, with its own guards and stored
programs, and is split in turn if it has a break.
"""

import contextvars
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from magi_compiler import containers
from magi_compiler._torch import frames
from magi_compiler._torch.frames import Treatment
from magi_compiler._torch.state import never_traced
from magi_compiler._torch.versions import is_versioned_file
from magi_compiler.cache.break_cache import GraphBreak
from magi_compiler.compiler import set_up
from magi_compiler.fingerprint.digests import cell_values
from magi_compiler.frontend.frames import rewrite
from magi_compiler.frontend.frames.operands import Position

Function = Callable[..., Any]
Runner = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]  # makes one call of a function
_SEARCH_DEPTH = 4


class Part(Protocol):
    def call_as_part(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class OuterCall(NamedTuple):
    """The call of the decorated function within which parts are running."""

    parts: "Parts"
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


outer_call: contextvars.ContextVar[OuterCall | None] = contextvars.ContextVar("magi_compiler_outer_call", default=None)


class Parts:
    """The parts of one target. Each layer has its own, so that its guards are the first to be tried."""

    def __init__(self, make: Callable[[], Part]) -> None:
        self._make = make
        self.expected: dict[types.CodeType | None, GraphBreak] = {}  # each serves the next miss of that code
        self._parts: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}  # with what keeps the ids in each key valid

    def expect(self, wrapper: Any, found: GraphBreak) -> None:
        """If a decorator's break lies in the function that it wraps, that need not be traced to find it again."""
        code = getattr(getattr(wrapper, "__wrapped__", None), "__code__", None)
        if code is not None and found.offset is not None and len(found.stack) > 1:
            place = found.stack[1]
            if place.file == code.co_filename and any(line == place.line for *_, line in code.co_lines()):
                self.expected[code] = found._replace(offset=place.line - code.co_firstlineno, stack=found.stack[1:])

    def __iter__(self) -> Iterator[Any]:
        return iter(dict.fromkeys(part for part, _ in list(self._parts.values())))

    def run(self, runner: Runner, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call of the target itself."""
        token = outer_call.set(OuterCall(self, function, args, kwargs))
        try:
            return runner(function, args, kwargs)
        finally:
            outer_call.reset(token)

    @never_traced
    def call(self, function: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        layers = [each for each in args if isinstance(each, nn.Module)]
        key = (id(function.__code__), *map(id, layers))
        if (found := self._parts.get(key)) is None:
            found = self._add(function.__code__, layers)
        return found[0].call_as_part(function, args, kwargs)

    def _add(self, code: types.CodeType, layers: list[nn.Module]) -> tuple[Any, list[Any]]:
        """A module with no weights may be made anew for each call, so all such share a part."""
        lasting = [each if next(each.parameters(), None) is not None else None for each in layers]
        return self._kept(code, layers, self._kept(code, lasting, self._make())[0])

    def _kept(self, code: types.CodeType, layers: Sequence[nn.Module | None], part: Part) -> tuple[Any, list[Any]]:
        key = (id(code), *map(id, layers))
        watchers = [weakref.ref(each, lambda _: self._parts.pop(key, None)) for each in layers if each is not None]
        return self._parts.setdefault(key, (part, [code, *watchers]))


@never_traced
def stand_in(callee: Any) -> Any:
    """What a split function calls in place of `callee`."""
    kind = type(callee)
    if kind is types.BuiltinFunctionType or isinstance(callee, type) or (outer := outer_call.get()) is None:
        return callee
    if kind is functools.partial:
        inner = stand_in(callee.func)
        return callee if inner is callee.func else functools.partial(inner, *callee.args, **callee.keywords)
    if kind is types.FunctionType:
        function, bound = callee, ()
    elif kind is types.MethodType:
        function, bound = callee.__func__, (callee.__self__,)  # type: ignore[assignment]
    else:
        function = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
        bound = (callee,)  # type: ignore[assignment]
    if function is frames.MODULE_CALL and bound and frames.only_calls_forward(bound[0]):
        return stand_in(bound[0].forward)
    if type(function) is not types.FunctionType or rewrite.suspends(function.__code__):
        return callee
    treatment = _treatment(function)
    if treatment is Treatment.TRACE:
        return functools.partial(outer.parts.call, function, *bound)
    if treatment is Treatment.PASS_THROUGH and (code := _code(function, Position(rewrite.NO_REGIONS))) is not None:
        return functools.partial(rewrite.with_code(function, code), *bound)
    return callee


def _treatment(function: types.FunctionType) -> Treatment:
    return Treatment.PASS_THROUGH if set_up.must_stay_whole(function) else frames.treatment_of(function)


def call_plainly(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def split(function: Any, found: GraphBreak, args: Sequence[Any]) -> tuple[Runner, str]:
    """How to run a function that has this break, and words for what then runs in Python."""
    if type(function) is not types.FunctionType:
        return lambda function, args, kwargs: stand_in(function)(*args, **kwargs), ""
    name, treatment = name_of(function).partition(" (region")[0], _treatment(function)
    if treatment is Treatment.CALL or (is_versioned_file(function.__code__.co_filename) and _is_leaf(args)):
        return call_plainly, f"all of {name}"
    if treatment is Treatment.PASS_THROUGH:
        line = rewrite.NO_REGIONS
    else:
        line = rewrite.EVERY_STATEMENT if found.offset is None else function.__code__.co_firstlineno + found.offset
    columns = tuple(found.stack[0].columns) if found.stack and found.stack[0].line == line else ()
    if (code := _code(function, Position(line, columns))) is None:
        return call_plainly, f"all of {name} and what it calls, as its source cannot be found"

    def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return rewrite.with_code(function, code)(*args, **kwargs)

    return run, f"line {line} of {name}" if line > 0 else f"the outer statements of {name}"


def name_of(function: Any) -> str:
    name, *regions = function.__qualname__.split(f".<locals>.{rewrite.REGION}")
    if function.__code__.co_name != function.__name__:  # a decorator has given it the name of what it wraps
        return f"{function.__code__.co_name} around {name}"
    return f"{name} (region {'.'.join(regions)})" if regions else str(name)


def _is_leaf(args: Sequence[Any]) -> bool:
    return bool(args) and isinstance(args[0], nn.Module) and next(args[0].children(), None) is None


_codes: dict[tuple[int, Position], tuple[types.CodeType, types.CodeType | None]] = {}


def _code(function: types.FunctionType, where: Position) -> types.CodeType | None:
    """Each split is made once, so that equal layers run the same regions."""
    if (key := (id(function.__code__), where)) not in _codes:
        _codes.setdefault(key, (function.__code__, rewrite.rewritten(function, where, stand_in)))
    return _codes[key][1]


def can_reach_tensors(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A function that cannot is bookkeeping, and not worth a trace."""
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    if any(each is torch or isinstance(each, torch.Tensor | nn.Module) for each in named):
        return True
    return _holds_tensors([function, *args, *kwargs.values()], _SEARCH_DEPTH)


def _holds_tensors(values: Sequence[Any], depth: int) -> bool:
    if any(isinstance(each, torch.Tensor | nn.Module) for each in values):
        return True
    return depth > 0 and any(_holds_tensors(inner, depth - 1) for each in values if (inner := _members(each)))


def _members(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:
        return list(cell_values(value))
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, type | types.ModuleType):
        return []
    return list((containers.children(value) or getattr(value, "__dict__", {})).values())
