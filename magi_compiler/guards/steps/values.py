"""The steps that check constants, containers and attributes."""

import collections
import weakref
from collections.abc import Mapping
from typing import Any

from magi_compiler._torch import distributed
from magi_compiler.contrast import shortened
from magi_compiler.fingerprint import literals
from magi_compiler.fingerprint.contents import contents
from magi_compiler.guards import accessors
from magi_compiler.guards.checker import Op
from magi_compiler.guards.steps.base import GuardStep
from magi_compiler.guards.steps.context import BindContext, show


class Equals(GuardStep):
    """Checks that the value equals a constant."""

    source: str  # in Python

    def check(self, context: BindContext, value: Any) -> None:
        expected = literals.from_source(self.source)
        if not literals.same_value(value, expected):
            raise context.changed(self.register, show(expected), show(value))
        if value is None or type(value) is bool:
            context.emit(Op.IS, self.register, value)
        else:  # the live value, where it is immutable, passes on identity alone
            context.emit(Op.SAME_VALUE, self.register, value if literals.is_immutable(value) else expected)


class Contents(GuardStep):
    """Checks the contents of a value that is no plain constant, such as a dataclass."""

    text: str  # from `fingerprint/contents.py`

    def check(self, context: BindContext, value: Any) -> None:
        expected = self.text
        if (found := contents(value)) != expected:
            raise context.changed(self.register, expected, found or show(value))
        if distributed.describe(value) is None:  # `==` would miss 1 against 1.0, and fields that it does not compare
            context.emit_call(lambda found: contents(found) == expected, self.register)
        else:  # groups, meshes and DTensor specs never change, and a guard must not keep a group alive
            bound = weakref.ref(value)
            context.emit_call(lambda found: found is bound() or contents(found) == expected, self.register)


class NotNone(GuardStep):
    """Checks that the value is not None."""

    def check(self, context: BindContext, value: Any) -> None:
        if value is None:
            raise context.changed(self.register, "a value", None)
        context.emit_call(lambda found: found is not None, self.register)


class Length(GuardStep):
    """Checks the length of a container."""

    expected: int

    def check(self, context: BindContext, value: Any) -> None:
        expected = self.expected
        found = len(value) if hasattr(value, "__len__") else None
        if found != expected:
            raise context.changed(self.register, expected, found, "len({})")
        context.emit(Op.LENGTH, self.register, expected)


class Keys(GuardStep):
    """Checks that a mapping has exactly these keys."""

    source: str  # a tuple, in Python
    is_ordered: bool

    def check(self, context: BindContext, value: Any) -> None:
        source, ordered = self.source, self.is_ordered
        expected, found = literals.from_source(source), stored_keys(value) if isinstance(value, Mapping) else None
        if found is None or not (literals.same_value(found, expected) if ordered else set(found) == set(expected)):
            raise context.changed(self.register, *_differing_keys(expected, found), "keys of {}")
        if any(type(key) is not str for key in expected):  # 1, 1.0 and True are equal keys
            context.emit_call(lambda mapping: literals.same_value(stored_keys(mapping), expected), self.register)
            return
        if type(value) not in accessors.PLAIN_CONTAINERS:
            context.emit_call(lambda mapping: stored_keys(mapping) == found, self.register)
            return
        if ordered and len(found) > 1:
            context.emit_call(lambda mapping: tuple(mapping) == found, self.register)
            return
        context.emit(Op.LENGTH, self.register, len(found))
        for key in found:
            context.emit(Op.CONTAINS, self.register, key)


class Contains(GuardStep):
    """Checks that a dict or set has, or lacks, a constant key."""

    source: str
    expected: bool

    def check(self, context: BindContext, value: Any) -> None:
        key, expected = literals.from_source(self.source), self.expected
        base: Any = dict
        if not isinstance(value, dict):
            base = next((kind for kind in accessors.PLAIN_CONTAINERS if isinstance(value, kind)), None)
        if base is None or base.__contains__(value, key) != expected:
            raise context.mismatch(f"{self.source} in {context.name(self.register)}: {expected} -> {not expected}")
        if type(value) in accessors.PLAIN_CONTAINERS:
            context.emit(Op.CONTAINS if expected else Op.LACKS, self.register, key)
        else:
            context.emit_call(lambda found: base.__contains__(found, key) == expected, self.register)


class HasMember(GuardStep):
    """Checks that a dict or set has, or lacks, the object in register `member`."""

    member: int
    expected: bool

    def check(self, context: BindContext, value: Any) -> None:
        key, expected = self.member, self.expected
        if context.available([key]) and (context.values[key] in value) != expected:
            member = shortened(show(context.values[key]))
            raise context.mismatch(f"{member} in {context.name(self.register)}: {expected} -> {not expected}")
        context.emit_call(lambda members, member: (member in members) == expected, self.register, key)


class HasAttr(GuardStep):
    """Checks that the value has, or lacks, an attribute."""

    name: str
    expected: bool

    def check(self, context: BindContext, value: Any) -> None:
        name, expected = self.name, self.expected
        if hasattr(value, name) != expected:
            old, new = ("present", "absent") if expected else ("absent", "present")
            raise context.mismatch(f"{context.name(self.register)}.{name}: {old} -> {new}")
        context.emit(Op.HAS_ATTR if expected else Op.LACKS_ATTR, self.register, name)


def _differing_keys(expected: Any, found: tuple[Any, ...] | None) -> tuple[str, str]:
    """The old and new keys as text for a message. If many are shared, only the keys that differ are shown."""
    shared = set(expected) & set(found or ())
    if found is None or len(shared) < 3 or len(shared) == len(expected) == len(found):
        return show(expected), show(found)
    old, new = (", ".join(["...", *(show(key) for key in side if key not in shared)]) for side in (expected, found))
    return f"({old})", f"({new})"


def stored_keys(mapping: Any) -> tuple[Any, ...]:
    """A mapping's keys in order, bypassing the methods of a subclass of `dict`."""
    if isinstance(mapping, collections.OrderedDict):
        return tuple(collections.OrderedDict.keys(mapping))
    return tuple(dict.keys(mapping) if isinstance(mapping, dict) else mapping)
