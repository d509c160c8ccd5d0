"""The pass that merges frozen projections of one input, such as q, k and v, into one GEMM."""

from collections import defaultdict
from typing import Any

from torch.fx import Graph

from magi_compiler.config import CompileConfig
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import TRACED
from magi_compiler.passes.gemm_nodes import IS_TRANSPOSED, gemm, gemms_in, is_frozen


def rewrite(graph: Graph, config: CompileConfig) -> None:
    if any(effects_of(node).written for node in graph.nodes):  # the input may change between them
        return
    siblings: dict[Any, list[Any]] = defaultdict(list)
    for node in gemms_in(graph):
        if is_frozen(node, config):
            siblings[node.args[0], bool(node.args[2]), node.meta[IS_TRANSPOSED]].append(node)
    for group in (group for group in siblings.values() if len(group) > 1):
        with graph.inserting_before(group[0]):
            weights, biases = ([each for node in group for each in node.args[index]] for index in (1, 2))
            merged = graph.call_function(gemm, (group[0].args[0], weights, biases, "none"))
            merged.meta.update(group[0].meta)
            start = 0
            for node in group:
                width = int(node.meta[TRACED].shape[-1])
                part = graph.call_method("contiguous", (graph.call_method("narrow", (merged, -1, start, width)),))
                part.meta.update(node.meta)
                node.replace_all_uses_with(part)
                start += width
        for node in group:
            graph.erase_node(node)
