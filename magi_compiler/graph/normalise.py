"""Rewrites that make Dynamo's graph safe to cut anywhere."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import fx, shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import value_of

_NO_OPS_WHEN_SAME = {"to", "contiguous", "float", "half", "bfloat16", "double", "long", "type", "type_as", "dropout"}
_IN_PLACE_OPERATORS: dict[Any, Any] = {
    getattr(operator, f"i{name}"): getattr(operator, name) for name in ("add", "sub", "mul", "truediv")
}


def normalise(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.op == "call_function" and nodes.name_of(node) == fx.LOG_API_USAGE:
            graph.erase_node(node)
        elif isinstance(value_of(node), tuple | list) and not nodes.is_scalar(node):
            _unpack(graph, node)
        elif node.target in _IN_PLACE_OPERATORS and not (
            isinstance(left := node.args[0], Node) and nodes.is_tensor(left)
        ):
            node.target = _IN_PLACE_OPERATORS[node.target]  # `total += x` makes a new tensor if `total` is a number
    _bypass_returned_arguments(graph)
    _drop_dead_nodes(graph)


def _unpack(graph: Graph, node: Node) -> None:
    """Take the items of a tuple right after its producer, so that no tuple crosses a cut."""
    for user in list(node.users):
        if nodes.is_item_access(user):
            node.append(user)
            user.meta[fx.MODULE_STACK] = nodes.module_calls(node)
        else:
            items = tuple(
                _insert_after(graph, node, item, operator.getitem, index) for index, item in enumerate(value_of(node))
            )
            user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda n: items if n is node else n)  # noqa: B023


def _insert_after(graph: Graph, node: Node, value: Any, function: Any, index: int) -> Node:
    with graph.inserting_after(node):
        added = graph.call_function(function, (node, index))
    added.meta.update({fx.EXAMPLE_VALUE: value, fx.MODULE_STACK: nodes.module_calls(node)})
    return added


def _bypass_returned_arguments(graph: Graph) -> None:
    """Use `x` in place of a node that returns it, like `x.add_(1)` or a no-op `x.to()`, so all aliases are views."""
    first: dict[int, Node] = {}
    for node in list(graph.nodes):
        if nodes.is_tensor(node) and (original := first.setdefault(id(value_of(node)), node)) is not node:
            if node.op != "placeholder":
                node.replace_all_uses_with(original)
                if nodes.name_of(node) in _NO_OPS_WHEN_SAME and effects_of(node).is_pure:
                    graph.erase_node(node)


def _drop_dead_nodes(graph: Graph) -> None:
    """Remove unused pure nodes, such as an ignored head. Assertions and contexts return no tensor, and stay."""
    for node in reversed(graph.nodes):
        is_torchs = nodes.op_name(node) is not None  # any other function may do more than the ops that it dispatches
        if not node.users and is_torchs and nodes.tensors_in(value_of(node)) and effects_of(node).is_pure:
            if (effects_of(node).ops or nodes.is_item_access(node)) and not node.meta.get(fx.MUST_RUN):
                graph.erase_node(node)


def define_symbols(graph: Graph) -> dict[Any, Node]:
    """Map each size symbol to a node that computes it, adding one where only a tensor's shape has the symbol."""
    definitions: dict[Any, Node] = {}
    inputs = [node for node in graph.find_nodes(op="placeholder") if not nodes.is_tensor(node)]
    for node in [*inputs, *graph.nodes]:
        value = value_of(node)
        if (symbol := shapes.as_symbol(value)) is not None:
            definitions.setdefault(symbol, node)
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
            for query, extents in (
                (torch.ops.aten.sym_size.int, value.shape),
                (torch.ops.aten.sym_stride.int, value.stride()),
            ):
                for dim, extent in enumerate(extents):
                    if (symbol := shapes.as_symbol(extent)) is not None and symbol not in definitions:
                        definitions[symbol] = _insert_after(graph, node, extent, query, dim)
    return definitions
