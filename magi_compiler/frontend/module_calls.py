"""Calling a module with its `forward` compiled, while the module itself stays as it is.

`magi_compile` replaces a module's `forward`, but `compile` must leave the original eager. Its hooks, and a
`DistributedDataParallel` around it, still have to run in Python. So where there are any, the call goes through
copies of torch's own functions, in which each callee is first handed to `_substitute`.
"""

import contextvars
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from magi_compiler._torch import attributes, frames
from magi_compiler.frontend import inlining, wrappers
from magi_compiler.frontend.breaks import rewrite, sources
from magi_compiler.frontend.breaks.outline import FunctionOutline
from magi_compiler.frontend.breaks.parts import CallableWrapper
from magi_compiler.frontend.breaks.running import uncompiled
from magi_compiler.frontend.decoration import qualified_name
from magi_compiler.frontend.target import Target

_running: contextvars.ContextVar["ModuleCall"] = contextvars.ContextVar("magi_compiler_module_call")


class ModuleCall(CallableWrapper):
    """A compiled replacement for a module's `__call__`, or for one of torch's two methods behind it."""

    def __init__(self, module: nn.Module, name: str, target: Target) -> None:
        self.module, self.name, self.target = module, name, target

    @property
    def original(self) -> Any:
        """The uncompiled call. It is looked up each time, since the module's class may change or be patched."""
        return frames.call_named(self.module, self.name)

    __wrapped__ = original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if inlining.outer_compiler() and self.target.decoration.inlining.is_refused():
                return inlining.call_outside_the_graph(self, args, kwargs)
            return (self.module if self.name == "__call__" else getattr(self.module, self.name))(*args, **kwargs)
        original = self.original
        if self._reaches_another_target():
            return original(*args, **kwargs)
        if not frames.is_module_call(original):  # its class has a `__call__` of its own
            return self._call_compiled(original, *args, **kwargs)
        if self.inner is None and not frames.runs_hooks(self.module):
            return self._call_compiled(self.module.forward, *args, **kwargs)
        token = _running.set(self)
        try:
            return _substitute(original)(*args, **kwargs)
        finally:
            _running.reset(token)

    def _reaches_another_target(self) -> bool:
        """Whether the module is decorated or compiled already, in which case those settings stay in force."""
        if issubclass(type(self.module.forward), CallableWrapper):
            return True
        return self.name != attributes.INNER_CALL and frames.is_compiled_in_place(self.module)

    def is_in_use(self) -> bool:
        """Whether calls reach this wrapper's compiled code, and not that of an earlier decoration of the module."""
        return not self._reaches_another_target() and (self.inner is None or self.inner.is_in_use())

    @functools.cached_property
    def inner(self) -> "ModuleCall | None":
        """The `ModuleCall` of the wrapped module if this one is a `DistributedDataParallel`, or else None."""
        inner = working_module(self.module)
        return None if inner is self.module else ModuleCall(inner, "__call__", self.target)

    def _call_compiled(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if type(method) is types.MethodType:
            return self.target.call(method.__func__, (method.__self__, *args), kwargs)
        return self.target.call(method, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in wrappers.FUNCTION_ATTRIBUTES:
            return getattr(self.original, name)
        raise AttributeError(f"the compiled call of a module has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<magi_compiler.compile of {type(self.module).__name__}>"

    def __reduce__(self) -> Any:
        return restore_module_call, (self.module, self.name, wrappers.saved_target(self.target))


def working_module(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, DistributedDataParallel) else module


def _hook(callee: Any) -> Any:
    return uncompiled(_substitute(callee))


def _substitute(callee: Any) -> Any:
    """Replace a callee inside `Module.__call__`: `forward` by its compiled form, and torch's own by a hooked copy."""
    call = _running.get()
    if call.inner is not None:
        if callee is call.inner.module:
            return call.inner
    elif callee is (forward := call.module.forward) or (type(callee) is types.MethodType and callee == forward):
        return functools.partial(call._call_compiled, callee)
    is_method = type(callee) is types.MethodType
    function = callee.__func__ if is_method else callee
    if type(function) is not types.FunctionType or (code := _code_of(function)) is None:
        return callee
    copy = rewrite.with_code(function, code)
    return types.MethodType(copy, callee.__self__) if is_method else copy


_codes: dict[int, tuple[types.CodeType, types.CodeType | None]] = {}  # by the id of the original code


def _code_of(function: types.FunctionType) -> types.CodeType | None:
    """The function's code with its calls hooked, or None unless it is torch's code on the way to a `forward`."""
    if (key := id(function.__code__)) not in _codes:
        is_passing = frames.treatment_of(function) is frames.Treatment.PASS_THROUGH
        source = sources.source_of(function) if is_passing else None
        code = source and rewrite.hooked(FunctionOutline(function, source, wants_statements=False), _hook)
        _codes[key] = (function.__code__, code)
    return _codes[key][1]


# Pickles name this function: its name and parameters must stay.
def restore_module_call(module: nn.Module, name: str, saved: dict[str, Any]) -> ModuleCall:
    return ModuleCall(module, name, wrappers.restored_target(saved, qualified_name(type(module), "forward")))
