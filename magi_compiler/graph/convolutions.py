"""Recognising the convolutions that our kernels take, and moving an image's channels to its last dim and back.

An image is a batch with its channels in dim 1, followed by one, two or three spatial dims.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import shapes
from magi_compiler.graph.effects import EFFECTS, Effects
from magi_compiler.graph.nodes import TRACED, arguments_of, value_of

# In the meta of the copies that `channels_to_last` and `channels_to_first` add.
TO_LAST, TO_FIRST = "magi_channels_to_last", "magi_channels_to_first"

_RANKS = {torch.conv1d: 1, torch.conv2d: 2, torch.conv3d: 3}
_DEFAULTS = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


class ConvolutionCall(NamedTuple):
    """The arguments of a convolution, with one number in each tuple for each spatial dim."""

    x: Node
    weight: Node
    bias: Node | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def is_convolution(node: Node) -> bool:
    return node.op == "call_function" and node.target in _RANKS


def supported_convolution(node: Node) -> ConvolutionCall | None:
    """The arguments of a convolution that our kernels support (on the CPU, with a static filter shape), or None."""
    if not is_convolution(node):
        return None
    given, rank = arguments_of(node, _DEFAULTS), _RANKS[node.target]  # type: ignore[index]
    x, weight, bias = given["input"], given["weight"], given["bias"]
    if not are_like(node, node, x, weight, bias) or channels_dim(node) is None:
        return None
    filters, result = value_of(weight), value_of(node)
    if shapes.symbols_in(filters) or not filters.numel() or result.dim() != rank + 2:
        return None
    if not _has_supported_groups(given["groups"], *filters.shape[:2]):
        return None
    stride, dilation = _for_each_dim(given["stride"], rank), _for_each_dim(given["dilation"], rank)
    padding = _padding(given["padding"], filters.shape[2:], dilation) if dilation else ()
    return ConvolutionCall(x, weight, bias, stride, padding, dilation) if stride and padding else None


def _has_supported_groups(groups: Any, filters: int, channels: int) -> bool:
    """Whether there is one group, or one for each channel and filter, or each has enough channels to fill a vector."""
    return type(groups) is int and (groups == 1 or (groups == filters and channels == 1) or channels >= 16)


def are_like(model: Node, *others: Node | None) -> bool:
    """Whether each of `others` is None or a plain CPU tensor of `model`'s dtype, which is float32 or bfloat16."""
    dtype = getattr(value_of(model), "dtype", None)
    return dtype in (torch.float32, torch.bfloat16) and all(
        shapes.is_plain_tensor(value)
        and (value.dtype, value.device.type, value.is_neg()) == (dtype, "cpu", False)
        and not shapes.depends_on_data(tuple(value.shape))
        for value in (value_of(each) for each in others if each is not None)
    )


def _for_each_dim(given: Any, rank: int) -> tuple[int, ...]:
    """Expand a stride, padding or dilation to one int for each spatial dim. Empty if any is symbolic."""
    numbers = tuple(given) if isinstance(given, tuple | list) else (given,)
    return numbers * (rank // len(numbers)) if numbers and all(type(each) is int for each in numbers) else ()


def _padding(given: Any, window: tuple[int, ...], dilation: tuple[int, ...]) -> tuple[int, ...]:
    """The padding of each spatial dim, resolving "same" and "valid". Empty if it is symbolic or asymmetric."""
    if not isinstance(given, str):
        return _for_each_dim(given, len(window))
    totals = [0 if given == "valid" else step * (int(taps) - 1) for taps, step in zip(window, dilation, strict=True)]
    return () if any(total % 2 for total in totals) else tuple(total // 2 for total in totals)


def channels_dim(image: Node) -> int | None:
    """1 if the image is contiguous, -1 if it is channels-last, and None if its strides are exactly neither."""
    value = value_of(image)
    for dim in (1, -1):
        order = range(value.dim()) if dim == 1 else last_order(value.dim())
        sizes = [max(shapes.guess(value.shape[each]), 1) for each in order]
        if all(shapes.guess(value.stride(each)) == math.prod(sizes[at + 1 :]) for at, each in enumerate(order)):
            return dim
    return None


def last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def channels_to_last(graph: Graph, image: Node, traced: torch.Tensor) -> Node:
    """Add nodes that turn the image into a contiguous tensor whose last dim is the channels."""
    moved = add_pure(graph, "contiguous", add_pure(graph, "permute", image, last_order(traced.dim())))
    moved.meta[TO_LAST] = True
    return moved


def channels_to_first(graph: Graph, moved: Node, traced: torch.Tensor, dim: int | None) -> Node:
    """Add nodes that undo `channels_to_last` and give eager's strides. `dim` is the traced `channels_dim`."""
    image = add_pure(graph, "permute", moved, (0, traced.dim() - 1, *range(1, traced.dim() - 1)))
    if dim == 1:
        image = add_pure(graph, "clone", image, memory_format=torch.contiguous_format)
        image.meta[TO_FIRST] = True
    image.meta[TRACED] = traced
    return image


def add_pure(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a node that calls a method or function with no side effects."""
    node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args, kwargs, "v")
    node.meta[EFFECTS] = Effects()
    return node
