"""Comparing a tensor, or an int that changes between calls, with a member of an `IntEnum` or a similar number.

From torch 2.13 Dynamo takes such a number for an object that cannot be compared with them, so that `kinds == Kind.TEXT`
is traced as a plain False and not as a mask.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.variables import ConstantVariable, TensorVariable, UserDefinedObjectVariable, constant
from torch._dynamo.variables.tensor import SymNodeVariable

from magi_compiler._torch.dynamo.dispatchers import COMPARISONS, on_comparisons
from magi_compiler._torch.dynamo.method_names import COMPARE
from magi_compiler._torch.patches import SPEED, WRONG_RESULT, Patches, Wrap, repair

_METHODS = [f"__{each.__name__}__" for each in COMPARISONS]
# Torch 2.11 has a variable of its own for a member of an enum.
_HOLDERS = (UserDefinedObjectVariable, getattr(constant, "EnumVariable", UserDefinedObjectVariable))


def _base_type(variable: Any) -> Any:
    """The base type, `int` or `float`, if the variable holds an instance of a subclass of it, and else None."""
    value = variable.value if isinstance(variable, _HOLDERS) else None
    return next((base for base in (int, float) if isinstance(value, base)), None)


def _plain(variable: Any) -> Any:
    """The built-in number, whatever the class's `__int__` would say. Dynamo guarded it when it was read."""
    if (base := _base_type(variable)) is None:
        return variable
    return getattr(variable, "_base_vt", None) or ConstantVariable.create(base.real.__get__(variable.value))


def _comparable(frame: Any, operands: Sequence[Any]) -> list[Any]:
    """Compare a symbol or a constant with the plain value of a number whose class has no comparisons of its own."""
    for number, other in (operands, reversed(operands)):
        if (base := _base_type(number)) is not None and isinstance(other, SymNodeVariable | ConstantVariable):
            if all(getattr(type(number.value), name) is getattr(base, name) for name in _METHODS):
                return list(map(_plain, operands))
    return list(operands)


def _compare(original: Callable[..., Any], variable: Any, frame: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    return original(variable, frame, _plain(other), *args, **kwargs)


@repair(SPEED, "test_a_comparison_with_an_enum_leaves_an_int_dynamic")
def beside_dynamic_numbers() -> Patches:
    yield from on_comparisons(COMPARISONS, _comparable)


@repair(WRONG_RESULT, "test_a_tensor_compares_to_a_mask", since=(2, 13))
def beside_tensors() -> Patches:
    yield Wrap(TensorVariable, COMPARE, _compare)
    yield Wrap(SymNodeVariable, COMPARE, _compare)
