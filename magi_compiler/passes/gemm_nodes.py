"""The nodes that stand for GEMMs while our passes run, and their lowering to the ops that become call sites."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from magi_compiler.config import CompileConfig
from magi_compiler.graph.effects import effects_of, written_by
from magi_compiler.graph.nodes import TRACED
from magi_compiler.graph.piece import IS_WEIGHT
from magi_compiler.kernels.native import dtype_name
from magi_compiler.kernels.sites.projections import options_for
from magi_compiler.passes import fusion
from magi_compiler.passes.site_ops import site_op

IS_TRANSPOSED = "magi_is_transposed"  # in a GEMM node's meta: its weights are k by n, as `addmm` takes them
# In the meta of a GEMM node on a quantised weight. Its `weights` are then that one's data, scales and any zero points.
SCHEME = "magi_scheme"
DEAD_ROWS = "magi_dead_rows"  # in a GEMM node's meta: the node that flags the rows whose sums are replaced with zeros
SIBLINGS = "magi_siblings"  # in a GEMM node's meta: the nodes that share its call site, itself included, in order
# In the meta of a GEMM node on a GPU: its two weights' results are multiplied, and it has an epilogue for each.
IS_PRODUCT = "magi_is_product"
EPSILON = "magi_epsilon"  # in the meta of a GEMM node that has a `norm`


def gemm(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    epilogue: str,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    norm: Tensor | None = None,
) -> Tensor:
    """The target of a GEMM node, meaning `epilogue(F.linear(x, cat(weights), cat(biases))) * gate + residual`.

    The last three are given by keyword. The gate and the residual have the result's shape. `norm` is the weight of an
    RMS norm that is applied to x first.
    """
    raise NotImplementedError("only a marker")


def gemms_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is gemm]


def is_on_gpu(node: Node) -> bool:
    return bool(node.meta[TRACED].is_cuda)


def is_frozen(node: Node, config: CompileConfig) -> bool:
    weights: Any = node.args[1:3]
    may_be_copied = config.frozen_weights and not is_on_gpu(node) and node.meta.keys().isdisjoint((SCHEME, DEAD_ROWS))
    return may_be_copied and all(each.meta.get(IS_WEIGHT) for group in weights for each in group)


def fusible_user(node: Node) -> Node | None:
    """The node that could fuse into this one: its only user, or a first user that overwrites it and nothing else."""
    if not node.users:
        return None
    first = min(node.users)
    if not effects_of(first).written:
        return first if len(node.users) == 1 else None
    return first if first.args[:1] == (node,) and written_by(first) == [node] else None


def absorb(node: Node, user: Node) -> None:
    """Erase a user that has become part of the GEMM node's epilogue, and give its own users the GEMM node."""
    user.replace_all_uses_with(node)
    node.graph.erase_node(user)


def lower(graph: Graph, config: CompileConfig) -> None:
    """Replace each GEMM node with an op that Inductor can trace. This follows the last of the passes."""
    for node in gemms_in(graph):
        group = node.meta.get(SIBLINGS, [node])
        if node is not group[0]:
            continue
        x: Any = node.args[0]
        with graph.inserting_before(node):
            rows = _as_rows(x, x.meta[TRACED].shape[-1])
            if SCHEME in node.meta:
                matrices = _quantised_site(rows, group)
            elif is_on_gpu(node):
                matrices = _projections_site(rows, group)
            elif DEAD_ROWS in node.meta:
                matrices = _masked_site(rows, group)
            else:
                matrices = _siblings_site(rows, group) if len(group) > 1 else [_site(rows, node, config)]
            results = [_like_rows_of(x, matrix) for matrix in matrices]
        for each, result in zip(group, results, strict=True):
            fusion.replace(each, result)


def _site(rows: Node, node: Node, config: CompileConfig) -> Node:
    graph, weights = node.graph, _weights(node)
    biases, epilogue = list[Any](node.args[2:])
    if is_frozen(node, config):
        return graph.call_function(site_op("frozen_linear"), (rows, weights, biases, epilogue))
    bias = biases[0] if biases else None
    return graph.call_function(site_op("linear"), (rows, weights[0], bias, *_extras(node), epilogue))


def _siblings_site(rows: Node, group: list[Any]) -> list[Node]:
    weights = [_weights(node)[0] for node in group]
    return _results_of("sibling_linear", group, rows, weights, _biases(group), _epilogues(group))


def _projections_site(rows: Node, group: list[Any]) -> list[Node]:
    first, weights = group[0], [weight for node in group for weight in node.args[1]]
    biases = [bias for node in group for bias in node.args[2] or [None] * len(node.args[1])]
    options = options_for(_epilogues(group).split(), IS_PRODUCT in first.meta, first.meta.get(EPSILON))
    arguments = (rows, first.kwargs.get("norm"), weights, biases, *_extras(first), options)
    if len(group) == 1:
        return [rows.graph.call_function(site_op("projection"), arguments)]
    return _results_of("sibling_projections", group, *arguments)


def _masked_site(rows: Node, group: list[Any]) -> list[Node]:
    dead = rows.graph.call_method("flatten", (group[0].meta[DEAD_ROWS],))
    operands = (rows, [_weights(node)[0] for node in group], _biases(group), dead, *_extras(group[0]))
    return _results_of("masked_linear", group, *operands, _epilogues(group))


def _quantised_site(rows: Node, group: list[Any]) -> list[Node]:
    first = group[0]
    data, scales, zeros = map(list, zip(*((*node.args[1], None)[:3] for node in group), strict=True))
    options = f"{first.meta[SCHEME]}, {dtype_name(first.meta[TRACED].dtype)}, {_epilogues(group)}"
    arguments = (rows, data, scales, zeros, _biases(group), *_extras(first), options)
    if len(group) == 1:
        return [rows.graph.call_function(site_op("quantised_linear"), arguments)]
    return _results_of("quantised_siblings", group, *arguments)


def _results_of(kind: str, group: list[Node], *arguments: Any) -> list[Node]:
    """Call a site that returns a list, with a matrix for each node of the group."""
    graph = group[0].graph
    results = graph.call_function(site_op(kind), arguments)
    return [graph.call_function(operator.getitem, (results, index)) for index in range(len(group))]


def _biases(group: list[Any]) -> list[Node | None]:
    return [node.args[2][0] if node.args[2] else None for node in group]


def _epilogues(group: list[Any]) -> str:
    return " ".join(node.args[3] for node in group)


def _extras(node: Node) -> list[Node | None]:
    """The node's gate and residual, as matrices."""
    extras: Any = (node.kwargs.get("gate"), node.kwargs.get("residual"))
    return [each and _as_rows(each, node.meta[TRACED].shape[-1]) for each in extras]


def _weights(node: Node) -> list[Node]:
    weights: Any = node.args[1]
    return [node.graph.call_method("t", (each,)) if node.meta[IS_TRANSPOSED] else each for each in weights]


def _as_rows(node: Node, width: int | torch.SymInt) -> Node:
    matrix = node if node.meta[TRACED].dim() == 2 else node.graph.call_method("reshape", (node, -1, int(width)))
    return node.graph.call_method("contiguous", (matrix,))


def _like_rows_of(x: Node, matrix: Node) -> Node:
    graph, rank = x.graph, x.meta[TRACED].dim()
    if rank == 2:
        return matrix
    sizes = [graph.call_method("size", (x, dim)) for dim in range(rank - 1)]
    return graph.call_method("view", (matrix, *sizes, graph.call_method("size", (matrix, 1))))
