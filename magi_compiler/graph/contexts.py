"""The `with` blocks that Dynamo recorded as pairs of nodes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from magi_compiler.graph import nodes

# Contexts that the glue can hold open across a cut, by the name of the node that enters them.
MANAGERS: dict[str, Callable[..., Any]] = {
    "_set_grad_enabled": torch.set_grad_enabled,
    "_enter_autocast": torch.autocast,
    "_enter_inference_mode": torch.inference_mode,
}
_EXITS = ("_exit_autocast", "_exit_inference_mode")
_STATELESS = ("_assert", "_check", "sym_constrain_range", "_constrain_as", "getitem", "_log_api_usage", "lazy_load")
_ATTENTION_CHOICE = ("_sdpa_kernel", "_backend_from_string")


@dataclass
class Contexts:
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
        if name in _EXITS:
            enter = node.args[0]
            assert isinstance(enter, Node)
            found.exits[enter] = node
            del stack[stack.index(enter) :]
        elif name == "_set_grad_enabled" and stack and stack[-1].target is node.target and stack[-1].args != node.args:
            found.exits[stack.pop()] = node
        elif name in MANAGERS:
            found.exits[node] = None
            stack.append(node)
        elif name is not None and not name.startswith(_STATELESS) and _changes_state(node):
            # A `with` block ends in the module call in which it began.
            key = (next(reversed(nodes.module_calls(node)), ""), name in _ATTENTION_CHOICE)
            zones[key] = (zones.get(key, (node,))[0], node)
            transforms += name.endswith("increment_nesting") - name.endswith("decrement_nesting")
            if name.endswith("decrement_nesting") and not transforms:
                found.zones.append(zones.pop(key))
    found.zones += zones.values()
    return found


def manager_of(enter: Node) -> Callable[..., Any]:
    """The context manager that takes the node's arguments."""
    return MANAGERS[nodes.name_of(enter)]


def is_autocast(enter: Node) -> bool:
    return nodes.name_of(enter) == "_enter_autocast"


def is_inference_mode(enter: Node) -> bool:
    return nodes.name_of(enter) == "_enter_inference_mode"


def _changes_state(node: Node) -> bool:
    if "_nesting" in nodes.name_of(node) or "_dual_level" in nodes.name_of(node):
        return True
    involved = (node, *node.all_input_nodes)
    return not nodes.is_scalar(node) and not any(nodes.tensors_in(nodes.value_of(each)) for each in involved)
