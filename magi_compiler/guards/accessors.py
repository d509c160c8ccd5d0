"""Accessors: the ways in which a guard reads one value from another, such as `attr`, and their text in messages."""

import collections
import dataclasses
import functools
import gc
import operator
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from magi_compiler._torch import attributes
from magi_compiler._torch.generated import float_as_tensor
from magi_compiler.fingerprint.literals import from_source
from magi_compiler.fingerprint.references import find_name
from magi_compiler.guards.checker import Op

BY_KEY = "by_key"  # the accessor of a dict's item whose key another register holds
PLAIN_CONTAINERS = (dict, collections.OrderedDict, types.MappingProxyType, set, frozenset)


def _stored_item(key: Any, mapping: dict[Any, Any]) -> Any:
    """Read a dict's item, bypassing a subclass's `__getitem__` and `__missing__` as Dynamo did."""
    if not dict.__contains__(mapping, key):
        raise KeyError(key)
    return dict.__getitem__(mapping, key)


def _reordering(_: None, mapping: collections.OrderedDict[Any, Any]) -> tuple[int, ...]:
    """The position of each key of an OrderedDict in its underlying dict, which ignores `move_to_end`."""
    return tuple(map(list(dict.keys(mapping)).index, collections.OrderedDict.keys(mapping)))


# Each takes the step's operand and the value to look into.
_HELPERS: dict[str, Callable[[Any, Any], Any]] = {
    "generic_attr": lambda name, owner: object.__getattribute__(owner, name),
    "list_item": lambda index, items: list.__getitem__(items, index),
    "key_at": lambda index, mapping: list(dict.keys(mapping))[index],
    "value_at": lambda index, mapping: list(dict.values(mapping))[index],
    "member_at": lambda index, members: list(members)[index],
    "members": lambda _, members: tuple(members),
    "reordering": _reordering,
    "viewed_mapping": lambda _, view: gc.get_referents(view)[0],  # behind a mapping proxy, or a dict's keys
    "call": lambda _, function: function(),
    "dataclass_fields": lambda _, instance: dataclasses.fields(instance),
    "float_tensor": lambda _, number: float_as_tensor(number),
    "from_numpy": lambda _, array: torch.as_tensor(array),
    "subclass_metadata": lambda _, tensor: attributes.flatten_subclass(tensor)[1],
    "int": lambda _, number: int(number),
}


def lower(kind: str, operand: Any, base: Any) -> tuple[Op, Any]:
    """Choose the checker instruction that reads from `base` by the accessor `kind`. Guard the base's type first."""
    if kind == "attr" or (kind == "generic_attr" and type(base).__getattribute__ is object.__getattribute__):
        return Op.ATTR, sys.intern(operand)
    if kind == "item" or (kind == "dict_item" and type(base) in PLAIN_CONTAINERS):
        return Op.ITEM, from_source(operand)
    if kind == BY_KEY:
        return Op.ITEM_AT, operand
    if kind == "dict_item":
        return Op.APPLY, functools.partial(_stored_item, from_source(operand))
    if kind == "call_with":
        args, kwargs = from_source(operand)
        return Op.APPLY, operator.methodcaller("__call__", *args, **kwargs)
    if kind == "named_item":
        return Op.APPLY, functools.partial(_stored_item, find_name(operand))
    return Op.APPLY, type if kind == "type" else functools.partial(_HELPERS[kind], operand)


def perform(op: Op, operand: Any, base: Any) -> Any:
    if op is Op.ATTR:
        return getattr(base, operand)
    return base[operand] if op in (Op.ITEM, Op.ITEM_AT) else operand(base)


_SPELLINGS = {
    "attr": "{base}.{operand}",
    "generic_attr": "{base}.{operand}",
    "item": "{base}[{operand}]",
    "dict_item": "{base}[{operand}]",
    "named_item": "{base}[{operand}]",
    BY_KEY: "{base}[{operand}]",
    "list_item": "{base}[{operand}]",
    "key_at": "list({base})[{operand}]",
    "member_at": "list({base})[{operand}]",
    "value_at": "list({base}.values())[{operand}]",
    "members": "tuple({base})",
    "reordering": "the order of {base}",
    "type": "type({base})",
    "call": "{base}()",
    "call_with": "{base}(...)",
    "subclass_metadata": "the metadata of {base}",
}
_PLUMBING = re.compile(rf"\.(?:__dict__|__globals__|{'|'.join(attributes.MEMBER_DICTS)})\['(\w+)'\]")


def extended(path: str, accessor: str, key: Any) -> str:
    return _SPELLINGS.get(accessor, "{base}").format(base=path, operand=key)


def without_plumbing(path: str) -> str:
    text = _PLUMBING.sub(r".\1", _PLUMBING.sub(r".\1", path))
    return re.sub(r"^kwargs\['(\w+)'\]", r"\1", text)
