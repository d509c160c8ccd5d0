"""The nodes that stand for GEMMs while our passes run, and their lowering to the ops that become call sites."""

from typing import Any

import torch
from torch.fx import Graph, Node

from magi_compiler.config import CompileConfig
from magi_compiler.graph.nodes import TRACED
from magi_compiler.graph.piece import IS_WEIGHT
from magi_compiler.passes.site_ops import site_op

IS_TRANSPOSED = "magi_is_transposed"  # in a GEMM node's meta: its weights are k by n, as `addmm` takes them


def gemm(x: torch.Tensor, weights: list[torch.Tensor], biases: list[torch.Tensor], epilogue: str) -> torch.Tensor:
    """As a node's target, it stands for `epilogue(F.linear(x, cat(weights), cat(biases)))`."""
    raise NotImplementedError("only a marker")


def gemms_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is gemm]


def is_frozen(node: Node, config: CompileConfig) -> bool:
    weights: Any = node.args[1:3]
    return config.frozen_weights and all(each.meta.get(IS_WEIGHT) for group in weights for each in group)


def lower(graph: Graph, config: CompileConfig) -> None:
    """Replace each GEMM node with an op that Inductor can trace. This follows the last of the passes."""
    for node in gemms_in(graph):
        x, weights, biases, epilogue = arguments = list[Any](node.args)
        rank, width = x.meta[TRACED].dim(), int(x.meta[TRACED].shape[-1])
        with graph.inserting_before(node):
            if node.meta[IS_TRANSPOSED]:
                weights = [graph.call_method("t", (weight,)) for weight in weights]
            rows = graph.call_method("contiguous", (x if rank == 2 else graph.call_method("reshape", (x, -1, width)),))
            if is_frozen(node, config):
                result = graph.call_function(site_op("frozen_linear"), (rows, weights, biases, epilogue))
            else:
                arguments = [rows, weights[0], biases[0] if biases else None, None, None, epilogue]
                result = graph.call_function(site_op("linear"), tuple(arguments))
            if rank != 2:
                sizes = [graph.call_method("size", (x, dim)) for dim in range(rank - 1)]
                result = graph.call_method("view", (result, *sizes, graph.call_method("size", (result, 1))))
        result.meta.update(node.meta)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
