"""Finding which of a module's methods use which of its layers, from the names in their bytecode."""

import types

import torch

from magi_compiler import containers
from magi_compiler._torch.frames import suspends
from magi_compiler.code_names import cell_values, names_in

_MOST_DECORATORS = 4


def working_methods(module: torch.nn.Module) -> list[str]:
    """The model's public methods that mention its layers or weights, themselves or through its other methods."""
    methods = _own_methods(module)
    words = {name: _names(functions) for name, functions in methods.items()}
    working = {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}
    while more := {name for name in methods if name not in working and words[name] & working}:
        working |= more
    return [
        name
        for name, functions in methods.items()
        if name in working and not name.startswith("_") and not any(suspends(each.__code__) for each in functions)
    ]


def children_used_by(module: torch.nn.Module, method: str) -> dict[str, torch.nn.Module]:
    """The child modules that a method names, directly or through methods other than `forward`."""
    methods, words = _own_methods(module), {method}
    while more := {word for name in words & methods.keys() for word in _names(methods[name])} - words:
        words |= more
    return {name: child for name, child in module.named_children() if name in words}


def _own_methods(module: torch.nn.Module) -> dict[str, list[types.FunctionType]]:
    # What comes after the last `forward` is a library's base class, with methods for saving, moving and the like.
    classes = [each for each in type(module).__mro__ if not each.__module__.startswith("torch.")]
    last = max((index for index, each in enumerate(classes) if "forward" in vars(each)), default=len(classes))
    return {
        name: list(containers.reachable([member], _functions_in_closure, _MOST_DECORATORS))
        for each in reversed(classes[: last + 1])
        for name, member in vars(each).items()
        if type(member) is types.FunctionType and name not in ("forward", "__init__")
    }


def _functions_in_closure(function: types.FunctionType) -> list[types.FunctionType]:
    """The functions that a decorator's wrapper may be hiding. Not every decorator sets `__wrapped__`."""
    return [each for each in cell_values(function) if type(each) is types.FunctionType]


def _names(functions: list[types.FunctionType]) -> set[str]:
    return {name for each in functions for name in names_in(each.__code__).names}
