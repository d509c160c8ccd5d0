"""Checks of constants, containers and attributes."""

import collections
import copy
import weakref
from collections.abc import Mapping
from types import NoneType
from typing import Any

from magi_compiler._torch import distributed
from magi_compiler.contrast import shortened
from magi_compiler.fingerprint import literals
from magi_compiler.fingerprint.contents import contents
from magi_compiler.guards import accessors, steps
from magi_compiler.guards.checker import Op
from magi_compiler.guards.checks.context import BindContext, show


def equals(context: BindContext, step: steps.Equals, register: int, value: Any) -> None:
    expected = literals.from_source(step.source)
    if not literals.same_value(value, expected):
        raise context.changed(register, show(expected), show(value))
    if value is None or type(value) is bool:
        context.emit(Op.IS, register, value)
    else:  # the live value, where it is immutable, passes on identity alone
        context.emit(Op.SAME_VALUE, register, value if _is_immutable(value) else expected)


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in (int, float, str, NoneType)


def same_contents(context: BindContext, step: steps.Contents, register: int, value: Any) -> None:
    expected = step.text
    if (found := contents(value)) != expected:
        raise context.changed(register, expected, found or show(value))
    if distributed.describe(value) is None:
        copied = copy.deepcopy(value)
        context.emit_call(lambda found: found == copied or contents(found) == expected, register)
    else:  # groups, meshes and DTensor specs never change, and a guard must not keep a group alive
        bound = weakref.ref(value)
        context.emit_call(lambda found: found is bound() or contents(found) == expected, register)


def not_none(context: BindContext, step: steps.NotNone, register: int, value: Any) -> None:
    if value is None:
        raise context.changed(register, "a value", None)
    context.emit_call(lambda found: found is not None, register)


def length(context: BindContext, step: steps.Length, register: int, value: Any) -> None:
    expected = step.expected
    found = len(value) if hasattr(value, "__len__") else None
    if found != expected:
        raise context.changed(register, expected, found, "len({})")
    context.emit(Op.LENGTH, register, expected)


def keys(context: BindContext, step: steps.Keys, register: int, value: Any) -> None:
    source, ordered = step.source, step.is_ordered
    expected, found = literals.from_source(source), _keys(value) if isinstance(value, Mapping) else None
    if found is None or not (literals.same_value(found, expected) if ordered else set(found) == set(expected)):
        raise context.changed(register, *_unshared(expected, found), "keys of {}")
    if any(type(key) is not str for key in expected):  # 1, 1.0 and True are equal keys
        context.emit_call(lambda mapping: literals.same_value(_keys(mapping), expected), register)
        return
    if type(value) not in accessors.PLAIN_CONTAINERS:
        context.emit_call(lambda mapping: _keys(mapping) == found, register)
        return
    if ordered and len(found) > 1:
        context.emit_call(lambda mapping: tuple(mapping) == found, register)
        return
    context.emit(Op.LENGTH, register, len(found))
    for key in found:
        context.emit(Op.CONTAINS, register, key)


def contains(context: BindContext, step: steps.Contains, register: int, value: Any) -> None:
    key, expected = literals.from_source(step.source), step.expected
    base: Any = dict
    if not isinstance(value, dict):
        base = next((kind for kind in accessors.PLAIN_CONTAINERS if isinstance(value, kind)), None)
    if base is None or base.__contains__(value, key) != expected:
        raise context.mismatch(f"{step.source} in {context.name(register)}: {expected} -> {not expected}")
    if type(value) in accessors.PLAIN_CONTAINERS:
        context.emit(Op.CONTAINS if expected else Op.LACKS, register, key)
    else:
        context.emit_call(lambda found: base.__contains__(found, key) == expected, register)


def has_member(context: BindContext, step: steps.HasMember, register: int, value: Any) -> None:
    key, expected = step.member, step.expected
    if context.available([key]) and (context.values[key] in value) != expected:
        member = shortened(show(context.values[key]))
        raise context.mismatch(f"{member} in {context.name(register)}: {expected} -> {not expected}")
    context.emit_call(lambda members, member: (member in members) == expected, register, key)


def has_attr(context: BindContext, step: steps.HasAttr, register: int, value: Any) -> None:
    name, expected = step.name, step.expected
    if hasattr(value, name) != expected:
        old, new = ("present", "absent") if expected else ("absent", "present")
        raise context.mismatch(f"{context.name(register)}.{name}: {old} -> {new}")
    context.emit(Op.HAS_ATTR if expected else Op.LACKS_ATTR, register, name)


def _unshared(expected: Any, found: tuple[Any, ...] | None) -> tuple[str, str]:
    """The old and new keys as text for a message. If many are shared, only the keys that differ are shown."""
    shared = set(expected) & set(found or ())
    if found is None or len(shared) < 3 or len(shared) == len(expected) == len(found):
        return show(expected), show(found)
    old, new = (", ".join(["...", *(show(key) for key in side if key not in shared)]) for side in (expected, found))
    return f"({old})", f"({new})"


def _keys(mapping: Any) -> tuple[Any, ...]:
    if isinstance(mapping, collections.OrderedDict):
        return tuple(collections.OrderedDict.keys(mapping))
    return tuple(dict.keys(mapping) if isinstance(mapping, dict) else mapping)
