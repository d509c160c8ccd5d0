"""Comparing a tensor, or an int that changes between calls, with a member of an `IntEnum` or a like kind of number.

From torch 2.13 Dynamo takes such a number for an object that cannot be compared with them, so that `kinds == Kind.TEXT`
is traced as a plain False and not as a mask. This can go when Dynamo compares with subclasses of int and float.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, TensorVariable, UserDefinedObjectVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from magi_compiler._torch import versions

_COMPARISONS = {getattr(operator, name): f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _base_type(variable: Any) -> Any:
    """`int` or `float` if the variable holds an instance of a subclass of it, and else None."""
    value = variable.value if isinstance(variable, UserDefinedObjectVariable) else None
    return next((base for base in (int, float) if isinstance(value, base)), None)


def _plain(variable: Any) -> Any:
    """The built-in number, whatever the class's `__int__` would say. Dynamo guarded it when it was read."""
    if (base := _base_type(variable)) is None:
        return variable
    return getattr(variable, "_base_vt", None) or ConstantVariable.create(base.real.__get__(variable.value))


def _comparable(operands: Sequence[Any]) -> list[Any]:
    """Beside a symbol, a number that compares as its base type does is replaced by the plain one."""
    for number, other in (operands, reversed(operands)):
        if (base := _base_type(number)) is not None and isinstance(other, SymNodeVariable):
            if all(getattr(type(number.value), name) is getattr(base, name) for name in _COMPARISONS.values()):
                return list(map(_plain, operands))
            other = ConstantVariable.create(other.evaluate_expr())  # its own methods are traced, on the pinned int
            return [number if each is number else other for each in operands]
    return list(operands)


def _step(original: Callable[..., Any], frame: Any) -> Any:
    """Dynamo has bound its handlers of comparisons for good, so the operands are replaced on the stack."""
    position = frame.instruction_pointer
    if position is not None and frame.instructions[position].opname == "COMPARE_OP":
        frame.stack[-2:] = _comparable(frame.stack[-2:])
    return original(frame)


def _call(original: Callable[..., Any], function: Any, frame: Any, args: Any, kwargs: Any) -> Any:
    is_comparison = any(function.fn is each for each in _COMPARISONS) and len(args) == 2
    return original(function, frame, _comparable(args) if is_comparison else args, kwargs)


def _compare(original: Callable[..., Any], variable: Any, frame: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    return original(variable, frame, _plain(other), *args, **kwargs)


def repairs() -> list[tuple[Any, str, Any]]:
    found = [(InstructionTranslatorBase, "step", _step), (BuiltinVariable, "call_function", _call)]
    if (release := versions.release()) < (2, 13):
        return found
    name = "richcompare_impl" if release < (2, 14) else "tp_richcompare_impl"
    return [*found, (TensorVariable, name, _compare), (SymNodeVariable, name, _compare)]
