"""Folding the ops before a convolution into it: padding with zeros, and on a GPU a `cat`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from magi_compiler._torch import fx, shapes
from magi_compiler.graph import convolutions, nodes
from magi_compiler.graph.convolutions import ConvolutionCall, add_pure
from magi_compiler.graph.effects import effects_of, storages_of
from magi_compiler.graph.nodes import arguments_of, sizes_of, value_of
from magi_compiler.passes import fusion

Widths = list[tuple[int, int]]  # of the zeros before and after each spatial dim

APPENDED = "magi_appended"  # in the meta of new frames that `_moved_cat` has appended: an `Appended`
_PAD = {"input": None, "pad": (), "mode": "constant", "value": None}


class Appended(NamedTuple):
    """A convolution's channels-last input, `whole`, which has frames of zeros, then old frames, then new ones."""

    whole: Node
    zeros: int
    old: Node
    new: Node  # as read back from `whole`, in eager's layout


def with_padding_folded(graph: Graph, call: ConvolutionCall, convolution: Node) -> ConvolutionCall:
    """Add the nodes that make the channels-last input, and return the call on that.

    Of a padding with zeros, the part that is equal on both sides moves into the convolution. A `cat` writes the rest
    with no launch of its own. With no `cat`, and a result that is one pixel long, as for the first frame of a causal
    video model, the taps that meet only zeros are dropped. Checking those takes the launch that padding would.
    """
    image, widths = unpadded(call.x, convolution)
    padding = [own + min(pair) for own, pair in zip(call.padding, widths, strict=True)]
    margins = [(before - min(before, after), after - min(before, after)) for before, after in widths]
    if (whole := _moved_cat(graph, image, margins, convolution)) is not None:
        return call._replace(x=whole, padding=tuple(padding))
    window, taps = sizes_of(call.weight)[2:], [slice(None)] * len(widths)
    for dim, ((before, after), size) in enumerate(zip(widths, sizes_of(image)[2:], strict=True)):
        is_one_window = (call.padding[dim], call.dilation[dim]) == (0, 1) and before + size + after == window[dim]
        if before != after and is_one_window:
            taps[dim], padding[dim], margins[dim] = slice(before, before + size), 0, (0, 0)
    call = call._replace(x=_moved(graph, image, margins, convolution), padding=tuple(padding))
    if all(each == slice(None) for each in taps):
        return call
    kept: Any = (slice(None), slice(None), *taps)
    bias = add_pure(graph, _bias_with_nans, call.weight, kept, call.bias)
    return call._replace(weight=add_pure(graph, "__getitem__", call.weight, kept), bias=bias)


def _bias_with_nans(weight: Tensor, kept: Any, bias: Tensor | None) -> Tensor:
    """The bias, with NaN for each filter whose dropped taps are not all finite, since eager multiplies them by 0."""
    is_finite = weight.isfinite()
    is_finite[kept] = True
    bias = weight.new_zeros(weight.size(0)) if bias is None else bias
    return bias.where(is_finite.flatten(1).all(1), torch.nan)


def unpadded(image: Node, convolution: Node) -> tuple[Node, Widths]:
    """The image before it was padded with zeros, and the widths. If it was not, the image itself and widths of 0."""
    rank, given = value_of(convolution).dim() - 2, arguments_of(image, _PAD)
    pad = list(given["pad"]) if nodes.op_name(image) == "aten::pad" and isinstance(given["pad"], tuple | list) else []
    is_plain = 0 < len(pad) <= 2 * rank and all(type(each) is int and each >= 0 for each in pad)
    if not (is_plain and given["mode"] == "constant" and not given["value"] and _can_be_skipped(image, convolution)):
        return image, [(0, 0)] * rank
    pad += [0] * (2 * rank - len(pad))
    return image.all_input_nodes[0], list(zip(pad[::2], pad[1::2], strict=True))[::-1]


def _can_be_skipped(node: Node, convolution: Node, since: Node | None = None) -> bool:
    """Whether the node's operands are not empty, and neither they nor its result change before the convolution."""
    operands = list(filter(nodes.is_tensor, node.all_input_nodes))
    storages = set().union(*map(storages_of, (node, *operands)))
    return (
        convolutions.are_like(node, *operands, may_be_cast=True)
        and all(shapes.guess(size) for each in operands for size in value_of(each).shape)
        and storages.isdisjoint(fusion.written_between(since or node, convolution))
    )


def _moved(graph: Graph, image: Node, widths: Widths, convolution: Node) -> Node:
    """Add nodes that give the image channels-last, in the convolution's dtype, and padded."""
    like = value_of(convolution)
    result = add_pure(graph, "to", convolutions.channels_to_last(graph, image, like.dim()), like.dtype)
    pad = [0, 0, *(width for pair in reversed(widths) for width in pair)]
    return add_pure(graph, F.pad, result, pad) if any(pad) else result


def _moved_cat(graph: Graph, cat: Node, widths: Widths, convolution: Node) -> Node | None:
    """Like `_moved`, for new frames or rows that are appended to earlier ones. None if the node is anything else.

    The parts are moved first, and whatever else reads the new part reads it from the result. Inductor then has it
    written straight into its place. It would otherwise be stored in eager's layout, and be moved in one more pass.
    """
    rank, given = value_of(convolution).dim(), arguments_of(cat, {"tensors": None, "dim": 0})
    parts = cat.all_input_nodes
    if cat.target is not torch.cat or given["dim"] not in (2, 2 - rank) or len(parts) != 2:
        return None
    (old, new), (before, after), inner = parts, widths[0], [(0, 0)] * (rank - 3)
    if list(given["tensors"]) != parts or after or widths[1:] != inner or not _is_new_image(new):
        return None
    if not (old < new and convolutions.are_like(convolution, old, new) and _can_be_skipped(cat, convolution, new)):
        return None
    users = list(new.users)
    with graph.inserting_before(new.next):
        moved = [_moved(graph, old, [(before, 0), *inner], convolution), _moved(graph, new, [], convolution)]
        whole = add_pure(graph, torch.cat, moved, 1)
        again = convolutions.channels_to_first(graph, add_pure(graph, end_of, whole, moved[1]), value_of(new))
    for user in users:
        user.replace_input_with(new, again)
    new.meta[APPENDED] = Appended(whole, before, old, again)
    return whole


def _is_new_image(node: Node) -> bool:
    """Whether a pure op of the piece made the image, in memory of its own that is dense and not channels-last."""
    effects, given = effects_of(node), set().union(*map(storages_of, node.all_input_nodes))
    is_new = bool(effects.ops) and effects.is_pure and given.isdisjoint(storages_of(node))
    return is_new and convolutions.channels_dim(node) != -1 and not shapes.has_gaps(value_of(node))


def end_of(whole: Tensor, end: Tensor) -> Tensor:
    """A copy of as many of the last frames of `whole` as `end` has. Both are channels-last."""
    return whole.narrow(1, whole.size(1) - end.size(1), end.size(1)).clone(memory_format=torch.contiguous_format)


def before_cast(node: Node, user: Node) -> Node:
    """The operand of a change of dtype, if it is unchanged when `user` runs. Otherwise the node itself."""
    is_cast = effects_of(node).ops == (fx.CAST,) and node.args and _can_be_skipped(node, user)
    return node.all_input_nodes[0] if is_cast else node
