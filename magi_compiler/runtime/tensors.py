"""What a guard records about tensors. It never reads their values."""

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


def has_memory(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def overlapping_groups(values: Sequence[Any]) -> list[set[int]]:
    """The sets of positions in `values` whose memory is connected by overlaps."""
    positions = [index for index, value in enumerate(values) if has_memory(value)]
    groups = {position: {position} for position in positions}
    for one, other in overlaps([values[position] for position in positions], range(len(positions))):
        joined = groups[positions[one]] | groups[positions[other]]
        groups.update(dict.fromkeys(joined, joined))
    return [group for position, group in groups.items() if len(group) > 1 and position == min(group)]


def overlaps(tensors: Sequence[torch.Tensor], written: Iterable[int]) -> set[tuple[int, int]]:
    """The pairs of positions whose storages overlap, where the first of the pair is written to."""
    spans = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        spans.append((start, start + storage.nbytes() if start else 0))
    if _are_disjoint(spans):
        return set()
    return {
        (one, other)
        for one in written
        for other, (start, end) in enumerate(spans)
        if other != one and max(start, spans[one][0]) < min(end, spans[one][1])
    }


def _are_disjoint(spans: list[tuple[int, int]]) -> bool:
    reached = 0
    for start, end in sorted(spans):
        if start < reached:
            return False
        reached = end
    return True


def span(tensor: torch.Tensor) -> int:
    """The number of elements from its first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Those elements. Copying them keeps any layout, even one with gaps or repeats."""
    return tensor.as_strided((span(tensor),), (1,))


def unbroadcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
