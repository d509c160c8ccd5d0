"""Helpers for the memory of real (not fake) tensors: its extent, overlaps, and copies that keep the strides."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from magi_compiler._torch import onednn
from magi_compiler._torch.memory import has_memory as has_memory


def overlapping_groups(values: Sequence[Any]) -> list[set[int]]:
    """Group the positions in `values` of tensors whose storages overlap, directly or through a third tensor."""
    positions = [index for index, value in enumerate(values) if has_memory(value)]
    groups = {position: {position} for position in positions}
    for one, other in overlaps([values[position] for position in positions], range(len(positions))):
        joined = groups[positions[one]] | groups[positions[other]]
        groups.update(dict.fromkeys(joined, joined))
    return [group for position, group in groups.items() if len(group) > 1 and position == min(group)]


def overlaps(tensors: Sequence[torch.Tensor], written: Iterable[int]) -> set[tuple[int, int]]:
    """Find the pairs `(i, j)` of tensors whose storages overlap, where `i` is one of the `written` positions."""
    spans = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        try:
            start = storage.data_ptr()
        except RuntimeError:  # one of autograd's zero tensors, which has no memory
            start = 0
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
    """The number of storage elements from the tensor's first element to its last, gaps included."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def memory_span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of the tensor's first element, and the bytes from there to the end of its last."""
    if tensor.is_mkldnn:
        return onednn.memory_of(tensor)
    return tensor.data_ptr(), span(tensor) * tensor.element_size()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A 1-D view of the storage that the tensor spans. Copying it keeps any layout, even with gaps or overlaps."""
    return tensor.as_strided((span(tensor),), (1,))


def unbroadcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def copy_elements(to: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between two tensors of the same layout, skipping gaps and visiting broadcast elements only once."""
    if to.is_contiguous():
        to.copy_(source)
    else:
        view = unbroadcast if unbroadcast(source).numel() < span(source) else flat
        view(to).copy_(view(source))


def strided_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy with the same strides and no autograd history, even if the strides leave gaps or repeat elements."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    copy_elements(copy, tensor.detach())
    return copy


def attention_bias(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An additive bias (0 or -inf) for a boolean mask. Rows start at multiples of 8, or ATen would copy them."""
    keys = mask.shape[-1]
    padded = torch.nn.functional.pad(mask, (0, (keys // 8 + 1) * 8 - keys))  # never 0, which would be guarded
    return torch.zeros((), dtype=dtype, device=mask.device).where(padded, -torch.inf).contiguous()[..., :keys]
