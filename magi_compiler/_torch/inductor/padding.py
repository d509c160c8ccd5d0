"""Rewrites of ATen's graph, with its fake values, that each save launches on a GPU by adding or removing padding."""

import itertools
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from magi_compiler._torch import fx, shapes

aten = torch.ops.aten


def remove_from_biases(graph: Graph) -> None:
    """Remove the padding of an attention bias that is already aligned. ATen adds it whenever strides are symbolic."""
    for call in graph.find_nodes(op="call_function", target=fx.EFFICIENT_ATTENTION):
        chain = [call.args[3]]
        for op in (aten.expand.default, aten.slice.Tensor, aten.constant_pad_nd.default):
            if isinstance(last := chain[-1], Node) and last.target is op:
                chain.append(last.args[0])
        if len(chain) == 4 and len(chain[0].users) == 1:
            expanded, cut, padded, bias = chain
            if _undoes(cut, padded) and _is_aligned(bias.meta["val"]):
                expanded.update_arg(0, bias)


def _undoes(cut: Any, padded: Any) -> bool:
    before, after = (list(map(shapes.expression, each.meta["val"].shape)) for each in (padded.args[0], cut))
    return before == after and cut.args[2:3] == (0,) and list(padded.args[1][:-1]) == [0]


def _is_aligned(bias: torch.Tensor) -> bool:
    *outer, last = bias.stride()
    return all(map(statically_known_true, [last == 1, *(stride % 8 == 0 for stride in outer)]))


def add_for_zeros(graph: Graph) -> None:
    """Turn a concatenation with zeros at its ends into padding, which Inductor fuses with what reads it.

    A piece that uses some chunks of a tensor has one in its backward, and each block of zeros would be a launch.
    """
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
