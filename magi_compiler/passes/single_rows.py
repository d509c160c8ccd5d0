"""The pass that computes only one row of a result if the model uses no other, as in a classifier's `hidden[:, 0]`.

The slice moves up through every op that works row by row, and through the queries of attention. So a last layer makes
keys and values for all tokens, and everything else for one. The old nodes are left to be dropped as dead.
"""

import functools
from contextlib import suppress
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from magi_compiler._torch import shapes, state
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import effects_of, storages_of
from magi_compiler.graph.nodes import value_of
from magi_compiler.kernels.sites.attention import named
from magi_compiler.passes import row_demand
from magi_compiler.passes.fake_values import RefusedCall, insert_call, strides_of
from magi_compiler.passes.row_demand import Demand, Demands

_LEAST_SHARE = 1 / 30  # of the graph's weights. The last layer becomes one more piece to compile, and must repay that


def rewrite(module: GraphModule, config: CompileConfig) -> None:
    graph = module.graph
    if (memory := row_demand.prepare(graph)) is None:
        return
    rows = {node: row for node in graph.nodes if (row := row_demand.single_row(node, memory))}
    needed = row_demand.find_needed(graph, memory, {node: {node.args[0]: row} for node, row in rows.items()}, _pass_on)
    if row_demand.is_worthwhile(needed) and (
        row_demand.weights_in(needed) >= _LEAST_SHARE * row_demand.weights_in(graph.nodes)
    ):
        narrowed: dict[Node, Node] = {}
        for node in reversed(needed):
            with suppress(RefusedCall):  # an op such as `narrow` may have been given the number of rows
                copy = _for_one_row(node, needed[node], narrowed)
                # A clone may have become a view, which must not see a later write to its source.
                if copy is not None and memory.written.isdisjoint(storages_of(copy)):
                    narrowed[node] = copy
        for node in (node for node in rows if node not in needed and node.args[0] in narrowed):
            with suppress(RefusedCall):  # a user such as `torch.cond` cannot be run outside the trace
                _take_from(narrowed[node.args[0]], node, rows[node][0])


def _pass_on(node: Node, row: Demand) -> Demands | None:
    """The row of each operand that this row of the result needs, or None if the node mixes rows."""
    dim, index = row
    if node.target is state.ATTENTION and (given := named(node.args, node.kwargs)).get("is_causal", False) is not False:
        if index != -1 or nodes.sizes_of(given["query"])[-2] != nodes.sizes_of(given["key"])[-2]:
            return None  # only the last query sees every key, and so needs no mask
    dims = row_demand.operand_dims(node, dim)
    return None if dims is None else {operand: (own, index) for operand, own in dims.items()}


def _for_one_row(node: Node, row: Demand, narrowed: dict[Node, Node]) -> Node | None:
    """Insert a copy of the node that computes one row. Returns None if the old node has to be sliced instead."""
    insert, (dim, index) = functools.partial(insert_call, node), row
    if nodes.is_item_access(node) and node.args[0] not in narrowed:
        return None
    operands = {
        operand: narrowed.get(operand) or insert("narrow", operand, own, index, 1)
        for operand, (own, _) in (_pass_on(node, row) or {}).items()
    }
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: operands.get(each, each))
    if node.target is state.ATTENTION:
        given = named(args, kwargs) | {"is_causal": False}
        copy = insert(node.target, given.pop("query"), given.pop("key"), given.pop("value"), **given)
        if given.get("attn_mask") is not None and set(effects_of(copy).ops) != set(effects_of(node).ops):
            return None  # a GPU's kernels disagree on a query that sees no key
    elif effects_of(node).ops and row_demand.RESHAPES.issuperset(effects_of(node).ops):
        sizes = [1 if at == dim else size if type(size) is int else -1 for at, size in enumerate(nodes.sizes_of(node))]
        if sizes.count(-1) > 1:
            return None
        copy = insert("reshape", *operands.values(), sizes)
    else:
        copy = insert(node.target, *args, **kwargs)
    expected = [(dtype, [*sizes[:dim], 1, *sizes[dim + 1 :]]) for dtype, sizes in _forms(node)]
    return copy if _forms(copy) == expected else None  # autocast, for one, was on in the trace and is not here


def _forms(node: Node) -> list[tuple[Any, list[Any]]]:
    return [(each.dtype, shapes.sizes_of(each)) for each in nodes.tensors_in(value_of(node))]


def _take_from(row: Node, taken: Node, dim: int) -> None:
    """Replace the slice `taken` with the row that was computed alone, if its users keep their strides and copy it."""
    if value_of(taken).dim() < value_of(row).dim():
        row = insert_call(taken, "select", row, dim, 0)
    for user in list(taken.users):
        args, kwargs = map_arg((user.args, user.kwargs), lambda each: row if each is taken else each)
        trial = insert_call(user, user.target, *args, **kwargs)
        is_alike = strides_of(trial) == strides_of(user) and storages_of(trial).isdisjoint(storages_of(row))
        taken.graph.erase_node(trial)
        if not is_alike:  # as when `contiguous` would no longer copy
            return
    taken.replace_all_uses_with(row)
