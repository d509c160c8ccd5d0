"""Dynamo's sources as paths from the call's arguments: what lies above one, and the real value at its end."""

import itertools
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch._dynamo.source import ChainedSource, TypeSource

from magi_compiler._torch.dynamo.guards import Untranslatable, loads_of, root_of

_LOADS: dict[str, Any] = {
    "attr": getattr,
    "generic_attr": object.__getattribute__,
    "item": lambda value, key: value[key],
    "dict_item": dict.__getitem__,
    "list_item": list.__getitem__,
    "type": lambda value, _: type(value),
    "key_at": lambda value, index: next(itertools.islice(dict.keys(value), index, None)),
    "value_at": lambda value, index: next(itertools.islice(dict.values(value), index, None)),
}
# Namespaces, such as globals and closures, whose contents code reads without loading the namespace itself.
_NAMESPACES = (type, types.FunctionType, types.ModuleType, types.CellType, types.MappingProxyType)


class Unrepeatable(Exception):
    """The call does something that a copy of its nodes would not do, or this call differs from the recorded one."""


class Diverged(BaseException):
    """Reuse went wrong halfway, as when a retraced call gives another result. The trace must restart with less reuse.

    It is no `Exception`, which Dynamo would take for a fault of its own.
    """


def chain(source: Any) -> Iterator[Any]:
    """Yield a source of Dynamo's and then each of its bases, as in `self.a.b`, `self.a`, `self`."""
    yield source
    while isinstance(source, ChainedSource):
        yield (source := source.base)


def starts_with_any(source: Any, names: Collection[str]) -> bool:
    """Whether the source or one of its bases has one of these names. A name leaves out wrappers that only mark it."""
    return any(each.name in names for each in chain(source))


def is_below_any(source: Any, names: Collection[str]) -> bool:
    """Whether the source is one of the named ones, or a part of one. An object's class is no part of it."""
    own = itertools.takewhile(lambda each: type(each) is not TypeSource, chain(source))
    return any(each.name in names for each in own)


def is_below(source: Any, name: str) -> bool:
    return name in source.name and is_below_any(source, (name,))


def instance_of_class(source: Any) -> Any:
    """The source of `x` if the given source passes through `type(x)`, or else None."""
    return next((each.base for each in reversed([*chain(source)]) if type(each) is TypeSource), None)


def loads(source: Any) -> list[tuple[Any, Any]]:
    """The functions, each with its operand, that lead from the value of `source.base` to its own."""
    try:
        return [(_LOADS[kind], operand) for kind, operand in loads_of(source)]
    except (Untranslatable, KeyError):
        raise Unrepeatable(f"it reads {source.name}") from None


def follow(value: Any, steps: list[tuple[Any, Any]]) -> Any:
    try:
        for load, operand in steps:
            value = load(value, operand)
    except (AttributeError, LookupError, TypeError, ValueError, StopIteration):
        raise Unrepeatable("a value is missing") from None
    return value


class Values:
    """The real values of sources. A trace changes no real object, so each is looked up once."""

    def __init__(self, output: Any) -> None:
        self._roots = {"local": output.root_tx.f_locals, "global": output.root_tx.f_globals}
        self._known: dict[str, Any] = {}

    def __getitem__(self, source: Any) -> Any:
        if source.name not in self._known:
            self._known[source.name] = self._find(source)
        return self._known[source.name]

    def _find(self, source: Any) -> Any:
        if isinstance(source, ChainedSource):
            return follow(self[source.base], loads(source))
        try:
            kind, name = root_of(source) or ("", "")
            return self._roots[kind][name]
        except (Untranslatable, KeyError):
            raise Unrepeatable(f"it reads {source.name}") from None

    def leads_through_tensor(self, source: Any) -> bool:
        """Whether the source reads from a tensor. A shape or a view comes from the fake, and has no guard."""
        return any(isinstance(self[each], torch.Tensor) for each in chain(source) if each.name != source.name)

    def needs_its_owner(self, source: Any) -> bool:
        """Whether code reaches the value only through an argument, module or list, and not by a global or class."""
        try:
            for each in chain(source):
                if each.name != source.name:
                    if isinstance(value := self[each], _NAMESPACES):
                        return False
                    if isinstance(value, torch.nn.Module | list | tuple):
                        return True
            return (root_of(each) or ("",))[0] == "local"
        except (Unrepeatable, Untranslatable):
            return False
