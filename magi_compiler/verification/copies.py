"""Copying all that a call can reach, so that it can run many times and leave the user's objects alone.

The arguments are simply copied. A function also reaches things by name: its closure, its globals, and attributes of
classes and Python modules. Those names are bound to copies while the call runs, and bound back afterwards.
"""

import contextlib
import copy
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from magi_compiler import containers
from magi_compiler._torch.versions import is_users_file
from magi_compiler.code_names import names_in
from magi_compiler.errors import TargetError
from magi_compiler.verification.contents import PLAIN, children, is_ours
from magi_compiler.verification.subject import undecorated

_UNBOUND: Any = object()
_CONTAINERS = (list, tuple, dict, set, frozenset, deque, functools.partial, types.MethodType, types.SimpleNamespace)
_STATEFUL = (torch.Tensor, torch.nn.Module, torch.Generator, np.ndarray, np.random.Generator, random.Random)


@dataclass(frozen=True)
class Variable:
    """A variable that code can read or assign: a global, a closure cell, a class attribute or a default argument."""

    label: str
    owner: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, dict | type):
            return (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get(self.name, _UNBOUND)
        try:
            return getattr(self.owner, self.name)
        except ValueError:  # an empty cell
            return _UNBOUND

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if isinstance(self.owner, dict):
            self.owner.pop(self.name) if value is _UNBOUND else self.owner.update({self.name: value})
        else:
            delattr(self.owner, self.name) if value is _UNBOUND else setattr(self.owner, self.name, value)


class Reachable:
    """The objects and variables that a function can get to from these roots. Libraries' own globals are left out."""

    def __init__(self, function: Callable[..., Any], roots: Any) -> None:
        self._function, self._roots = function, roots
        self._objects: dict[int, Any] = {}
        self._variables: dict[tuple[int, str], Variable] = {}
        self._names: set[str] = set()  # every global and attribute name in the user's code
        self._namespaces: list[Any] = []  # the user's classes and Python modules
        pending = [function, roots]
        while pending:
            while pending:
                if id(value := pending.pop()) not in self._objects and not isinstance(value, PLAIN):
                    self._objects[id(value)] = value
                    pending += self._inside(value)
            pending += self._named_members()

    def _inside(self, value: Any) -> list[Any]:
        if is_ours(value):
            return [undecorated(value)]
        if isinstance(value, types.FunctionType):
            return self._used_by(value)
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget, value.fset] if isinstance(value, property) else [value.__func__]
        if isinstance(value, type | types.ModuleType):
            if not _is_users(value):
                return []
            self._namespaces.append(value)
            methods = [each for name, each in vars(value).items() if name in ("forward", "__call__")]
            return [*methods, *value.__mro__[1:]] if isinstance(value, type) else []
        hooks = list(vars(value).values()) if isinstance(value, torch.nn.Module) else []
        return [type(value), *hooks, *(item for _, item in children(value))]

    def _used_by(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        variables = [Variable(name, cell, "cell_contents") for name, cell in cells]
        is_library = not is_users_file(code.co_filename)
        if is_library and function is not self._function:  # a decorator's wrapper may hold a function of the user's
            return [value for each in variables if type(value := each.get()) is types.FunctionType]
        names = names_in(code).names
        self._names.update(names)
        variables += [Variable(name, function.__globals__, name) for name in names if not is_library]
        variables += [Variable(f"{code.co_name}.{name}", function, name) for name in ("__defaults__", "__kwdefaults__")]
        return self._add(variables)

    def _named_members(self) -> list[Any]:
        """The attributes of the user's classes and Python modules whose names occur in the user's code."""
        return self._add(
            [
                Variable(f"{space.__name__}.{name}", space if isinstance(space, type) else vars(space), name)
                for space in self._namespaces
                for name in sorted(self._names & vars(space).keys())
                if not name.startswith("__")
            ]
        )

    def _add(self, variables: list[Variable]) -> list[Any]:
        new = {key: each for each in variables if (key := (id(each.owner), each.name)) not in self._variables}
        self._variables.update(new)
        return [each.get() for each in new.values()]

    @contextlib.contextmanager
    def copied(self, convert: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Iterator["Copy"]:
        """Bind the variables to copies for the block. `convert` makes the copy of each floating-point tensor."""
        memo = {key: value for key, value in self._objects.items() if _is_shared(value)}
        tensors = [value for value in self._objects.values() if isinstance(value, torch.Tensor)]
        variables = list(self._variables.values())
        originals = [each.get() for each in variables]
        try:
            behind = [_copy_tensor(each, memo, convert) for each in tensors]
            leaves = {id(memo[id(each)]): leaf for each, leaf in zip(tensors, behind, strict=True)}
            roots = copy.deepcopy(self._roots, memo)
            values = [copy.deepcopy(value, memo) if _holds_state(value) else value for value in originals]
        except Exception as error:  # a user's __deepcopy__ or __reduce__ may raise anything
            raise TargetError(
                f"verify runs copies, and cannot copy the target or its arguments: {type(error).__name__}: {error}. "
                "Give that object a __deepcopy__ method."
            ) from error
        with contextlib.ExitStack() as stack:
            for variable, original, value in zip(variables, originals, values, strict=True):
                stack.callback(variable.set, original)
                variable.set(value)
            yield Copy(roots, variables, leaves)


@dataclass(frozen=True)
class Copy:
    roots: Any
    variables: list[Variable]
    leaves: dict[int, torch.Tensor]  # by the id of each copied tensor, the leaf that collects its gradient

    def named_values(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for variable in self.variables:
            label = variable.label
            while label in found:  # another scope has the same name
                label += "'"
            value = variable.get()
            found[label] = value if isinstance(value, PLAIN) or _holds_state(value) else None
        return found


def _copy_tensor(tensor: torch.Tensor, memo: dict[int, Any], convert: Any) -> torch.Tensor:
    """Copy a tensor into deepcopy's memo, keeping its aliasing. Returns the leaf that gets the copy's gradient."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and tensor.is_leaf:
        return copy.deepcopy(tensor, memo)
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        is_converted = convert is not None and (tensor.is_floating_point() or tensor.is_complex())
        copied = leaf = convert(tensor.detach()) if is_converted else copy.deepcopy(tensor.detach(), memo)
        if isinstance(tensor, torch.nn.Parameter):
            copied = leaf = torch.nn.Parameter(copied, tensor.requires_grad)
        elif tensor.is_leaf:
            copied.requires_grad_(tensor.requires_grad)
        else:  # the call may write to it, which autograd does not allow of a leaf
            leaf = copied.clone().requires_grad_()
            copied = leaf.clone() if 0 in copied.stride() else copied.copy_(leaf)
        if tensor.is_leaf and tensor.grad is not None:
            copied.grad = tensor.grad.detach().to(copied.dtype, copy=True)
    vars(copied).update(vars(tensor))
    memo[id(tensor)] = copied
    return leaf


def _is_users(space: type | types.ModuleType) -> bool:
    name = space.__module__ if isinstance(space, type) else space.__name__
    path = getattr(sys.modules.get(name), "__file__", None)
    if path is None:  # a notebook, a script that was run from a string, or a module written in C
        return name == "__main__" or name not in sys.modules
    return is_users_file(path)


def _is_shared(value: Any) -> bool:
    """Whether a value must be shared and not copied: a Python module, or a handle such as a lock, file or sentinel."""
    if type(value) is object or isinstance(value, types.ModuleType):
        return True
    if is_ours(value) or isinstance(value, (*_CONTAINERS, *_STATEFUL)) or hasattr(type(value), "__deepcopy__"):
        return False
    try:
        copy.copy(value)
    except (TypeError, RuntimeError):
        return True
    return False


def _holds_state(value: Any) -> bool:
    """Whether a variable's value may hold state, and so must be copied. A library's op or logger is not copied."""
    if is_ours(value):
        return isinstance(undecorated(value), types.MethodType)
    if isinstance(value, (type, types.ModuleType, *PLAIN)):
        return False
    if isinstance(value, (*_CONTAINERS, *_STATEFUL)) or _is_users(type(value)):
        return True
    held = containers.reachable([value], lambda each: (item for _, item in children(each)), depth=4)
    return any(isinstance(each, torch.Tensor) or _is_kv_cache(each) for each in held)


def _is_kv_cache(value: Any) -> bool:
    """Whether the value seems to be a library's KV cache, which has no tensors until the call fills it."""
    return type(value).__name__.endswith("Cache") and not callable(value)
