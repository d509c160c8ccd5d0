"""The ways into a decorated module other than its `forward`.

Those that are known by convention are compiled too. Any other warns if it does the work while `forward` never runs.
"""

import dataclasses
import functools
import inspect
import sys
import types
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from magi_compiler import containers, conventions, switches
from magi_compiler.errors import warn
from magi_compiler.fingerprint.digests import cell_values, nested_code
from magi_compiler.frontend.decoration import Decoration, Options, qualified_name
from magi_compiler.frontend.frames.rewrite import suspends
from magi_compiler.frontend.target import Target
from magi_compiler.frontend.wrappers import BoundMethod, InstanceMethod, StandIn

_PREPARE_STEP = "prepare_inputs_for_generation"


def cover(module: torch.nn.Module, options: Options) -> None:
    """For a module whose `forward` has just been decorated with these options."""
    parts = conventions.modules_run_by_generate(module)
    for part in parts:
        _add_entry(part, "forward", module, options)
    if conventions.drops_masks(module) and _is_free(module, _PREPARE_STEP):
        vars(module).pop(_PREPARE_STEP, None)
        if options.dims is None:
            vars(module)[_PREPARE_STEP] = MaskKeeper(module, _PREPARE_STEP)
    can_watch = isinstance(module.forward, InstanceMethod) and not parts
    for name in _working_methods(module):
        if conventions.is_entry_method(type(module), name):
            _add_entry(module, name, module, options)
        elif can_watch and name not in vars(module):
            vars(module)[name] = Watcher(module, name)


def watch(module: torch.nn.Module, target: Target) -> None:
    """For a new instance of a class whose `forward` is decorated. Its other methods are not compiled, but warn."""
    members = vars(module)
    if names := [name for name in _working_methods(module) if name not in members]:
        members.update({name: Watcher(module, name) for name in names})
        target.on_first_use.append(functools.partial(_stop_watching, members))


def _stop_watching(members: dict[str, Any]) -> None:
    for name in [name for name, member in list(members.items()) if isinstance(member, Watcher)]:
        members.pop(name, None)


def _is_inside_forward(kind: type[torch.nn.Module]) -> bool:
    """A `forward` that runs eagerly, as `forward.original` does, is eager throughout."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def _is_free(module: torch.nn.Module, name: str) -> bool:
    """Whether the method is still the class's plain function, apart from what an earlier decoration has added."""
    is_plain = type(inspect.getattr_static(type(module), name, None)) is types.FunctionType
    return is_plain and isinstance(vars(module).get(name), EntryMethod | StandIn | None)


def _add_entry(owner: torch.nn.Module, name: str, module: torch.nn.Module, options: Options) -> None:
    if _is_free(owner, name):
        options = dataclasses.replace(options, dims=None)  # the dims that were named are those of `forward`
        config = options.config()
        config.on_error = "eager"  # the user did not ask for this method, so it must go on working
        target = Target(Decoration(options, qualified_name(type(owner), name)), config)
        vars(owner)[name] = EntryMethod(InstanceMethod(owner, name, None, target), type(module))


def _working_methods(module: torch.nn.Module) -> list[str]:
    """The model's public methods that mention its layers or weights, themselves or through its other methods."""
    # What comes after the last `forward` is a library's base class, with methods for saving, moving and the like.
    classes = [each for each in type(module).__mro__ if not each.__module__.startswith("torch.")]
    last = max((index for index, each in enumerate(classes) if "forward" in vars(each)), default=len(classes))
    methods = {
        name: _behind_decorators(member)
        for each in reversed(classes[: last + 1])
        for name, member in vars(each).items()
        if type(member) is types.FunctionType and name not in ("forward", "__init__")
    }
    mentions = {name: {word for each in functions for word in _names(each)} for name, functions in methods.items()}
    working = {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}
    while more := {name for name in methods if name not in working and mentions[name] & working}:
        working |= more
    return [
        name
        for name, functions in methods.items()
        if name in working and not name.startswith("_") and _is_free(module, name) and all(map(_returns, functions))
    ]


def _behind_decorators(function: types.FunctionType, depth: int = 4) -> list[types.FunctionType]:
    """The function and those in its closure, because not every decorator sets `__wrapped__`."""
    found = [function]
    for inner in cell_values(function) if depth else ():
        if type(inner) is types.FunctionType:
            found += _behind_decorators(inner, depth - 1)
    return found


def _names(function: types.FunctionType) -> set[str]:
    return {name for code in nested_code(function.__code__) for name in code.co_names}


def _returns(function: types.FunctionType) -> bool:
    return not suspends(function.__code__)


def _has_run(module: torch.nn.Module) -> bool:
    """A copy of a decorated class's instance keeps its watchers, which `forward` then does not remove."""
    target = module.forward.parts()[0] if isinstance(module.forward, BoundMethod) else None
    return target is not None and bool(target.variants or target.breaks or target.stats.eager_calls)


def _has_data(*values: Any) -> bool:
    return any(not isinstance(tensor, torch.nn.Parameter) for _, tensor in containers.tensors_in(values))


# Pickles name the three classes below.
class EntryMethod(InstanceMethod):
    # A method that is compiled because the `forward` of an `outer` module is.

    def __init__(self, method: InstanceMethod, outer: type[torch.nn.Module]) -> None:
        super().__init__(method.__self__, method.name, method.function, method.target)
        self.outer = outer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _is_inside_forward(self.outer) or not _has_data(args, kwargs):
            return getattr(type(self.__self__), self.name)(self.__self__, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __reduce__(self) -> Any:
        return EntryMethod, (InstanceMethod(self.__self__, self.name, self.function, self.target), self.outer)


class Watcher(StandIn):
    """Warns if its method computes something, and `forward` has still not run."""

    leaves_when_forward_runs = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, name = self.__self__, self.__name__
        result = getattr(type(module), name)(module, *args, **kwargs)
        if is_dynamo_compiling() or vars(module).get(name) is not self or not _has_data(result):
            return result
        vars(module).pop(name, None)
        if not (_has_run(module) or _is_inside_forward(type(module))):
            kind = type(module).__name__
            warn(
                f"{kind}.{name} ran uncompiled: magi_compile compiles {kind}.forward, which has not been called. "
                f"To compile this method, pass method_name={name!r}, or decorate the module that it calls."
            )
        return result


class MaskKeeper(StandIn):
    """Gives `generate()` back the mask that it drops, so that batches with and without padding share programs."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if args and (switches.are_untouched() or switches.is_enabled()):
            if (mask := conventions.dropped_mask(self.__self__, args[0], kwargs)) is not None:
                kwargs["attention_mask"] = mask
        return self.__wrapped__(*args, **kwargs)
