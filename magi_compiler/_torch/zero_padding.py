"""Making a concatenation with zeros at its ends into padding, which Inductor fuses with what reads it.

A piece that uses some chunks of a tensor has such a concatenation in its backward. On a GPU, each block of zeros would
be a launch.
"""

import itertools

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


def rewrite(graph: Graph) -> None:
    """The graph has ATen's ops, with their fake values."""
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        result, parts = node.meta["val"], list(node.args[0])
        kinds = {(each.meta["val"].dtype, each.meta["val"].dim()) for each in (node, *parts)}
        before, after = (list(itertools.takewhile(_is_zeros, each)) for each in (parts, parts[::-1]))
        if not (result.is_cuda and len(kinds) == 1 and 0 < len(before) + len(after) < len(parts)):
            continue
        dim = (*node.args, 0)[1] % result.dim()
        widths = [sum(each.meta["val"].shape[dim] for each in end) for end in (before, after)]
        if all(type(each) is int for each in widths):
            with graph.inserting_before(node):
                middle = _joined(graph, parts[len(before) : len(parts) - len(after)], dim)
            node.target = aten.constant_pad_nd.default
            node.args = (middle, [0, 0] * (result.dim() - 1 - dim) + widths, 0)


def _is_zeros(node: Node) -> bool:
    return node.target is aten.full.default and repr(node.args[1]) in ("0", "0.0")  # not -0.0


def _joined(graph: Graph, parts: list[Node], dim: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    node = graph.call_function(aten.cat.default, (parts, dim))
    with parts[0].meta["val"].fake_mode:
        node.meta["val"] = torch.cat([each.meta["val"] for each in parts], dim)
    return node
