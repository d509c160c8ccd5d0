"""Recognising the convolutions that our kernels take, and moving an image's channels to its last dim and back.

An image is a batch with its channels in dim 1, followed by one, two or three spatial dims.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import fx, shapes
from magi_compiler.graph.effects import EFFECTS, Effects, effects_of
from magi_compiler.graph.nodes import TRACED, arguments_of, value_of

# In the meta of the result of `channels_to_last` or `channels_to_first`: how many nodes it added.
TO_LAST, TO_FIRST = "magi_channels_to_last", "magi_channels_to_first"

_RANKS = {torch.conv1d: 1, torch.conv2d: 2, torch.conv3d: 3}
_TRANSPOSED_RANKS = {torch.conv_transpose1d: 1, torch.conv_transpose2d: 2, torch.conv_transpose3d: 3}
_LEADING = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0}
_DEFAULTS = {**_LEADING, "dilation": 1, "groups": 1}
_TRANSPOSED_DEFAULTS = {**_LEADING, "output_padding": 0, "groups": 1, "dilation": 1}
_DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float32, torch.bfloat16, torch.float16)}


class ConvolutionCall(NamedTuple):
    """The arguments of a convolution, with one number in each tuple for each spatial dim."""

    x: Node
    weight: Node
    bias: Node | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...] = ()  # empty unless it is transposed


def is_convolution(node: Node) -> bool:
    return node.op == "call_function" and (node.target in _RANKS or node.target in _TRANSPOSED_RANKS)


def supported_convolution(node: Node) -> ConvolutionCall | None:
    """Return a convolution's arguments if our kernels can run it, and otherwise None."""
    if not is_convolution(node):
        return None
    is_transposed = node.target in _TRANSPOSED_RANKS
    given = arguments_of(node, _TRANSPOSED_DEFAULTS if is_transposed else _DEFAULTS)
    rank = (_RANKS | _TRANSPOSED_RANKS)[node.target]  # type: ignore[index]
    x, weight, bias = given["input"], given["weight"], given["bias"]
    filters, result = value_of(weight), value_of(node)
    if not are_like(node, node):
        return None
    if not are_like(node, x, weight, bias, may_be_cast=result.is_cuda or fx.CAST in effects_of(node).ops):
        return None
    if shapes.symbols_in(filters) or not filters.numel() or result.dim() != rank + 2:
        return None
    if channels_dim(node) is None or not _gains_from_channels_last(given["groups"], filters):
        return None
    stride, dilation = _for_each_dim(given["stride"], rank), _for_each_dim(given["dilation"], rank)
    padding = _padding(given["padding"], filters.shape[2:], dilation) if dilation else ()
    if not (stride and padding):
        return None
    call = ConvolutionCall(x, weight, bias, stride, padding, dilation)
    if is_transposed:
        return _as_transposed(call, given["groups"], _for_each_dim(given["output_padding"], rank))
    return call


def _as_transposed(call: ConvolutionCall, groups: int, output_padding: tuple[int, ...]) -> ConvolutionCall | None:
    """Add the output padding to a transposed convolution's arguments. Returns None if our CPU kernel cannot run it.

    The kernel needs one group or a depthwise filter. Each output position, modulo the stride, must get a filter tap.
    """
    weight = value_of(call.weight)
    if not (weight.is_cpu and output_padding and (groups == 1 or weight.shape[:2] == (groups, 1))):
        return None
    dims = zip(weight.shape[2:], call.stride, call.padding, call.dilation, output_padding, strict=True)
    for taps, stride, padding, dilation, added in dims:
        if not (0 <= added < stride <= taps and padding >= 0 and math.gcd(stride, dilation) == 1):
            return None
    return call._replace(output_padding=output_padding)


def _gains_from_channels_last(groups: Any, weight: torch.Tensor) -> bool:
    """Whether the device has fast channels-last kernels for these groups and this rank.

    On the CPU there must be one group, or one for each channel and filter, or enough channels in each to fill a vector.
    On a GPU, ATen makes a 1-d input contiguous, and has a depthwise 3-d kernel of its own for that layout.
    """
    filters, channels, *window = weight.shape
    if type(groups) is not int:
        return False
    if weight.is_cuda:
        return len(window) == 2 or (len(window) == 3 and groups == 1)
    return groups == 1 or (groups == filters and channels == 1) or channels >= 16


def are_like(model: Node, *others: Node | None, may_be_cast: bool = False) -> bool:
    """Whether the node `model` has a dtype that our kernels take, and all `others` have its dtype and device.

    A None among `others` is ignored. With `may_be_cast` the dtypes may differ, as they do under autocast.
    """
    like = value_of(model)
    if not shapes.is_plain_tensor(like) or like.dtype not in _DTYPES.get(like.device.type, ()):
        return False
    return all(
        shapes.is_plain_tensor(value)
        and (value.device, value.is_neg()) == (like.device, False)
        and (may_be_cast or value.dtype == like.dtype)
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
    """Return 1 if the image is contiguous, -1 if it is channels-last, and None if it has any other strides."""
    return _channels_dim(value_of(image))


def _channels_dim(value: torch.Tensor) -> int | None:
    for dim in (1, -1):
        order = range(value.dim()) if dim == 1 else last_order(value.dim())
        sizes = [max(shapes.guess(value.shape[each]), 1) for each in order]
        if all(shapes.guess(value.stride(each)) == math.prod(sizes[at + 1 :]) for at, each in enumerate(order)):
            return dim
    return None


def last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def channels_to_last(graph: Graph, image: Node, rank: int) -> Node:
    """Add nodes that turn the image into a contiguous tensor whose last dim is the channels."""
    moved = add_pure(graph, "contiguous", add_pure(graph, "permute", image, last_order(rank)))
    moved.meta[TO_LAST] = 2
    return moved


def channels_to_first(graph: Graph, moved: Node, traced: torch.Tensor) -> Node:
    """Add nodes that undo `channels_to_last` and give the layout of `traced`, which has no gaps."""
    rank = traced.dim()
    image, count = add_pure(graph, "permute", moved, (0, rank - 1, *range(1, rank - 1))), 1
    needs_copy = _channels_dim(traced) != -1
    if needs_copy and shapes.is_plainly_contiguous(traced):
        image, count = add_pure(graph, "clone", image, memory_format=torch.contiguous_format), 2
    elif needs_copy:  # such as a video whose frames were a batch
        order = shapes.dim_order(traced)
        copy = add_pure(graph, "clone", add_pure(graph, "permute", image, order), memory_format=torch.contiguous_format)
        image, count = add_pure(graph, "permute", copy, [order.index(dim) for dim in range(rank)]), 4
    image.meta.update({TO_FIRST: count, TRACED: traced})
    return image


def moved_from(copy: Node) -> Node:
    """Given the result of `channels_to_last` or `channels_to_first`, return the node that was their input."""
    for _ in range(copy.meta.get(TO_LAST) or copy.meta[TO_FIRST]):
        copy = copy.all_input_nodes[0]
    return copy


def add_pure(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a node that calls a method or function with no side effects."""
    node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args, kwargs, "v")
    node.meta[EFFECTS] = Effects()
    return node
