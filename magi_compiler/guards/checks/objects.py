"""Checks of a value's identity and type, and of which values are the same object."""

import enum
import operator
import types
import weakref
from typing import Any

from magi_compiler.fingerprint.digests import is_versioned_module
from magi_compiler.fingerprint.identity import WHOLE, describe, describe_scope, describe_whole, own_bases
from magi_compiler.fingerprint.references import reference_to
from magi_compiler.guards import steps
from magi_compiler.guards.checker import Op
from magi_compiler.guards.checks.context import BindContext, show

_PERMANENT = (type, types.CodeType, types.ModuleType, types.BuiltinFunctionType, enum.Enum)


def identity(context: BindContext, step: steps.Identity, register: int, value: Any) -> None:
    describer = describe_whole if str(step.description).startswith(WHOLE) else describe
    _fill_slot(context, register, value, step.slot, step.description, describer)
    emit_identity(context, register, value)


def globals_of(context: BindContext, step: steps.GlobalsOf, register: int, value: Any) -> None:
    _fill_slot(context, register, value, step.slot, step.description, describe_scope)
    context.emit(Op.IS, register, value)


def type_is(context: BindContext, step: steps.TypeIs, register: int, value: Any) -> None:
    _fill_slot(context, register, type(value), step.slot, step.description, describe, "type({})")
    context.emit(Op.TYPE_IS, register, type(value))


def live_identity(context: BindContext, step: steps.LiveIdentity, register: int, value: Any) -> None:
    if context.guards.live[step.position]() is not value or value is None:
        raise context.changed(register, "one object", "another")
    emit_identity(context, register, value)


def same_as(context: BindContext, step: steps.SameAs, register: int, value: Any) -> None:
    other = step.other
    if context.available([other]) and value is not context.values[other]:
        raise context.mismatch(f"{context.name(register)} is no longer the same object as {context.name(other)}")
    context.emit(Op.SAME_AS, register, other)


def distinct(context: BindContext, step: steps.Distinct, register: int, value: Any) -> None:
    apart, rest = ([each for each in part if context.available([each])] for part in (step.apart, step.rest))
    first: dict[int, int] = {}
    for each in (*apart, *rest):
        if (other := first.setdefault(id(context.values[each]), each)) != each and other in apart:
            raise context.mismatch(f"{context.name(each)} is now the same object as {context.name(other)}")
    count = len(apart)

    def are_distinct(*found: Any) -> bool:
        own = set(map(id, found[:count]))
        return len(own) == count and own.isdisjoint(map(id, found[count:]))

    context.emit_call(operator.is_not if count + len(rest) == 2 else are_distinct, *apart, *rest)


def class_test(context: BindContext, step: steps.ClassTest, register: int, value: Any) -> None:
    name, base, expected = step.test, step.base, step.expected
    test: Any = isinstance if name == "isinstance" else issubclass
    if context.available([base]) and test(value, context.values[base]) != expected:
        asked = f"{name}({context.name(register)}, {context.name(base)})"
        raise context.mismatch(f"{asked}: {expected} -> {not expected}")
    context.emit_call(lambda tested, kind: test(tested, kind) == expected, register, base)


def _fill_slot(
    context: BindContext,
    register: int,
    value: Any,
    slot: int,
    expected: str | None,
    describer: Any,
    pattern: str = "{}",
) -> None:
    """Check an object's description and assign it to its slot. Slots and objects must match one to one."""
    if slot in context.objects and context.objects[slot] is value:
        return
    if (found := describer(value)) != expected:
        raise context.changed(register, expected, found or show(value), pattern)
    if slot in context.objects or id(value) in context.slots:
        raise context.changed(register, expected, "another object like it", pattern)
    context.objects[slot], context.slots[id(value)] = value, slot
    if isinstance(value, type):  # a class that gains a member is described again
        for base in set(own_bases(value)) - context.counted:
            context.counted.add(base)
            context.emit(Op.PROBE, 0, (vars(base).__len__, len(vars(base))))


def emit_identity(context: BindContext, register: int, value: Any) -> None:
    is_torchs = isinstance(value, types.FunctionType) and reference_to(value) and is_versioned_module(value.__module__)
    if is_torchs or isinstance(value, _PERMANENT) or not type(value).__weakrefoffset__:
        context.emit(Op.IS, register, value)
    else:  # a guard must not keep a model alive
        context.referents.append(alive := weakref.ref(value))
        context.emit_call(lambda found: found is alive() and found is not None, register)
