"""Deciding whether a group norm or channel norm should use our channels-last kernel, and preparing its input."""

import operator

from torch import Tensor
from torch.fx import Graph, Node

from magi_compiler.graph import convolutions
from magi_compiler.graph.convolutions import TO_FIRST, TO_LAST, add_pure
from magi_compiler.graph.nodes import sizes_of, value_of
from magi_compiler.passes import fusion
from magi_compiler.passes.convolution_kernels import ADDS_BIAS


def saves_a_move(x: Node, result: Node) -> bool:
    """Whether a channels-last norm saves a copy: its input has that layout, or a user of its result wants it."""
    is_wanted = any(copy.meta.get(TO_LAST) for user in result.users for copy in user.users)
    return is_wanted or bool(x.meta.get(TO_FIRST)) or convolutions.channels_dim(x) == -1


def moved_and_offset(graph: Graph, image: Node, last: Node) -> tuple[Node, Node | None]:
    """Add nodes that give the image as a channels-last tensor, plus an offset for each channel or else None.

    On a GPU the offset holds a convolution's bias and a time embedding, which the norm then adds without another pass
    over the image. `last` is the node before which the norm will run.
    """
    rank, channels, terms = value_of(image).dim(), sizes_of(image)[1], []
    if value_of(image).is_cuda and _is_sum_with_offset(image) and not fusion.written_between(image, last):
        image, *terms = image.all_input_nodes
    biased = convolutions.moved_from(image) if image.meta.get(TO_FIRST) else image
    if biased.meta.get(ADDS_BIAS) and not fusion.written_between(biased, last):
        moved, bias = biased.all_input_nodes
        terms.append(bias)
    else:
        moved = convolutions.channels_to_last(graph, image, rank)
    return moved, add_pure(graph, _summed_rows, terms, channels) if terms else None


def _is_sum_with_offset(node: Node) -> bool:
    """Whether the node adds one number to each channel of an image."""
    operands = node.all_input_nodes
    if node.target is not operator.add or len(operands) != 2 or not convolutions.are_like(node, *operands):
        return False
    images, channels, *sides = sizes_of(node)
    is_offset = sizes_of(operands[1]) in [[rows, channels, *[1] * len(sides)] for rows in (1, images)]
    return is_offset and sizes_of(operands[0]) == sizes_of(node)


def _summed_rows(terms: list[Tensor], channels: int) -> Tensor:
    first, *others = (each.reshape(each.numel() // channels, channels) for each in terms)
    return (sum(others, first.float()) if others else first).contiguous()
