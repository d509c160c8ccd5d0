"""Passing images between compiled subgraphs (*pieces*) in the channels-last layout that convolution kernels use.

The piece that makes such an image ends by moving its channels, and each piece that takes it begins by moving them back.
So every op still sees eager's strides. The pass `convolution_kernels` then drops the moves that cancel out.
"""

from collections import Counter
from dataclasses import replace

import torch
from torch.fx import Node

from magi_compiler._torch import shapes
from magi_compiler.graph import convolutions
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import TRACED, sizes_of, value_of
from magi_compiler.graph.roles import Role
from magi_compiler.graph.split import Split, Unit


def with_channels_last(split: Split) -> Split:
    """Pass eligible images between subgraphs in channels-last layout. The subgraphs are changed in place."""
    if split.graph.is_training or not split.graph.is_cuttable or not (images := _images(split)):
        return split
    storage = split.graph.memory.storage
    leaving = Counter(storage.get(node) for unit in split.piece_calls for node in unit.outputs)
    last_write = {
        written: split.cuts.segment_of[node] for node in split.graph.order for written in effects_of(node).written
    }
    moved = {
        node: _moved_example(value_of(node))
        for node in images
        if node in split.feeds_a_piece
        and split.cuts.roles[node] is Role.COMPUTE
        and split.cuts.segment_of.get(split.graph.memory.owner[storage[node]]) == split.cuts.segment_of[node]
        and split.cuts.roles[split.graph.memory.owner[storage[node]]] is Role.COMPUTE
        and leaving[storage[node]] == 1
        and last_write.get(storage[node], 0) <= split.cuts.segment_of[node]
        and convolutions.channels_dim(node) != -1
        and not shapes.has_gaps(value_of(node))
        and _has_channels_and_pixels(value_of(node))
        and _is_seen_only_by_pieces(node, split)
    }
    return replace(split, units=[_with_moves(unit, moved) for unit in split.units], moved=moved)


def _images(split: Split) -> set[Node]:
    """Find the results of convolutions, the tensors of equal rank computed from them, and views with their channels."""
    found: set[Node] = set()
    memory = split.graph.memory
    for node in split.graph.order:
        if not convolutions.are_like(node, node):
            continue
        if node in memory.views:
            base = memory.owner[memory.storage[node]]
            is_derived = base in found and value_of(node).dim() > 3 and sizes_of(node)[1] == sizes_of(base)[1]
        else:
            is_derived = any(value_of(each).dim() == value_of(node).dim() for each in found & {*node.all_input_nodes})
        if is_derived or convolutions.supported_convolution(node):
            found.add(node)
    return found


def _has_channels_and_pixels(image: torch.Tensor) -> bool:
    """Whether the image has several channels and several pixels. If not, the two layouts are the same in memory."""
    return shapes.guess(image.shape[1]) > 1 and any(shapes.guess(size) > 1 for size in image.shape[2:])


def _is_seen_only_by_pieces(node: Node, split: Split) -> bool:
    """Whether the node's value and its views go only to compiled subgraphs, and not to the caller or an eager op."""
    roles = [(user, split.cuts.roles.get(user)) for user in node.users]
    return all(
        role in (Role.COMPUTE, Role.SIZE) or (role is Role.DERIVED and _is_seen_only_by_pieces(user, split))
        for user, role in roles
    )


def _moved_example(image: torch.Tensor) -> torch.Tensor:
    with shapes.fake_mode_of([image]):
        return image.new_empty([image.shape[dim] for dim in convolutions.last_order(image.dim())])


def _with_moves(unit: Unit, moved: dict[Node, torch.Tensor]) -> Unit:
    if unit.piece is None:
        return unit
    graph = unit.piece.graph
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for key, given in zip(unit.inputs, inputs, strict=True):
            if isinstance(key, Node) and key in moved:
                users, given.meta[TRACED] = list(given.users), moved[key]
                image = convolutions.channels_to_first(graph, given, value_of(key))
                for user in users:
                    user.replace_input_with(given, image)
    results = list(unit.piece.outputs)
    with graph.inserting_before(output):
        for position, node in enumerate(unit.outputs):
            if node in moved:
                results[position] = convolutions.channels_to_last(graph, results[position], value_of(node).dim())
                results[position].meta[TRACED] = moved[node]
    output.args = (tuple(results),)
    return replace(unit, piece=replace(unit.piece, examples=[given.meta[TRACED] for given in inputs]))
