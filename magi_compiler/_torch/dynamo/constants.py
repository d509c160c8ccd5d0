"""Dynamo's variables for numbers, strings and other literals."""

from typing import Any

from torch._dynamo.variables import ConstantVariable


def is_literal(variable: Any) -> bool:
    """Whether the variable holds a value of a builtin type, not of a user's subclass. A lazy variable stays lazy.

    From torch 2.16 each such type has a subclass of `ConstantVariable`, defined beside it.
    """
    kind = type(variable)
    return issubclass(kind, ConstantVariable) and kind.__module__ == ConstantVariable.__module__
