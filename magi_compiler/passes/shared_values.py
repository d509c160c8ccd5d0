"""The pass that merges identical pointwise ops, such as each layer's `silu(time_embedding)`, to save GPU launches."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from magi_compiler._torch import library, shapes
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import find_contexts
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.memory import Memory, find_memory
from magi_compiler.graph.nodes import value_of


def rewrite(module: GraphModule, config: CompileConfig) -> None:
    graph = module.graph
    inputs = nodes.tensors_in([value_of(node) for node in graph.find_nodes(op="placeholder")])
    if not any(each.is_cuda for each in inputs) or any(effects_of(node).changes_metadata for node in graph.nodes):
        return
    contexts, memory = find_contexts(graph), find_memory(graph)
    if contexts.zones:
        return
    first: dict[Any, Node] = {}
    held: set[Node] = set()  # the contexts that are open, such as autocast
    for node in list(graph.nodes):
        held = {enter for enter in (*held, node) if enter in contexts.exits and contexts.exits[enter] is not node}
        if _can_be_shared(node, memory):
            # Unlike `==`, the text of the operands tells 1 from 1.0. A node prints as its name.
            key = (node.op, node.target, repr((node.args, node.kwargs)), frozenset(held))
            if first.setdefault(key, node) is not node:
                node.replace_all_uses_with(first[key])
                graph.erase_node(node)


def _can_be_shared(node: Node, memory: Memory) -> bool:
    """Whether the node is a pointwise op of one tensor, so that keeping its result costs about what its input does.

    Nothing may write to either, or hand the result to code that could tell two tensors from one.
    """
    effects, operands, result = effects_of(node), node.all_input_nodes, value_of(node)
    if not (effects.is_pure and effects.ops and len(operands) == 1 and shapes.is_plain_tensor(result)):
        return False
    return (
        all(library.is_op(op) and torch.Tag.pointwise in getattr(op, "tags", ()) for op in effects.ops)
        and memory.owner.get(memory.storage.get(node, 0)) is node
        and not any(map(memory.is_written, (node, *operands)))
        and all(_only_reads(user, node, memory) for user in node.users)
    )


def _only_reads(user: Node, node: Node, memory: Memory) -> bool:
    is_alias = memory.storage.get(user) == memory.storage[node]
    return user.op != "output" and bool(effects_of(user).ops) and effects_of(user).is_pure and not is_alias
