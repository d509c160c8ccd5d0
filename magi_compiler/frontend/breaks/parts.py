"""Running a decorated function that has graph breaks.

The statement with the break runs in Python. Each run of statements around it (a *region*), and each function that it
calls, is compiled separately as a *part*. A part has its own guards and cache entries, and is split in turn if it has a
break.
"""

import contextvars
import functools
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from magi_compiler import containers
from magi_compiler._torch import frames
from magi_compiler._torch.frames import Treatment
from magi_compiler._torch.state import never_traced
from magi_compiler._torch.versions import is_versioned_file
from magi_compiler.cache.break_cache import GraphBreak
from magi_compiler.code_names import cell_values
from magi_compiler.frontend.breaks import rewrite, sources
from magi_compiler.frontend.breaks.outline import FunctionOutline, Position
from magi_compiler.frontend.breaks.running import UNCOMPILED, NotCompiled, Rewritten, uncompiled
from magi_compiler.integrations.transformers import output_capturing

Function = Callable[..., Any]
Thunk = Callable[[], Any]  # one call with its arguments, for the caller's own frame to make
_SEARCH_DEPTH = 4
# Python hands the arguments over to these callees, so that `del` in one frees them. Any other call keeps them alive.
_TAKE_OVER_ARGUMENTS = (types.FunctionType, types.MethodType) if sys.version_info >= (3, 11) else ()


class Part(Protocol):
    def call_as_part(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run compiled code and return its result, or return a `NotCompiled`. A part never runs the original Python."""


class CallableWrapper:
    """The base class of our wrappers of functions and methods. Each has the wrapped callable as `original`."""

    __slots__ = ()

    def is_part_of(self, running: tuple[Function, ...]) -> bool:
        """Whether the original is already running, so that a recursive call runs it as a part and saves frames."""
        original = self.original  # type: ignore[attr-defined]
        return getattr(original, "__func__", original) in running


class OuterCall(NamedTuple):
    """The call of the decorated function within which parts are running."""

    parts: "Parts"
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    running: tuple[Function, ...]  # this function, and the functions of the enclosing target calls


outer_call: contextvars.ContextVar[OuterCall | None] = contextvars.ContextVar("magi_compiler_outer_call", default=None)


class Parts:
    """The separately compiled functions of one decorated function. Each layer gets its own, with its own guards."""

    def __init__(self, make: Callable[[], Part]) -> None:
        self._make = make
        self.expected: dict[types.CodeType | None, GraphBreak] = {}  # each is used by the next miss of that code
        self._parts: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}  # with what keeps the ids in each key valid

    def expect(self, wrapper: Any, found: GraphBreak) -> None:
        """Record a break that lies in the function a decorator wraps, to save tracing that function to find it."""
        code = getattr(getattr(wrapper, "__wrapped__", None), "__code__", None)
        if code is not None and found.offset is not None and len(found.stack) > 1:
            place = found.stack[1]
            if place.file == code.co_filename and any(line == place.line for *_, line in code.co_lines()):
                self.expected[code] = found._replace(offset=place.line - code.co_firstlineno, stack=found.stack[1:])

    def __iter__(self) -> Iterator[Any]:
        return iter(dict.fromkeys(part for part, _ in list(self._parts.values())))

    def run(self, how: NotCompiled, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call of the decorated function itself, split as `how` says."""
        around = outer_call.get()
        token = outer_call.set(OuterCall(self, function, args, kwargs, (function, *(around.running if around else ()))))
        try:
            return _prepare_split(function, how, args, kwargs)()
        finally:
            outer_call.reset(token)

    @never_traced
    def prepare(self, function: types.FunctionType, /, *args: Any, **kwargs: Any) -> Thunk:
        """Prepare a call of a part. If it runs compiled, it runs now, and the `Thunk` only returns its result."""
        outcome = self.call(function, args, kwargs)
        return _prepare_split(function, outcome, args, kwargs) if type(outcome) is NotCompiled else [outcome].pop

    @never_traced
    def call(self, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layers = [each for each in args if isinstance(each, nn.Module)]
        key = (id(function.__code__), *map(id, layers))
        if (found := self._parts.get(key)) is None:
            found = self._add(function.__code__, layers)
        return found[0].call_as_part(function, args, kwargs)

    def _add(self, code: types.CodeType, layers: list[nn.Module]) -> tuple[Any, list[Any]]:
        """Make the part for a function and the modules that it is given.

        A module without weights may be created anew for each call, so all such modules share one part.
        """
        lasting = [each if next(each.parameters(), None) is not None else None for each in layers]
        return self._kept(code, layers, self._kept(code, lasting, self._make())[0])

    def _kept(self, code: types.CodeType, layers: Sequence[nn.Module | None], part: Part) -> tuple[Any, list[Any]]:
        key = (id(code), *map(id, layers))
        watchers = [weakref.ref(each, lambda _: self._parts.pop(key, None)) for each in layers if each is not None]
        return self._parts.setdefault(key, (part, [code, *watchers]))


@never_traced
def compiling_hook(callee: Any) -> Any:
    """Intercept a call that is made in Python beside a graph break, so that the callee can be compiled too.

    It returns a function that takes `callee`'s arguments, and returns the `Thunk` to make.
    """
    kind = type(callee)
    if callee is warnings.warn:
        return _prepare_warning
    if kind is types.BuiltinFunctionType or isinstance(callee, type) or (outer := outer_call.get()) is None:
        return uncompiled(callee)
    if kind is functools.partial:
        return functools.partial(_holding_arguments, compiling_hook(callee.func), *callee.args, **callee.keywords)
    if issubclass(kind, CallableWrapper) and callee.is_part_of(outer.running):
        return compiling_hook(callee.original)
    function: Any
    if kind is types.FunctionType:
        function, bound = callee, ()
    elif kind is types.MethodType:
        function, bound = callee.__func__, (callee.__self__,)  # type: ignore[assignment]
    else:
        function = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
        bound = (callee,)  # type: ignore[assignment]
    if function is frames.MODULE_CALL and bound and frames.only_calls_forward(bound[0]):
        return functools.partial(_holding_arguments, compiling_hook(bound[0].forward))
    if type(function) is not types.FunctionType or frames.suspends(function.__code__):
        return uncompiled(callee)
    treatment = _treatment(function)
    if treatment is Treatment.TRACE:
        prepare = functools.partial(outer.parts.prepare, function, *bound)
        return prepare if kind in _TAKE_OVER_ARGUMENTS else functools.partial(_holding_arguments, prepare)
    if treatment is Treatment.PASS_THROUGH and isinstance(code := _rewritten(function), types.CodeType):
        return functools.partial(functools.partial, rewrite.with_code(function, code), *bound)
    return uncompiled(callee)


def _holding_arguments(prepare: Callable[..., Thunk], /, *args: Any, **kwargs: Any) -> Thunk:
    call = prepare(*args, **kwargs)
    if type(call) is types.FunctionType:  # a rewritten function, whose `del` would otherwise free them
        vars(call)["arguments"] = args, kwargs
    return call


_FRONT_END = ("magi_compiler.frontend", __package__)


def _prepare_warning(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> Thunk:
    """Prepare a `warnings.warn` call, raising `stacklevel` to skip our frames between a target and its caller."""
    frame, skipped = sys._getframe(1), 0
    for _ in range(stacklevel - 1):
        while frame.f_back is not None and (frame := frame.f_back).f_globals.get("__package__", "") in _FRONT_END:
            skipped += 1
    return functools.partial(warnings.warn, message, category, stacklevel + skipped, *args, **kwargs)


def _treatment(function: types.FunctionType) -> Treatment:
    return Treatment.PASS_THROUGH if output_capturing.must_stay_whole(function) else frames.treatment_of(function)


def split(function: Any, found: GraphBreak, args: Sequence[Any]) -> tuple[NotCompiled, str]:
    """Decide how to run a function that has this break, and describe for `explain` what then runs in Python."""
    if type(function) is not types.FunctionType:
        return NotCompiled(Position()), ""
    code, name = function.__code__, name_of(function).partition(" (region")[0]
    line = 0 if found.offset is None else code.co_firstlineno + found.offset
    if code.co_name != frames.REGION:
        if _treatment(function) is Treatment.CALL or (is_versioned_file(code.co_filename) and _is_leaf(args)):
            return UNCOMPILED, f"all of {name}"
        if (rewritten := _rewritten(function)) is None:
            return UNCOMPILED, f"all of {name} and what it calls, as its source cannot be found"
        line = line if isinstance(rewritten, Rewritten) else 0
    columns = tuple(found.stack[0].columns) if found.stack and found.stack[0].line == line else ()
    where = Position(line, columns, found.is_loop)
    return NotCompiled(where), f"line {line} of {name}" if line else f"the outer statements of {name}"


def _prepare_split(function: Any, how: NotCompiled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Thunk:
    if how.where is None:
        return functools.partial(function, *args, **kwargs)
    if type(function) is not types.FunctionType:
        return compiling_hook(function)(*args, **kwargs)  # type: ignore[no-any-return]
    rewritten = _rewritten(function)
    if isinstance(rewritten, Rewritten):
        return rewritten.prepare(function, how.where, args, kwargs)
    return functools.partial(function if rewritten is None else rewrite.with_code(function, rewritten), *args, **kwargs)


def name_of(function: Any) -> str:
    if function.__code__.co_name != function.__name__:  # a decorator has given it the name of what it wraps
        return f"{function.__code__.co_name} around {function.__qualname__}"
    return str(function.__qualname__)


def _is_leaf(args: Sequence[Any]) -> bool:
    return bool(args) and isinstance(args[0], nn.Module) and next(args[0].children(), None) is None


_rewrites: dict[int, tuple[types.CodeType, Rewritten | types.CodeType | None]] = {}  # by the id of the original code


def _rewritten(function: types.FunctionType) -> Rewritten | types.CodeType | None:
    """The function rewritten to run regions, or else its code with only the calls hooked, or else None."""
    code = function.__code__
    if id(code) not in _rewrites:
        made: Rewritten | types.CodeType | None = None
        if not frames.suspends(code) and (source := sources.source_of(function)) is not None:
            outline = FunctionOutline(function, source, wants_statements=_treatment(function) is Treatment.TRACE)
            with suppress(SyntaxError):  # Python limits how deeply blocks nest, and rewriting adds some
                made = (
                    Rewritten(outline, compiling_hook, _run_region)
                    if outline.statements
                    else rewrite.hooked(outline, compiling_hook)
                )
        _rewrites.setdefault(id(code), (code, made))
    return _rewrites[id(code)][1]


def _run_region(region: types.FunctionType, inputs: tuple[Any, ...]) -> Any:
    outer = outer_call.get()
    return UNCOMPILED if outer is None else outer.parts.call(region, inputs, {})


def can_reach_tensors(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the arguments, closure or globals lead to torch, a tensor or a module. If not, tracing is no use."""
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    if any(each is torch or isinstance(each, torch.Tensor | nn.Module) for each in named):
        return True
    held = containers.reachable([function, *args, *kwargs.values()], _members, _SEARCH_DEPTH)
    return any(isinstance(each, torch.Tensor | nn.Module) for each in held)


def _members(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:
        return list(cell_values(value))
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, type | types.ModuleType):
        return []
    return list((containers.children(value) or getattr(value, "__dict__", {})).values())
