"""Unwrapping the model or function given to `verify`, so that copies of it can be compiled with other settings."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from magi_compiler.config import CompileConfig
from magi_compiler.errors import TargetError
from magi_compiler.frontend.decorate import decorate
from magi_compiler.frontend.decoration import Options, live_decorations
from magi_compiler.frontend.module_calls import ModuleCall
from magi_compiler.frontend.wrappers import BoundMethod, CompiledFunction, InstanceMethod, is_decorated_member

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Subject:
    """The undecorated function behind the model or function given to `verify`, with its options and instance."""

    function: Function  # never compiled
    options: Options
    config: CompileConfig
    instance: Any = None  # the function's first argument, if it is a method
    module: torch.nn.Module | None = None  # if set, the function is its `forward`, and its hooks run too

    @classmethod
    def of(cls, target: Any) -> "Subject":
        if isinstance(target, type):
            raise TargetError(f"verify was given the class {target.__name__}. Pass an instance of it.")
        if isinstance(call := getattr(target, "forward", target), ModuleCall):
            subject, found = cls.of(call.module), call.target
            own = dataclasses.replace(subject, options=found.decoration.options, config=found.config)
            return own if call.is_in_use() else subject
        if isinstance(target, BoundMethod | InstanceMethod):
            found, function = target.resolve()
            return cls(function, found.decoration.options, found.config, target.__self__)
        if isinstance(target, CompiledFunction):
            return cls(target.original, target.decoration.options, target.config or target.decoration.options.config())
        if isinstance(target, types.MethodType):
            subject = cls.of(target.__func__)
            return dataclasses.replace(subject, instance=target.__self__)
        if isinstance(target, types.FunctionType):
            options = Options(target.__name__, None, None, None)
            return cls(target, options, options.config())
        name = _method_to_verify(target)
        method = getattr(target, name) if name else target
        subject = cls.of(method if inspect.isfunction(method) or _is_method(method) else _as_function(method))
        if not _is_decorated(method):
            options = dataclasses.replace(subject.options, tag=getattr(target, "__name__", type(target).__name__))
            subject = dataclasses.replace(subject, options=options)
        is_forward = name == "forward" and isinstance(target, torch.nn.Module)
        return dataclasses.replace(subject, module=target) if is_forward else subject

    @property
    def name(self) -> str:
        return self.options.tag

    def decorated(self, function: Function, config: CompileConfig) -> Function:
        """Decorate the function with this config. The result shares no programs or counters with the user's model."""
        options = dataclasses.replace(self.options, config_patch=lambda _: config, is_drop_in=False)
        wrapper: Function = decorate(function, options, None)
        return wrapper


def _is_method(value: Any) -> bool:
    return isinstance(value, types.MethodType | BoundMethod | InstanceMethod)


def _is_decorated(value: Any) -> bool:
    return isinstance(getattr(value, "__func__", value), CompiledFunction | InstanceMethod)


def _method_to_verify(instance: Any) -> str | None:
    """The name of the method to verify, or None for a callable with no Python method, such as a partial or builtin."""
    scopes = [getattr(instance, "__dict__", {}), *map(vars, type(instance).__mro__)]
    members = (item for scope in scopes for item in scope.items())
    names = {name for name, value in members if is_decorated_member(value) or isinstance(value, InstanceMethod)}
    if len(names) > 1 and "forward" not in names:
        raise TargetError(
            f"{type(instance).__name__} has several decorated methods: {', '.join(sorted(names))}. "
            f"Pass one of them, as in verify(model.{min(names)}, ...)."
        )
    if names:
        return "forward" if "forward" in names else names.pop()
    if callable(getattr(instance, "forward", None)):
        return "forward"
    if not callable(instance):
        raise TargetError(f"verify cannot call a {type(instance).__name__}. Pass a module, a function or a method.")
    return "__call__" if isinstance(instance.__call__, types.MethodType) else None


def _as_function(callee: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return callee(*args, **kwargs)

    return call


def undecorated(value: Any) -> Any:
    """The original function behind a compiled wrapper. Anything else is returned as it is."""
    return value.original if isinstance(value, CompiledFunction | BoundMethod | InstanceMethod) else value


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Restore all counts of eager calls afterwards, so that verify's own runs do not show in the user's reports."""
    decorations = live_decorations()
    targets = [target for decoration in decorations for target in decoration.targets]
    all_stats = [each.stats for each in (*decorations, *targets)]
    with contextlib.ExitStack() as stack:
        for stats in all_stats:
            stack.callback(setattr, stats, "eager_calls", stats.eager_calls)
        yield
