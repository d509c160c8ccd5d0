"""Eager's arithmetic, where Inductor's differs by more than rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# Inductor's vectorised C++ spells these with `exp` and `log`, and so loses every digit of a small result.
VECTOR_FUNCTIONS = {name: staticmethod(lambda x, name=name: f"{x}.{name}()") for name in ("expm1", "atanh")}


def _divide(left: Any, right: Any, *, rounding_mode: str | None) -> Any:
    """Inductor floors the rounded quotient, and so makes `2.5 // 0.1` 25 where eager and Python have 24."""
    dtype = torch.result_type(left, right)
    if rounding_mode != "floor" or not dtype.is_floating_point:
        return NotImplemented
    wide, device = torch.promote_types(dtype, torch.float32), (left if isinstance(left, Tensor) else right).device
    left, right = (
        each.to(wide) if isinstance(each, Tensor) else torch.full((), each, dtype=wide, device=device)
        for each in (left, right)
    )
    rest = torch.fmod(left, right)
    whole = ((left - rest) / right).round()
    floored = torch.where((rest != 0) & ((rest < 0) != (right < 0)), whole - 1, whole)
    return torch.where(right == 0, left / right, floored).to(dtype)


def _sum(values: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    """A vectorised sum of bytes is wrong once it overflows."""
    if dtype not in (torch.int8, torch.uint8):
        return NotImplemented
    return values.to(dtype).sum(*args, **kwargs).to(dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum),
}
