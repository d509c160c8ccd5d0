"""Writing plain values, such as tuples, dtypes and devices, as Python source, and reading them back."""

import functools
import math
import sys
from types import CodeType
from typing import Any

import torch

from magi_compiler._torch import distributed

_ATOMS = (type(None), bool, int, str, bytes, type(...), range)
_TORCH_SINGLETONS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
NAMESPACE: dict[str, Any] = {"torch": torch}


class NotLiteral(Exception):
    pass


def to_source(value: Any) -> str:
    """Write a plain value as a Python expression that is the same in every process. Raises `NotLiteral` otherwise."""
    kind = type(value)
    if kind in _ATOMS or kind in _TORCH_SINGLETONS:
        return repr(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else f"float('{value}')"
    if kind is complex:
        return f"complex({to_source(value.real)}, {to_source(value.imag)})"
    if kind is torch.device:
        return f"torch.device('{value}')"
    if kind is slice:
        return f"slice{to_source((value.start, value.stop, value.step))}"
    if kind is tuple:
        return f"({', '.join(map(to_source, value))}{',' if len(value) == 1 else ''})"
    if kind is list:
        return f"[{', '.join(map(to_source, value))}]"
    if kind is torch.Size:
        return f"torch.Size({to_source(list(value))})"
    if kind in (set, frozenset):
        return f"{kind.__name__}([{', '.join(sorted(map(to_source, value)))}])"
    if kind is dict:
        return "{" + ", ".join(f"{to_source(key)}: {to_source(item)}" for key, item in value.items()) + "}"
    if (source := distributed.placement_source(value)) is not None:
        return source
    raise NotLiteral(kind.__qualname__)


def try_source(value: Any) -> str | None:
    try:
        return to_source(value)
    except (NotLiteral, RecursionError):
        return None


def from_source(source: str) -> Any:
    if source[0] == source[-1] == "'" and "\\" not in source:
        return sys.intern(source[1:-1])  # a dict finds an interned key without comparing its characters
    return eval(_compiled(source), NAMESPACE)


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<magi_compiler literal>", "eval")


def is_immutable(value: Any) -> bool:
    """Whether the value is one of Python's own constants, or a tuple or frozenset of them."""
    if type(value) in (tuple, frozenset):
        return all(map(is_immutable, value))
    return type(value) in (type(None), bool, int, float, complex, str, bytes, type(...))


def same_value(left: Any, right: Any) -> bool:
    """Equality as compiled code sees it: 1, 1.0 and True differ, as do 0.0 and -0.0, while NaN equals itself."""
    if left is right:
        return True
    kind = type(left)
    if kind is not type(right):
        return False
    if kind is float:
        return left.hex() == right.hex()
    if kind in (tuple, list):
        return len(left) == len(right) and all(map(same_value, left, right))
    if kind in (complex, slice, dict, set, frozenset):
        return try_source(left) == try_source(right)
    return bool(left == right)
