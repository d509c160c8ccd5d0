"""The pass that makes a call site of each group norm beside a convolution, with the activation that follows it.

Inductor's own code for these is slow on channels-last images, since a group fills only a part of a vector.
"""

import json
import operator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from magi_compiler.config import CompileConfig
from magi_compiler.graph import convolutions
from magi_compiler.graph.convolutions import TO_FIRST, TO_LAST, add_pure
from magi_compiler.graph.nodes import arguments_of, sizes_of, value_of
from magi_compiler.passes import fusion, manager
from magi_compiler.passes.convolution_epilogue import Epilogue, activation_of
from magi_compiler.passes.convolution_kernels import ADDS_BIAS, drop_round_trips, replace_nodes
from magi_compiler.passes.site_ops import site_op

_DEFAULTS = {"input": None, "num_groups": None, "weight": None, "bias": None, "eps": 1e-5}


def rewrite(graph: Graph, config: CompileConfig) -> None:
    if not manager.tunes_kernels(config):
        return
    for node in graph.find_nodes(op="call_function", target=F.group_norm):
        given = arguments_of(node, _DEFAULTS)
        if _is_supported(node, given) and _saves_a_move(given["input"], epilogue := activation_of(node)):
            options = json.dumps([given["num_groups"], given["eps"], epilogue.activation])
            with graph.inserting_before(epilogue.nodes[-1]):
                x, offset = _moved_and_offset(graph, given["input"], epilogue.nodes[-1])
                operands = (x, given["weight"], given["bias"], offset)
                replace_nodes(graph, epilogue, add_pure(graph, site_op("group_norm"), *operands, options))
    drop_round_trips(graph)


def _moved_and_offset(graph: Graph, image: Node, last: Node) -> tuple[Node, Node | None]:
    """Add nodes that give the image as a channels-last tensor, plus an offset for each channel or else None.

    On a GPU the offset takes in a convolution's bias and an embedding of time, whose sums would cost a pass. `last` is
    the node before which the norm will run.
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
    return sum(others, first.float()) if others else first


def _is_supported(node: Node, given: dict[str, Any]) -> bool:
    if not convolutions.are_like(node, node, given["input"], given["weight"], given["bias"]):
        return False
    sizes = sizes_of(node)
    are_fixed = len(sizes) > 2 and (type(sizes[1]), type(given["num_groups"]), type(given["eps"])) == (int, int, float)
    return are_fixed and sizes[1] > 0 and convolutions.channels_dim(node) is not None


def _saves_a_move(x: Node, epilogue: Epilogue) -> bool:
    """Whether a channels-last group norm saves a copy: its input has that layout, or a user of its result wants it."""
    is_wanted = any(copy.meta.get(TO_LAST) for user in epilogue.value.users for copy in user.users)
    return is_wanted or bool(x.meta.get(TO_FIRST)) or convolutions.channels_dim(x) == -1
