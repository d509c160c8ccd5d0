"""The Python state that untraced code, such as a custom op's kernel, can reach by the names in its bytecode."""

import collections
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from magi_compiler._torch import attributes
from magi_compiler._torch.versions import is_installed_file, is_versioned_file
from magi_compiler.code_names import names_in

CONTAINERS = (dict, list, set, collections.deque)
_MOST_PLACES = 2000
_LEAVES = (int, float, str, bytes, types.NoneType, torch.Tensor)
_CALLED_UNNAMED = {"__call__", "forward", "backward", "jvp", "vmap", attributes.TORCH_DISPATCH}


class Binding(NamedTuple):
    """A value with the place that holds it: a global, an attribute, a closure variable or an item."""

    owner: Any  # a dict of globals or of attributes, a class, a cell or a container
    key: Any  # within the owner
    name: str  # as the code spells it. An item has the name of its container
    value: Any

    def reader(self) -> Callable[[], Any]:
        """A function that gives the present value, or raises if there is none."""
        if type(self.owner) is types.CellType:
            return functools.partial(getattr, self.owner, "cell_contents")
        return functools.partial(
            operator.getitem, vars(self.owner) if isinstance(self.owner, type) else self.owner, self.key
        )


class NamedState:
    """Follows globals, closures, attributes and items from some functions, into the functions that they name too.

    An attribute counts if any of that code mentions its name. Only the user's code and `packages` are entered.
    """

    def __init__(self, roots: Iterable[Any], packages: Iterable[str] = ()) -> None:
        self._packages, self.mentioned = set(packages), set(_CALLED_UNNAMED)
        self._assigned, self._mutated = set[str](), set[str]()
        self.objects: dict[int, tuple[Any, str]] = {id(each): (each, "") for each in roots}  # each with its name
        self.places: list[Binding] = []
        known = None
        while known != (known := (len(self.objects), len(self.mentioned))) and len(self.places) < _MOST_PLACES:
            self.places = []  # code that was found late may name more attributes of an object that was found early
            for value, name in list(self.objects.values()):
                self._visit(value, name)

    def is_written(self, place: Binding) -> bool:
        return place.name in self._assigned or self.is_filled(place.owner)

    def is_filled(self, container: Any) -> bool:
        value, name = self.objects.get(id(container), (None, ""))
        return issubclass(type(value), CONTAINERS) and name in self._mutated

    def _reach(self, values: Iterable[Any], name: str = "") -> None:
        for value in values:
            if not issubclass(type(value), _LEAVES) and len(self.objects) < _MOST_PLACES:
                self.objects.setdefault(id(value), (value, name))

    def _add(self, places: Iterable[Binding]) -> None:
        for place in places:
            self.places.append(place)
            self._reach([place.value], place.name)

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, types.MethodType | staticmethod | classmethod):
            self._reach([value.__func__, getattr(value, "__self__", None)])
        elif issubclass(kind, functools.partial):
            self._reach([value.func, *value.args, *value.keywords.values()])
        elif issubclass(kind, property):
            self._reach([value.fget])
        elif issubclass(kind, dict | list | tuple):
            items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
            self._add(
                Binding(value, key, name, each) for (key, each), _ in zip(items, range(_MOST_PLACES), strict=False)
            )
        elif issubclass(kind, types.ModuleType):
            self._add(self._members(vars(value)) if self._is_entered(vars(value)) else ())
        elif issubclass(kind, type):
            home = getattr(sys.modules.get(value.__module__), "__dict__", {})
            self._add(self._members(vars(value), value) if self._is_entered(home) else ())
            self._reach(value.__bases__)
        elif isinstance(members := getattr(value, "__dict__", None), dict):
            inner = (members.get(each, {}) for each in attributes.MEMBER_DICTS if issubclass(kind, torch.nn.Module))
            self._add(place for each in (members, *inner) for place in self._members(each))
            self._reach([kind])

    def _visit_function(self, function: types.FunctionType) -> None:
        code, cells = function.__code__, []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not assigned yet
                cells.append(Binding(cell, name, name, cell.cell_contents))
        if self._is_entered({**function.__globals__, "__file__": code.co_filename}):
            names = names_in(code)
            self.mentioned |= names.mentioned
            self._assigned |= names.assigned
            self._mutated |= names.mutated
            self._add((*cells, *self._members(function.__globals__)))
            self._reach(function.__defaults__ or ())
        else:  # a decorator holds the user's function
            self._reach(each.value for each in cells if isinstance(each.value, types.FunctionType | types.MethodType))

    def _members(self, members: Any, owner: Any = None) -> Iterator[Binding]:
        for name in sorted(self.mentioned.intersection(members)):
            yield Binding(members if owner is None else owner, name, name, members[name])

    def _is_entered(self, scope: dict[str, Any]) -> bool:
        """Whether to follow code in the module with these globals. Built-in modules and notebooks both lack a file."""
        package, file = str(scope.get("__name__")).partition(".")[0], str(scope.get("__file__"))
        if package in sys.builtin_module_names or is_versioned_file(file):
            return False
        return package in self._packages or not is_installed_file(file)
