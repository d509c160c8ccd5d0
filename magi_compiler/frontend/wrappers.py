"""The wrappers that replace decorated functions and methods.

Each passes straight to the original while Dynamo traces it, so a target inside another trace is inlined, unless
`inlining.py` refuses that.
"""

import copy
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling

from magi_compiler import containers
from magi_compiler._torch.attributes import DYNAMO_MARKS, INLINE
from magi_compiler._torch.outer_compile import called_at_trace_time, self_is_an_object
from magi_compiler._torch.state import never_traced
from magi_compiler._torch.versions import TRIPS_ON_HALF_BUILT_OBJECTS
from magi_compiler.config import CompileConfig, chosen_fields, get_compile_config
from magi_compiler.dims import DimSpec
from magi_compiler.errors import MagiError, TargetError
from magi_compiler.frontend import inlining, offloading
from magi_compiler.frontend.breaks.parts import CallableWrapper
from magi_compiler.frontend.decoration import Decoration, Options, decoration_for, qualified_name
from magi_compiler.frontend.target import Target

PICKLE_VERSION = 1
TARGETS_ATTRIBUTE = "_magi_targets"
_BEHAVIOUR_ATTRIBUTES = {"__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__"}
_OWN_ATTRIBUTES = {INLINE, "original", "key", "decoration", "config", "heir", "_target", "_owner"}
FUNCTION_ATTRIBUTES = {"__name__", "__qualname__", "__annotations__", *_BEHAVIOUR_ATTRIBUTES}


class _Members(dict[str, Any]):
    """A `__dict__` that hides our attributes from `functools.wraps`. With `INLINE`, Dynamo would skip its wrapper."""

    def __iter__(self) -> Iterator[str]:  # only if this is overridden does `dict.update` call `keys`
        return (name for name in super().__iter__() if name not in _OWN_ATTRIBUTES)

    keys = __iter__  # type: ignore[assignment]


class CompiledFunction(CallableWrapper):
    """A decorated function. In a class it binds like a method, and each instance has its own compiled code."""

    stands_for_a_function = True  # so guards look for traced code behind its `__wrapped__`
    heir: tuple[type, str] | None = None  # the class and the method's name, if that class only inherits the original

    def __init__(self, function: Callable[..., Any], options: Options, config: CompileConfig | None) -> None:
        """Wrap `function`. If `config` is None, each instance takes its own copy of the global settings."""
        inherited = getattr(function, "__dict__", {}).items()
        super().__setattr__("__dict__", _Members(item for item in inherited if not item[0].startswith(DYNAMO_MARKS)))
        functools.update_wrapper(self, function, updated=())
        self.original = vars(self)[INLINE] = function  # Dynamo sees the wrapper only through the second name
        self.key = qualified_name(function)
        self.decoration = decoration_for(options, self.key)
        self.config = config
        if config is not None:
            self.decoration.inlining.add(config)
        self._target: Target | None = None
        self._owner: type | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Report the type of a plain function, since Dynamo follows `super().forward(...)` only into one.

        Dynamo then inlines the original without running `__call__`, so inlining can only be refused here.
        """
        is_inlined = not (inlining.outer_compiler() and self.decoration.inlining.decide())  # a worker has no decoration
        if self.heir is not None:  # Dynamo would not run `__get__` either
            is_inlined &= all(map(self._is_inherited_by, containers.reachable(self.heir[:1], type.__subclasses__)))
        return types.FunctionType if type(self.original) is types.FunctionType and is_inlined else CompiledFunction

    @called_at_trace_time
    def _is_inherited_by(self, kind: type) -> bool:
        """Adopt the function that the heir now inherits, and say whether this subclass would inherit it too."""
        heir, name = self.heir  # type: ignore[misc]
        found = getattr(super(heir, heir), name, None)
        function = found.original if type(found) is CompiledFunction else found
        if function is not self.original and type(function) is types.FunctionType:
            self.original = self.__wrapped__ = vars(self)[INLINE] = function
        return function is self.original and (heir not in kind.__mro__ or getattr(super(heir, kind), name) is found)

    def __getattr__(self, name: str) -> Any:
        if name in FUNCTION_ATTRIBUTES:
            return getattr(self.original, name)
        raise AttributeError(f"a compiled function has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """Support IPython's `%autoreload`, which updates a function by assigning its code, defaults and dict."""
        if name == "__dict__":
            self._take_over(value)
        elif name == "__code__" and len(value.co_freevars) != len(self.original.__code__.co_freevars):
            # After Python's own ValueError, IPython would write into this object's memory as if it were a function.
            raise TargetError(f"The new code of {self.key} has other free variables. Decorate the new function.")
        elif name in _BEHAVIOUR_ATTRIBUTES:
            setattr(self.original, name, value)
        else:
            super().__setattr__(name, value)

    def _take_over(self, members: dict[str, Any]) -> None:
        """Adopt the `__dict__` of the function's reloaded version, which may or may not be decorated."""
        if not isinstance(members.get("decoration"), Decoration):
            vars(self).update(members)
            return
        if members["key"] == self.key:  # IPython defines a single method in a scratch class, where `super()` fails
            self.original = self.__wrapped__ = vars(self)[INLINE] = members["original"]
        self.decoration = Decoration(members["decoration"].options, self.key)
        self.config, self._target = members["config"], None

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner
        self.key = self.decoration.name = qualified_name(owner, name)
        if self.config is not None and self.config.offload_config.model_cpu_offload:
            offloading.keep_on_host(owner)

    @property
    def target(self) -> Target:
        if self._target is None:
            with self.decoration.lock:
                self._target = self._target or Target(self.decoration, self.config or self.decoration.options.config())
        return self._target

    def is_one_of_many(self) -> bool:
        """Whether this function came from `compile`, and so shares its `Decoration` with equal calls of `compile`."""
        return self.decoration.options.is_drop_in and self._owner is None

    def target_for(self, instance: Any) -> Target:
        try:
            target = instance.__dict__[TARGETS_ATTRIBUTE].targets[self.key]
            if target.decoration is self.decoration:
                return target  # type: ignore[no-any-return]
        except (AttributeError, KeyError):
            pass
        if type(getattr(instance, "__dict__", None)) is not dict:
            return self.target
        with self.decoration.lock:
            return instance.__dict__.setdefault(TARGETS_ATTRIBUTE, InstanceTargets()).attach(self)  # type: ignore[no-any-return]

    def _target_of_call(self, args: tuple[Any, ...]) -> Target:
        is_method_call = self._owner is not None and args and isinstance(args[0], self._owner)
        return self.target_for(args[0]) if is_method_call else self._target or self.target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            # If it passes for a function, `__class__` has already decided to inline it.
            if inlining.outer_compiler() and self_is_an_object() and self.decoration.inlining.is_refused():
                return inlining.call_outside_the_graph(self, args, kwargs)
            return getattr(self, INLINE)(*args, **kwargs)
        target = self._target if self._owner is None else None
        return (target or self._target_of_call(args)).call(self.original, args, kwargs)

    def compiled(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the compiled code, whatever `enable_if`, `disabled` and `set_enabled` say."""
        if is_dynamo_compiling():
            return self(*args, **kwargs)
        return self._target_of_call(args).call(self.original, args, kwargs, always=True)

    @never_traced
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if (not is_dynamo_compiling() or self_is_an_object()) and self.heir is not None:
            if not self._is_inherited_by(owner or type(instance)):
                return getattr(super(self.heir[0], owner if instance is None else instance), self.heir[1])
        if TRIPS_ON_HALF_BUILT_OBJECTS and is_dynamo_compiling() and instance is not None:
            is_asked = inlining.outer_compiler() and self_is_an_object()
            return functools.partial(self if is_asked else getattr(self, INLINE), instance)
        return self if instance is None else BoundMethod(self, instance)

    def __repr__(self) -> str:
        return f"<magi_compile of {self.original!r}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledFunction":
        original = copy.deepcopy(self.original, memo)  # a function is not copied, but a `partial` and its module are
        return self if original is self.original else CompiledFunction(original, self.decoration.options, self.config)

    def __copy__(self) -> "CompiledFunction":
        return self

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        if found is self:
            return self.__qualname__
        return restore_function, (self.original, saved_target(self.target))


class _Method(CallableWrapper):
    """The base class of `BoundMethod` and `InstanceMethod`."""

    __self__: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def resolve(self) -> tuple[Target, Callable[..., Any]]:
        """Return the `Target` that compiles this method, and the method's unbound original function."""
        raise NotImplementedError

    @property
    def decoration(self) -> Decoration:
        return self.resolve()[0].decoration

    @property
    def original(self) -> Callable[..., Any]:
        return types.MethodType(self.resolve()[1], self.__self__)

    __wrapped__ = original

    def compiled(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the compiled code, whatever `enable_if`, `disabled` and `set_enabled` say."""
        if is_dynamo_compiling():
            return self(*args, **kwargs)
        target, function = self.resolve()
        return target.call(function, (self.__self__, *args), kwargs, always=True)

    def __getattr__(self, name: str) -> Any:
        if name in FUNCTION_ATTRIBUTES:
            return getattr(self.resolve()[1], name)
        raise AttributeError(f"a compiled method has no attribute {name!r}")

    def __init_subclass__(cls) -> None:
        cls.__doc__ = property(lambda self: self.resolve()[1].__doc__)  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<magi_compile of {type(self.__self__).__name__}.{self.__name__}>"


class BoundMethod(_Method):
    # A CompiledFunction bound to an instance, which is what `instance.forward` gives for a decorated class.

    __slots__ = ("__func__", "__self__", "_decoration", "_pair")  # which `functools.wraps` does not copy

    def __init__(self, function: CompiledFunction, instance: Any) -> None:
        self.__func__, self.__self__ = self._pair = function, instance
        self._decoration = function.decoration  # Dynamo can read nothing from what passes for a function

    def resolve(self) -> tuple[Target, Callable[..., Any]]:
        return self.__func__.target_for(self.__self__), self.__func__.original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, instance = self._pair  # torch 2.11 would take `__func__` for a descriptor of this class
        if is_dynamo_compiling():
            if inlining.outer_compiler() and self._decoration.inlining.is_refused():
                return inlining.call_outside_the_graph(self, args, kwargs)
            return getattr(function, INLINE)(instance, *args, **kwargs)
        return function.target_for(instance).call(function.original, (instance, *args), kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundMethod) and other.__func__ is self.__func__ and other.__self__ is self.__self__

    def __hash__(self) -> int:
        return hash((self.__func__, id(self.__self__)))

    def __reduce__(self) -> Any:
        return BoundMethod, (self.__func__, self.__self__)


class InstanceMethod(_Method):
    # A compiled method of one object. If `function` is None, the class's current method is looked up on each call.

    __slots__ = ("__self__", "function", "name", "target")

    def __init__(self, instance: Any, name: str, function: Callable[..., Any] | None, target: Target) -> None:
        self.__self__ = instance
        self.name = name
        self.function = function
        self.target = target

    def _function(self) -> Callable[..., Any]:
        function = self.function or getattr(type(self.__self__), self.name)
        return function.original if isinstance(function, CompiledFunction) else function

    def resolve(self) -> tuple[Target, Callable[..., Any]]:
        return self.target, self._function()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if inlining.outer_compiler() and self.target.decoration.inlining.is_refused():
                return inlining.call_outside_the_graph(self, args, kwargs)
            return (self.function or getattr(type(self.__self__), self.name))(self.__self__, *args, **kwargs)
        return self.target.call(self._function(), (self.__self__, *args), kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InstanceMethod":
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(vars(self))
        target = Target(self.target.decoration, self.target.config)
        InstanceMethod.__init__(copied, copy.deepcopy(self.__self__, memo), self.name, self.function, target)
        return copied

    def __reduce__(self) -> Any:
        on_class = inspect.getattr_static(type(self.__self__), self.name, None)
        function = None if self.function in (on_class, getattr(on_class, "original", None)) else self.function
        return restore_method, (self.__self__, self.name, function, saved_target(self.target))


def is_decorated_member(member: Any) -> bool:
    """Whether a member of a class's `__dict__` is a decorated method, static method or class method."""
    return isinstance(member.__func__ if isinstance(member, staticmethod | classmethod) else member, CompiledFunction)


class ShadowingMethod:
    """The base of wrappers that shadow a method in one object's `__dict__`, and call it uncompiled."""

    def __init__(self, instance: Any, name: str) -> None:
        self.__self__, self.__name__ = instance, name

    @property
    def __wrapped__(self) -> types.MethodType:
        return types.MethodType(getattr(type(self.__self__), self.__name__), self.__self__)

    @property
    def __func__(self) -> Any:
        return self.__wrapped__.__func__


class InstanceTargets:
    """An instance's targets, in its `__dict__`. A copy or a pickle keeps their settings, and finds programs anew."""

    def __init__(self, version: int = PICKLE_VERSION, chosen: dict[str, dict[str, Any]] | None = None) -> None:
        _check_version(version)
        self.targets: dict[str, Target] = {}
        self.chosen = chosen or {}

    def attach(self, function: CompiledFunction) -> Target:
        target = self.targets.get(function.key)
        if target is None or target.decoration is not function.decoration:
            if function.key in self.chosen:
                config = _restored_config(self.chosen.pop(function.key))
            else:
                config = function.config or function.decoration.options.config()
            target = self.targets[function.key] = Target(function.decoration, config)
        return target

    def __deepcopy__(self, memo: dict[int, Any]) -> "InstanceTargets":
        copied = InstanceTargets(chosen=dict(self.chosen))
        copied.targets = {key: Target(target.decoration, target.config) for key, target in self.targets.items()}
        return copied

    def __reduce__(self) -> Any:
        chosen = {key: chosen_fields(target.config) for key, target in self.targets.items()}
        return InstanceTargets, (PICKLE_VERSION, {**self.chosen, **chosen})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InstanceTargets)  # so that comparing two objects' `__dict__`s ignores it

    __hash__ = None  # type: ignore[assignment]


def saved_target(target: Target) -> dict[str, Any]:
    options = target.decoration.options
    specs = None if options.dims is None else [dataclasses.astuple(spec) for spec in options.dims]
    config = chosen_fields(target.config)
    return {
        "version": PICKLE_VERSION,
        "tag": options.tag,
        "dims": specs,
        "enable_if": options.enable_if,
        "config": config,
        "dynamic": options.dynamic,
        "stands_in": options.is_drop_in,
    }


def _check_version(version: int) -> None:
    if version != PICKLE_VERSION:
        raise MagiError(f"This object was pickled by a later magi_compiler (format {version}). Upgrade to load it.")


def _restored_config(chosen: dict[str, Any]) -> CompileConfig:
    return CompileConfig(**{**get_compile_config().model_dump(), **chosen})


def restored_target(saved: dict[str, Any], name: str) -> Target:
    _check_version(saved["version"])
    specs = None if saved["dims"] is None else tuple(DimSpec(*fields) for fields in saved["dims"])
    options = Options(
        saved["tag"], specs, saved["enable_if"], None, saved.get("dynamic"), saved.get("stands_in", False)
    )
    return Target(decoration_for(options, name), _restored_config(saved["config"]))


# Pickles name these two functions, BoundMethod and InstanceTargets: their names and parameters must stay.
def restore_function(function: Callable[..., Any], saved: dict[str, Any]) -> CompiledFunction:
    target = restored_target(saved, qualified_name(function))
    return CompiledFunction(function, target.decoration.options, target.config)


def restore_method(
    instance: Any, name: str, function: Callable[..., Any] | None, saved: dict[str, Any]
) -> InstanceMethod:
    return InstanceMethod(instance, name, function, restored_target(saved, qualified_name(type(instance), name)))
