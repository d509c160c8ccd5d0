"""The pass that gives projections of one input, such as q, k and v, one call site.

Ordinary weights stay apart, and share one call. Frozen ones are merged, which lets a library's kernel
compute them as one GEMM.
"""

from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

from magi_compiler.config import CompileConfig
from magi_compiler.graph.nodes import TRACED
from magi_compiler.kernels.operations import MAX_SIBLINGS
from magi_compiler.passes import fusion
from magi_compiler.passes.gemm_nodes import IS_TRANSPOSED, SCHEME, SIBLINGS, gemm, gemms_in, is_frozen


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for group in _groups(graph, config):
        if is_frozen(group[0], config):
            _merge(graph, group)
        else:
            for node in group:
                node.meta[SIBLINGS] = group


def _groups(graph: Graph, config: CompileConfig) -> list[list[Node]]:
    """The groups of GEMMs that share an input and can all be computed at the position of the group's first."""
    found: dict[Any, list[list[Node]]] = defaultdict(list)
    for node in gemms_in(graph):
        x, weights, biases, epilogue = list[Any](node.args)
        if node.kwargs or any(each.op != "placeholder" for each in (*weights, *biases)):
            continue
        merged = (bool(biases), epilogue) if is_frozen(node, config) else None
        groups = found[x, node.meta[IS_TRANSPOSED], node.meta.get(SCHEME), merged]
        if not groups or len(groups[-1]) == MAX_SIBLINGS or fusion.written_between(groups[-1][0], node):
            groups.append([])
        groups[-1].append(node)
    return [group for groups in found.values() for group in groups if len(group) > 1]


def _merge(graph: Graph, group: list[Any]) -> None:
    with graph.inserting_before(group[0]):
        weights, biases = ([each for node in group for each in node.args[index]] for index in (1, 2))
        merged = graph.call_function(gemm, (group[0].args[0], weights, biases, group[0].args[3]))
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
