"""The nodes that stand for GEMMs while our passes run, and their lowering to the ops that become call sites."""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from magi_compiler.config import CompileConfig
from magi_compiler.graph.nodes import TRACED
from magi_compiler.graph.piece import IS_WEIGHT

IS_TRANSPOSED = "magi_is_transposed"  # in a GEMM node's meta: its weights are k by n, as `addmm` takes them


def gemm(x: torch.Tensor, weights: list[torch.Tensor], biases: list[torch.Tensor], epilogue: str) -> torch.Tensor:
    """As a node's target, it stands for `epilogue(F.linear(x, cat(weights), cat(biases)))`."""
    raise NotImplementedError("only a marker")


def gemms_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is gemm]


def is_frozen(node: Node, config: CompileConfig) -> bool:
    weights: Any = node.args[1:3]
    return config.frozen_weights and all(each.meta.get(IS_WEIGHT) for group in weights for each in group)


@functools.cache
def _library() -> Any:
    """The ops by which GEMMs reach the generated code, where `extract_call` puts call sites."""
    library = torch.library.Library("magi_compiler", "FRAGMENT")
    library.define("linear(Tensor x, Tensor weight, Tensor? bias, str epilogue) -> Tensor")
    library.define("frozen_linear(Tensor x, Tensor[] weights, Tensor[] biases, str epilogue) -> Tensor")
    library.impl("linear", lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]), "Meta")
    library.impl(
        "frozen_linear", lambda x, weights, *_: x.new_empty(x.shape[0], sum(w.shape[0] for w in weights)), "Meta"
    )
    return library


def lower(graph: Graph, config: CompileConfig) -> None:
    """Replace each GEMM node with an op that Inductor can trace. This follows the last of the passes."""
    _library()
    for node in gemms_in(graph):
        x, weights, biases, epilogue = arguments = list[Any](node.args)
        rank, width = x.meta[TRACED].dim(), int(x.meta[TRACED].shape[-1])
        with graph.inserting_before(node):
            if node.meta[IS_TRANSPOSED]:
                weights = [graph.call_method("t", (weight,)) for weight in weights]
            rows = graph.call_method("contiguous", (x if rank == 2 else graph.call_method("reshape", (x, -1, width)),))
            if is_frozen(node, config):
                result = graph.call_function(
                    torch.ops.magi_compiler.frozen_linear.default, (rows, weights, biases, epilogue)
                )
            else:
                arguments = [rows, weights[0], biases[0] if biases else None, epilogue]
                result = graph.call_function(torch.ops.magi_compiler.linear.default, tuple(arguments))
            if rank != 2:
                sizes = [graph.call_method("size", (x, dim)) for dim in range(rank - 1)]
                result = graph.call_method("view", (result, *sizes, graph.call_method("size", (result, 1))))
        result.meta.update(node.meta)
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def has_lowered_gemms(graph: Graph) -> bool:
    _library()
    ops = torch.ops.magi_compiler
    return any(node.target is ops.linear.default or node.target is ops.frozen_linear.default for node in graph.nodes)
