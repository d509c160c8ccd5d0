"""The pass that turns the grouped product of a mixture's experts into a call site, whose kernel is autotuned."""

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import fx, shapes
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.convolutions import add_pure, are_like
from magi_compiler.graph.nodes import value_of
from magi_compiler.passes import fusion, manager
from magi_compiler.passes.site_ops import site_op


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in graph.find_nodes(op="call_function", target=fx.GROUPED_MM) if manager.tunes_kernels(config) else ():
        if operands := supported_operands(node):
            x, weights, ends = operands
            with graph.inserting_before(node):
                site = add_pure(graph, site_op("grouped_linear"), add_pure(graph, "contiguous", x), weights, ends, "")
            fusion.replace(node, site)


def supported_operands(node: Node) -> tuple[Node, ...]:
    """The rows, the stacked weights and the end of each expert's rows. Empty for any other form of grouped product."""
    x, weights, ends, *others = nodes.arguments_of(node, dict.fromkeys(("input", "weight", "offs"))).values()
    if None in (x, weights, ends) or any(each is not None for each in others) or not are_like(node, x, weights):
        return ()
    result, stack = value_of(node), value_of(weights)
    is_usual = (value_of(x).dim(), stack.dim()) == (2, 3) and value_of(ends).dtype is torch.int32
    is_usual = is_usual and result.is_cpu and shapes.is_plainly_contiguous(result) and not shapes.symbols_in(stack)
    return (x, weights, ends) if is_usual and stack.numel() else ()
