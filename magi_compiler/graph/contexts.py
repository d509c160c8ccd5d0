"""The `with` blocks that Dynamo recorded as pairs of nodes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import fx
from magi_compiler.graph import nodes

# Contexts that the glue can hold open across a cut, by the name of the node that enters them.
MANAGERS: dict[str, Callable[..., Any]] = {
    fx.SET_GRAD_ENABLED: torch.set_grad_enabled,
    fx.ENTER_AUTOCAST: torch.autocast,
    fx.ENTER_INFERENCE_MODE: torch.inference_mode,
}


@dataclass
class Contexts:
    """The `with` blocks of one graph. The glue can hold some open across a cut, and the others forbid cuts."""

    # Each entering node, with the node that leaves its context. A bare `set_grad_enabled(...)` has none.
    exits: dict[Node, Node | None] = field(default_factory=dict)
    # First and last node of each stretch under any other state, such as vmap or sdpa_kernel. It is never cut.
    zones: list[tuple[Node, Node]] = field(default_factory=list)


def find_contexts(graph: Graph) -> Contexts:
    found = Contexts()
    stack: list[Node] = []
    zones: dict[tuple[str, bool], tuple[Node, Node]] = {}
    transforms = 0
    for node in graph.nodes:
        name = nodes.name_of(node) if node.op == "call_function" else None
        if name in fx.EXITS:
            enter = node.args[0]
            assert isinstance(enter, Node)
            found.exits[enter] = node
            del stack[stack.index(enter) :]
        elif name == fx.SET_GRAD_ENABLED and stack and stack[-1].target is node.target and stack[-1].args != node.args:
            found.exits[stack.pop()] = node
        elif name in MANAGERS:
            found.exits[node] = None
            stack.append(node)
        elif name is not None and not name.startswith((*fx.STATELESS, "getitem")) and _changes_state(node):
            # A `with` block ends in the module call in which it began.
            key = (next(reversed(nodes.module_calls(node)), ""), name in fx.ATTENTION_CHOICE)
            zones[key] = (zones.get(key, (node,))[0], node)
            transforms += (name in fx.ENTER_TRANSFORM) - (name in fx.EXIT_TRANSFORM)
            if name in fx.EXIT_TRANSFORM and not transforms:
                found.zones.append(zones.pop(key))
    found.zones += zones.values()
    return found


def manager_of(enter: Node) -> Callable[..., Any]:
    """The context manager that takes the node's arguments."""
    return MANAGERS[nodes.name_of(enter)]


def is_autocast(enter: Node) -> bool:
    return nodes.name_of(enter) == fx.ENTER_AUTOCAST


def is_inference_mode(enter: Node) -> bool:
    return nodes.name_of(enter) == fx.ENTER_INFERENCE_MODE


def _changes_state(node: Node) -> bool:
    if nodes.name_of(node) in (*fx.ENTER_TRANSFORM, *fx.EXIT_TRANSFORM, *fx.DUAL_LEVEL):
        return True
    involved = (node, *node.all_input_nodes)
    return not nodes.is_scalar(node) and not any(nodes.tensors_in(nodes.value_of(each)) for each in involved)
