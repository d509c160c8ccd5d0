"""Binding a program's stored guards to the objects of one call.

Binding checks every step against its description, so it works across processes and can say what differs. It yields
instructions that check the same by identity, which is what later calls run.
"""

import importlib
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from magi_compiler._torch import libraries
from magi_compiler.guards import accessors, steps
from magi_compiler.guards.checker import ABSENCE, Instruction, Op
from magi_compiler.guards.checks import objects, process, shapes, tensors, values
from magi_compiler.guards.checks.context import NOT_IMPORTED, BindContext, Mismatch
from magi_compiler.guards.steps import Guards

# The function that checks each kind of step, other than `Load` and `LoadModule`.
CHECKS: dict[type[steps.GuardStep], Callable[[BindContext, Any, int, Any], None]] = {
    steps.Identity: objects.identity,
    steps.TypeIs: objects.type_is,
    steps.GlobalsOf: objects.globals_of,
    steps.LiveIdentity: objects.live_identity,
    steps.SameAs: objects.same_as,
    steps.Distinct: objects.distinct,
    steps.ClassTest: objects.class_test,
    steps.Equals: values.equals,
    steps.Contents: values.same_contents,
    steps.NotNone: values.not_none,
    steps.Length: values.length,
    steps.Keys: values.keys,
    steps.Contains: values.contains,
    steps.HasMember: values.has_member,
    steps.HasAttr: values.has_attr,
    steps.TensorMatch: tensors.tensor_match,
    steps.TensorsEnd: tensors.tensors_end,
    steps.Overlaps: tensors.same_overlaps,
    steps.Shapes: shapes.conditions_hold,
    steps.TorchState: process.torch_state,
    steps.Gpu: process.gpu,
    steps.Dependency: process.dependency,
    steps.SameBehaviour: process.same_behaviour,
    steps.ConstantResult: process.constant_result,
    steps.DynamoCheck: process.dynamo_check,
}


@dataclass
class Binding:
    """The result of checking a program's guards against one call. The linker makes a checker from it."""

    instructions: list[Instruction]
    objects: dict[int, Any]  # what each identity slot of the program stands for here
    values: list[Any]  # what each register held
    referents: list[weakref.ref[Any]]  # the objects that are required, but not kept alive


def bind(guards: Guards, roots: Sequence[Any], dependencies: Mapping[str, str]) -> Binding:
    """Check the guards against a call's `roots`, and emit instructions. Raises `Mismatch` at the first failure."""
    if len(roots) != len(guards.roots):
        raise Mismatch(0, "the function's parameters changed")
    context = BindContext(guards, roots, dependencies)
    registers = context.values
    for position, step in enumerate(guards.steps):
        context.position, register = position, step.register
        if type(step) is steps.Load:
            registers.append(_load(context, step, register, registers[register]))
        elif type(step) is steps.LoadModule:
            registers.append(_load_module(context, step.name))
        elif (value := registers[register]) is not NOT_IMPORTED:
            CHECKS[type(step)](context, step, register, value)
    if context.not_imported:
        # The traced code imports these as it runs. Everything else matches, so an eager call would import them too.
        for name in context.not_imported:
            try:
                importlib.import_module(name)
            except ImportError:
                raise Mismatch(len(guards.steps), f"module {name}: cannot be imported") from None
        return bind(guards, roots, dependencies)
    return Binding(context.instructions, context.objects, context.values, context.referents)


def _load(context: BindContext, step: steps.Load, register: int, base: Any) -> Any:
    if base is NOT_IMPORTED:
        return base
    op, operand = accessors.lower(step.accessor, step.key, base)
    context.emit(op, register, operand)
    try:
        return accessors.perform(op, context.values[operand] if op is Op.ITEM_AT else operand, base)
    except ABSENCE:
        raise context.mismatch(f"{context.name(len(context.values))}: present -> absent") from None


def _load_module(context: BindContext, name: str) -> Any:
    module = sys.modules.get(name, NOT_IMPORTED)
    if module is NOT_IMPORTED:
        context.not_imported.append(name)
    libraries.set_up(name)
    context.emit(Op.CONST, 0, module)
    return module
