"""Checking that a graph, once cut into subgraphs (*pieces*), still sends gradients wherever the whole graph does.

A gradient can only be lost where a piece returns a value detached, which it does if `gradient_cuts` found no path from
that value to an output. This file gets a second opinion from the autograd graph of the trace's fake tensors.
"""

from collections import defaultdict
from collections.abc import Collection

from torch.fx import Node

from magi_compiler._torch import history, memory
from magi_compiler._torch.history import Edge
from magi_compiler.graph import nodes
from magi_compiler.graph.analysis import Analysis
from magi_compiler.graph.gradient_cuts import differentiable_ends


def loses_gradients(graph: Analysis, detached: Collection[Node]) -> bool:
    """Whether a backward from the graph's outputs would reach one of the detached values."""
    if not detached:
        return False
    copies: dict[Edge, list[Node]] = defaultdict(list)  # the fakes of a reused layer have no history of their own
    for node in graph.order:
        for edge in edges_of(node) if memory.ORIGINAL in node.meta else ():
            copies[edge].append(node)
    reached: set[Edge] = set()
    pending = differentiable_ends(graph)
    while pending:
        for edge in history.edges_behind(edges_of(pending.pop()), (), reached):
            pending += [source for copy in copies.get(edge, ()) for source in _sources_in_original(copy)]
    return any(edge in reached for node in detached for edge in edges_of(node))


def edges_of(node: Node) -> list[Edge]:
    return history.edges_of(nodes.tensors_in(nodes.value_of(node)))


def _sources_in_original(copy: Node) -> list[Node]:
    """List the operands that get a gradient from a node which layer reuse copied, by the original's autograd graph."""
    result, operands, _ = nodes.as_traced(copy)
    ends = [history.edges_of(nodes.tensors_in(each)) for each in operands]
    starts = history.edges_of(nodes.tensors_in(result))
    reached = set(history.edges_behind(starts, {edge for each in ends for edge in each}, set()))
    return [source for source, each in zip(copy.all_input_nodes, ends, strict=False) if not reached.isdisjoint(each)]
