"""Writing out the contents of dataclasses, containers and the like as text, so that a guard can compare them."""

import dataclasses
import enum
import types
from typing import Any

import torch

from magi_compiler._torch import distributed
from magi_compiler.fingerprint.identity import describe
from magi_compiler.fingerprint.literals import NotLiteral, try_source

_MAX_DEPTH = 12


def contents(value: Any) -> str | None:
    """The value's contents as text that is the same in any process, or None if it may hold hidden state."""
    try:
        return _contents(value, 0)
    except NotLiteral:
        return None


def _contents(value: Any, depth: int) -> str:
    if (text := try_source(value) or distributed.describe(value)) is not None:
        return text
    if isinstance(value, type | enum.Enum | types.FunctionType) and (text := describe(value)) is not None:
        return text
    if distributed.is_placement(value):
        return f"{type(value).__qualname__} {value!r}"
    if type(value) in (set, frozenset):
        return f"{type(value).__name__}({', '.join(sorted(_contents(member, depth + 1) for member in value))})"
    if isinstance(value, dict):
        parts: Any = value.items()
    elif isinstance(value, tuple | list):
        parts = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, torch.Tensor):
        parts = [getattr(value, each.name) for each in dataclasses.fields(value)]
    else:
        raise NotLiteral
    if depth > _MAX_DEPTH:
        raise NotLiteral
    return f"{type(value).__qualname__}({', '.join(_contents(part, depth + 1) for part in parts)})"
