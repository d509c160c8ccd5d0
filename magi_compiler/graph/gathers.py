"""Finding the all-gathers of sharded weights that can be taken out of compiled code, and so be started early.

A gather is a `redistribute` or `full_tensor` of a DTensor parameter. The conversions before it and the `to_local` after
it are taken out too, so that the compiled code gets a plain tensor.
"""

from collections.abc import Collection

import torch
from torch.fx import Node

from magi_compiler._torch import attributes, distributed, shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.analysis import Analysis
from magi_compiler.graph.contexts import is_inference_mode
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import value_of


def is_gather(node: Node) -> bool:
    return method_of(node) in ("redistribute", "full_tensor")


def local_result(gather: Node) -> Node | None:
    """Return the node that has the gathered weight as a plain tensor, or None if the DTensor has other users."""
    if method_of(gather) == "full_tensor":
        return gather
    users = list(gather.users)
    return users[0] if len(users) == 1 and method_of(users[0]) == "to_local" else None


def find_movable(graph: Analysis, weights: Collection[int]) -> set[Node]:
    """Find the nodes of all gathers that can safely run earlier. `weights` has the parameters' input positions."""
    contexts = graph.contexts
    if not graph.is_cuttable or (graph.is_training and any(map(is_inference_mode, contexts.exits))):
        return set()
    parameters = {graph.inputs[position] for position in weights}
    switches = [*contexts.exits, *filter(None, contexts.exits.values())]
    fixed = [*contexts.zones, *zip(switches, switches, strict=True)]
    found: set[Node] = set()
    for node in filter(is_gather, graph.order):
        chain = _chain_around(node)
        weight, *others = (each for link in chain for each in link.all_input_nodes if each not in chain)
        if weight not in parameters or any(each.op != "placeholder" for each in others):
            continue
        if any(chain[0] <= last and first <= chain[-1] for first, last in fixed):
            continue
        if not any(_may_change(each, graph) for each in (weight, *chain)):
            found.update(chain)
    return found


def _chain_around(gather: Node) -> list[Node]:
    chain = [gather]
    while _is_conversion(source := chain[0].all_input_nodes[0]) and len(source.users) == 1:
        chain.insert(0, source)
    return chain if (local := local_result(gather)) in (None, gather) else [*chain, local]


def _is_conversion(node: Node) -> bool:
    """Whether the node only views or wraps a tensor, as `to_local` and `DTensor.from_local` do."""
    if not (nodes.is_tensor(node) and node.all_input_nodes) or is_gather(node):
        return False
    return effects_of(node).is_pure and all(getattr(op, "is_view", False) for op in effects_of(node).ops)


def _may_change(node: Node, graph: Analysis) -> bool:
    parts = [each for each in (value_of(node), *attributes.plain_tensors(value_of(node))) if torch.is_tensor(each)]
    is_written = any(shapes.storage_id(each) in graph.memory.written or shapes.was_written(each) for each in parts)
    return is_written or node.meta.get(nodes.IS_ALIASED, False)


def method_of(node: Node) -> str | None:
    """The name of the DTensor method that the node calls, or None if its first argument is not a DTensor."""
    is_on_dtensor = node.args and isinstance(node.args[0], Node) and distributed.is_dtensor(value_of(node.args[0]))
    return distributed.method_call(node)[0] if is_on_dtensor else None
