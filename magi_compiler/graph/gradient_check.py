"""Checking that a graph, once cut into subgraphs (*pieces*), still sends gradients wherever the whole graph does.

The pieces run the graph's own ops in its own modes, so they can differ only where one returns a value without its
history. `gradient_cuts` finds those values from the nodes. This file asks autograd, whose graph on the trace's fake
tensors is that of the uncut program, whether any gradient passes through one of them.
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
    """The operands of a copied node that get a gradient. Only the repeated layer that was traced has the history."""
    result, operands, _ = nodes.as_traced(copy)
    ends = [history.edges_of(nodes.tensors_in(each)) for each in operands]
    starts = history.edges_of(nodes.tensors_in(result))
    reached = set(history.edges_behind(starts, {edge for each in ends for edge in each}, set()))
    return [source for source, each in zip(copy.all_input_nodes, ends, strict=False) if not reached.isdisjoint(each)]
