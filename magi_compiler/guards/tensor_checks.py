"""What a guard records about a tensor. It never reads its values."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from magi_compiler._torch import state

_PROPERTIES = ("'s type", ".dtype", ".device", ".requires_grad", "'s kind")


def _properties(tensor: torch.Tensor) -> list[Any]:
    kind = type(tensor)
    name = kind.__name__ if kind in (torch.Tensor, torch.nn.Parameter) else f"{kind.__module__}.{kind.__qualname__}"
    dtype = str(tensor.dtype).removeprefix("torch.")
    return [name, dtype, str(tensor.device), tensor.requires_grad, state.tensor_kind(tensor)]


def description(tensor: torch.Tensor, sizes: state.Sizes, strides: state.Sizes, streamed_to: str | None) -> list[Any]:
    """None stands for a dynamic size or stride. A streamed weight may be on the host or already on the device."""
    name, dtype, device, *rest = _properties(tensor)
    return [name, dtype, device if streamed_to is None else f"cpu or {streamed_to}", *rest, list(sizes), list(strides)]


def difference(expected: list[Any], value: Any) -> tuple[str, Any, Any] | None:
    """The first property that differs, with its old and new value."""
    if not isinstance(value, torch.Tensor):
        return "", "a tensor", None if value is None else f"a {type(value).__name__}"
    *properties, sizes, strides = expected
    for name, old, new in zip(_PROPERTIES, properties, _properties(value), strict=True):
        if old != new and not (name == ".device" and new in old.split(" or ")):
            return name, old, new
    for name, old, new in ((".shape", sizes, value.shape), (".stride()", strides, value.stride())):
        if len(old) != len(new) or any(fixed is not None and fixed != now for fixed, now in zip(old, new, strict=True)):
            return name, str(tuple(old)).replace("None", "*"), tuple(new)
    return None


def checker(tensors: Sequence[torch.Tensor], descriptions: Iterable[list[Any]]) -> Callable[..., bool]:
    sizes, strides = zip(*(each[-2:] for each in descriptions), strict=True)
    return state.tensor_checker(tensors, sizes, strides)
