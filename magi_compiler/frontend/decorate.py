"""The body of `magi_compile`: putting a compiling wrapper in place on a class, instance, function or method."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from magi_compiler import containers, dims
from magi_compiler.errors import TargetError, suggest, warn
from magi_compiler.frontend import entries, offloading
from magi_compiler.frontend.decoration import Options, decoration_for, qualified_name
from magi_compiler.frontend.target import Target
from magi_compiler.frontend.wrappers import BoundMethod, CompiledFunction, InstanceMethod, ShadowingMethod
from magi_compiler.integrations import conventions

_METHODS_ATTRIBUTE = "_magi_methods"
_KINDS = "a class, an instance with a `forward` method, a Python function or a bound method"


def decorate(target: Any, options: Options, method_name: str | None) -> Any:
    """Decorate a class, instance, function or method. An empty `options.tag` defaults to the target's name."""
    target = target.__wrapped__ if isinstance(target, ShadowingMethod) else target
    if isinstance(target, type):
        return _decorate_class(target, _tagged(options, target.__name__), method_name or "forward")
    if isinstance(target, staticmethod | classmethod):
        return type(target)(decorate(target.__func__, options, method_name))
    if isinstance(target, types.FunctionType | CompiledFunction | types.MethodType | BoundMethod | InstanceMethod):
        if method_name not in (None, target.__name__):
            raise TargetError(
                f"method_name is for classes and instances, and {target.__name__} is a function. Leave it out."
            )
        if isinstance(target, types.FunctionType | CompiledFunction):
            return _decorate_function(target, _tagged(options, target.__name__))
        function = target.__func__ if isinstance(target, types.MethodType) else target.resolve()[1]
        return _method(target.__self__, function.__name__, function, _tagged(options, type(target.__self__).__name__))
    if method_name is None and options.dims is None and (models := conventions.models_of_pipeline(target)):
        for name, model in models.items():
            decorate(model, dataclasses.replace(options, tag=options.tag and f"{options.tag}/{name}"), None)
        return target
    options = _tagged(options, type(target).__name__)
    _decorate_instance(target, options, method_name or "forward")
    if method_name is None and isinstance(target, torch.nn.Module):
        entries.cover(target, options)
    return target


def _tagged(options: Options, name: str) -> Options:
    return options if options.tag else dataclasses.replace(options, tag=name)


def _checked(function: Any, options: Options) -> Callable[..., Any]:
    function = function.original if isinstance(function, CompiledFunction) else function
    if (
        inspect.iscoroutinefunction(function)
        or inspect.isgeneratorfunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise TargetError(
            f"{function.__qualname__} is a generator or a coroutine. Decorate the tensor work that it calls."
        )
    dims.check_names(function, options.dims or ())
    return function  # type: ignore[no-any-return]


def _decorate_function(function: Any, options: Options) -> CompiledFunction:
    return CompiledFunction(_checked(function, options), options, options.config())


def _method(instance: Any, name: str, function: Any, options: Options) -> InstanceMethod:
    checked = _checked(function or getattr(type(instance), name), options)
    if conventions.is_loop_around_forward(instance, name):
        warn(
            f"{type(instance).__name__}.{name} is a Python loop around forward, and compiling it takes many traces. "
            f"Pass the model itself to magi_compile instead, and call its {name}() as usual."
        )
    target = Target(decoration_for(options, qualified_name(type(instance), name)), options.config())
    prepare_offload(instance, target)
    return InstanceMethod(instance, name, function and checked, target)


def prepare_offload(instance: Any, target: Target) -> None:
    if target.config.offload_config.model_cpu_offload and not isinstance(instance, type):
        offloading.keep_on_host(instance)


def _find_method(kind: type, name: str, held: Iterable[str] = ()) -> Any:
    """Look up the method to compile, or raise a `TargetError` that suggests the submodules named in `held`."""
    method = inspect.getattr_static(kind, name, None)
    if method is None or method is inspect.getattr_static(torch.nn.Module, "forward"):
        methods = [each for each in dir(kind) if inspect.isfunction(getattr(kind, each, None))]
        instead = f" Or decorate a module that it holds: {names}." if (names := ", ".join(held)) else ""
        raise TargetError(
            f"magi_compile takes {_KINDS}, but {kind.__name__} has no method {name!r}.{suggest(name, methods)} "
            f"Name the method to compile with method_name, or wrap the call in a function.{instead}"
        )
    if not isinstance(method, types.FunctionType | CompiledFunction | staticmethod | classmethod):
        raise TargetError(
            f"{kind.__name__}.{name} is not a Python method. Wrap the call in a function, and decorate that."
        )
    return method


def _decorate_instance(instance: Any, options: Options, name: str) -> None:
    members = getattr(instance, "__dict__", None)
    own = (members or {}).get(name)
    own = None if isinstance(own, ShadowingMethod) else own
    wrapper: Any
    if isinstance(own, InstanceMethod):
        wrapper = _method(own.__self__, own.name, own.function, options)
    elif callable(own):  # set on the object itself, as Accelerate's hooks do
        is_method = isinstance(own, types.MethodType | BoundMethod)
        wrapper = decorate(own, options, None) if is_method else _decorate_function(own, options)
    elif isinstance(
        _find_method(type(instance), name, containers.modules_held_by(instance)), staticmethod | classmethod
    ):
        wrapper = decorate(getattr(instance, name), options, None)
    else:
        wrapper = _method(instance, name, None, options)
    if members is None or name.startswith("__"):
        raise TargetError(
            f"Python does not let one {type(instance).__name__} have its own {name}. Decorate the class instead."
        )
    members[name] = wrapper
    if isinstance(wrapper, CompiledFunction):
        prepare_offload(instance, wrapper.target)


def _decorate_class(kind: type, options: Options, name: str) -> type:
    method = _find_method(kind, name)
    if isinstance(method, staticmethod | classmethod):
        setattr(kind, name, decorate(method, options, None))
        return kind
    _install(kind, name, _checked(method, options), options)
    if _METHODS_ATTRIBUTE not in vars(kind):
        setattr(kind, _METHODS_ATTRIBUTE, {})
        _attach_on_init(kind)
        if issubclass(kind, torch.nn.Module):
            entries.rebind_in_copies(kind)
    vars(kind)[_METHODS_ATTRIBUTE][name] = options
    return kind


def _install(kind: type, name: str, function: Callable[..., Any], options: Options) -> CompiledFunction:
    wrapper = CompiledFunction(function, options, None)
    if name not in vars(kind) or getattr(vars(kind)[name], "heir", None):
        wrapper.heir = kind, name
    wrapper.__set_name__(kind, name)
    setattr(kind, name, wrapper)
    return wrapper


def _attach_on_init(kind: Any) -> None:
    """Wrap the class's `__init__`, so that each new instance gets its targets and its copy of the settings."""
    own = vars(kind).get("__init__")

    @functools.wraps(kind.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if own is not None:
            own(self, *args, **kwargs)
        elif super(kind, type(self)).__init__ is not object.__init__ or type(self).__new__ is object.__new__:
            super(kind, self).__init__(*args, **kwargs)
        if not is_dynamo_compiling():
            for name, options in vars(kind)[_METHODS_ATTRIBUTE].items():
                if (wrapper := _wrapper_in(type(self), name, options)) is not None:
                    prepare_offload(self, wrapper.target_for(self))
                    if vars(kind)[_METHODS_ATTRIBUTE].keys() == {"forward"} and isinstance(self, torch.nn.Module):
                        entries.watch(self)

    kind.__init__ = __init__


def _wrapper_in(kind: type, name: str, options: Options) -> CompiledFunction | None:
    """Return the class's compiling wrapper for a method, making one if a subclass has overridden the method.

    An override keeps those entries of `dynamic_arg_dims` that name a parameter which it has.
    """
    found = inspect.getattr_static(kind, name)
    method = getattr(kind, name) if isinstance(found, CompiledFunction) else found  # which may defer to a mixin's
    if type(method) is not types.FunctionType:
        return method if isinstance(method, CompiledFunction) else None
    specs = options.dims and (tuple(spec for spec in options.dims if dims.accepts(method, spec)) or None)
    owner = next(base for base in kind.__mro__ if name in vars(base))
    is_overridden = method is not found or name not in vars(owner).get(_METHODS_ATTRIBUTE, ())
    return _install(kind, name, method, dataclasses.replace(options, dims=specs)) if is_overridden else None
