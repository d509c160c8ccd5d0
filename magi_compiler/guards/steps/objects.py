"""The steps that check a value's identity and type, and which values are the same object.

Each object that the trace depended on has a numbered slot, by which the bytecode names it.
"""

import enum
import functools
import operator
import types
import weakref
from typing import Any

from magi_compiler.fingerprint.digests import is_versioned_module
from magi_compiler.fingerprint.identity import WHOLE, describe, describe_scope, describe_whole, own_bases
from magi_compiler.fingerprint.references import reference_to
from magi_compiler.guards.checker import Op
from magi_compiler.guards.steps.base import GuardStep
from magi_compiler.guards.steps.context import BindContext, show

_PERMANENT = (type, types.CodeType, types.ModuleType, types.BuiltinFunctionType, enum.Enum)


class Identity(GuardStep):
    """Checks that the value matches the description of the traced object, and is the one object in its slot."""

    slot: int
    description: str | None

    def check(self, context: BindContext, value: Any) -> None:
        describer = describe_whole if str(self.description).startswith(WHOLE) else describe
        _fill_slot(context, self, value, describer)
        emit_identity(context, self.register, value)


class GlobalsOf(GuardStep):
    """Checks that the value is the globals dict of the described module, and is the one dict in its slot."""

    slot: int
    description: str | None

    def check(self, context: BindContext, value: Any) -> None:
        _fill_slot(context, self, value, describe_scope)
        context.emit(Op.IS, self.register, value)


class TypeIs(GuardStep):
    """Checks that the value's type matches the description of the traced class, and is the one class in its slot."""

    slot: int
    description: str | None

    def check(self, context: BindContext, value: Any) -> None:
        _fill_slot(context, self, type(value), describe, "type({})")
        context.emit(Op.TYPE_IS, self.register, type(value))


class LiveIdentity(GuardStep):
    """Checks that the value is the very object that was traced. Code with this guard cannot be cached on disk."""

    position: int  # in `Guards.live`

    def check(self, context: BindContext, value: Any) -> None:
        if context.live[self.position]() is not value or value is None:
            raise context.changed(self.register, "one object", "another")
        emit_identity(context, self.register, value)


class SameAs(GuardStep):
    """Checks that the value is the same object as that in register `other`."""

    other: int

    def check(self, context: BindContext, value: Any) -> None:
        if context.available([self.other]) and value is not context.values[self.other]:
            one, other = map(context.name, (self.register, self.other))
            raise context.mismatch(f"{one} is no longer the same object as {other}")
        context.emit(Op.SAME_AS, self.register, self.other)


class Distinct(GuardStep):
    """Checks that the objects in the registers `apart` differ from each other, and from those in `rest`."""

    apart: list[int]
    rest: list[int]

    def check(self, context: BindContext, value: Any) -> None:
        apart, rest = ([each for each in part if context.available([each])] for part in (self.apart, self.rest))
        first: dict[int, int] = {}
        for each in (*apart, *rest):
            if (other := first.setdefault(id(context.values[each]), each)) != each and other in apart:
                raise context.mismatch(f"{context.name(each)} is now the same object as {context.name(other)}")
        count = len(apart)

        def are_distinct(*found: Any) -> bool:
            own = set(map(id, found[:count]))
            return len(own) == count and own.isdisjoint(map(id, found[count:]))

        context.emit_call(operator.is_not if count + len(rest) == 2 else are_distinct, *apart, *rest)


class ClassTest(GuardStep):
    """Checks that `isinstance` or `issubclass` of the value and the class in register `base` is as traced."""

    test: str
    base: int
    expected: bool

    def check(self, context: BindContext, value: Any) -> None:
        name, base, expected = self.test, self.base, self.expected
        test: Any = isinstance if name == "isinstance" else issubclass
        if context.available([base]) and test(value, context.values[base]) != expected:
            asked = f"{name}({context.name(self.register)}, {context.name(base)})"
            raise context.mismatch(f"{asked}: {expected} -> {not expected}")
        context.emit_call(lambda tested, kind: test(tested, kind) == expected, self.register, base)


def _fill_slot(
    context: BindContext, step: Identity | GlobalsOf | TypeIs, value: Any, describer: Any, pattern: str = "{}"
) -> None:
    """Check an object against a step's description, and assign it to the step's numbered slot.

    Slots and objects must match one to one, so that objects alias each other exactly as they did in the trace.
    """
    register, slot, expected = step.register, step.slot, step.description
    if slot in context.objects and context.objects[slot] is value:
        return
    if (found := describer(value)) != expected:
        raise context.changed(register, expected, found or show(value), pattern)
    if slot in context.objects or id(value) in context.slots:
        raise context.changed(register, expected, "another object like it", pattern)
    context.objects[slot], context.slots[id(value)] = value, slot
    if isinstance(value, type) and (bases := own_bases(value)):  # if it gains a member or a base, it is described again
        context.emit(Op.PROBE, 0, (functools.partial(getattr, value, "__mro__"), value.__mro__))
        context.counted.update(bases)


def emit_identity(context: BindContext, register: int, value: Any) -> None:
    is_torchs = isinstance(value, types.FunctionType) and reference_to(value) and is_versioned_module(value.__module__)
    if is_torchs or isinstance(value, _PERMANENT) or not type(value).__weakrefoffset__:
        context.emit(Op.IS, register, value)
    else:  # a guard must not keep a model alive
        context.referents.append(alive := weakref.ref(value))
        context.emit_call(lambda found: found is alive() and found is not None, register)
