"""The pass that gives projections of one input, such as q, k and v, one call site.

Ordinary weights stay apart, and share one call. Frozen ones are merged, which lets a library's kernel
compute them as one GEMM. On a GPU, two whose results are multiplied, as in SwiGLU, share a site too.
"""

from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

from magi_compiler.config import CompileConfig
from magi_compiler.graph.nodes import TRACED
from magi_compiler.kernels.operations import MAX_PROJECTIONS, MAX_SIBLINGS
from magi_compiler.passes import fusion
from magi_compiler.passes.gemm_nodes import (
    DEAD_ROWS,
    IS_PRODUCT,
    IS_TRANSPOSED,
    SCHEME,
    SIBLINGS,
    gemm,
    gemms_in,
    is_frozen,
    is_on_gpu,
)


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in filter(is_on_gpu, gemms_in(graph)):
        _absorb_gate(node)
    for group in _groups(graph, config):
        if is_frozen(group[0], config):
            _merge(graph, group)
        else:
            for node in group:
                node.meta[SIBLINGS] = group


def _absorb_gate(node: Node) -> None:
    """Make the node compute its own gate, if that is a GEMM of the same input which nothing else reads."""
    gate: Any = node.kwargs.get("gate")
    if gate is None or gate.target is not gemm or gate.kwargs or IS_PRODUCT in gate.meta:
        return
    (x, *own), (gates_x, *gates) = list[Any](node.args), list[Any](gate.args)
    is_only_gate = len(gate.users) == 1 and gate not in (node.kwargs.get("residual"), *own[0], *own[1])
    if x is gates_x and is_only_gate and len(own[1]) == len(gates[1]) and not fusion.written_between(gate, node):
        node.args = (x, [*gates[0], *own[0]], [*gates[1], *own[1]], f"{gates[2]} {own[2]}")
        node.kwargs = {role: each for role, each in node.kwargs.items() if role != "gate"}
        node.meta[IS_PRODUCT] = True
        node.graph.erase_node(gate)


def _groups(graph: Graph, config: CompileConfig) -> list[list[Node]]:
    """The groups of GEMMs that share an input and can all be computed at the position of the group's first."""
    found: dict[Any, list[list[Node]]] = defaultdict(list)
    for node in gemms_in(graph):
        x, weights, biases, epilogue = list[Any](node.args)
        if node.kwargs or IS_PRODUCT in node.meta or any(each.op != "placeholder" for each in (*weights, *biases)):
            continue
        merged = (bool(biases), epilogue) if is_frozen(node, config) or is_on_gpu(node) else None
        most = MAX_PROJECTIONS if is_on_gpu(node) else MAX_SIBLINGS
        groups = found[x, node.meta[IS_TRANSPOSED], node.meta.get(SCHEME), node.meta.get(DEAD_ROWS), merged]
        if not groups or len(groups[-1]) == most or fusion.written_between(groups[-1][0], node):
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
