"""Finding a graph's `with` blocks, which Dynamo records as a node that enters and a node that exits."""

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
_ENTER_TRANSFORM, _EXIT_TRANSFORM = (*fx.ENTER_TRANSFORM, fx.DUAL_LEVEL[0]), (*fx.EXIT_TRANSFORM, fx.DUAL_LEVEL[1])


@dataclass
class Contexts:
    """The `with` blocks of one graph. The graph may be cut inside `no_grad` or autocast, but not inside `vmap`, say."""

    # Each entering node, with the node that leaves its context. `set_grad_enabled(...)` outside a `with` has none.
    exits: dict[Node, Node | None] = field(default_factory=dict)
    # First and last node of each stretch under any other state, such as vmap or sdpa_kernel. It is never cut.
    zones: list[tuple[Node, Node]] = field(default_factory=list)
    # The nodes under a `torch.func` transform or forward-mode AD. Their values hide whether they need gradients.
    transformed: set[Node] = field(default_factory=set)

    def passes_gradients(self, node: Node) -> bool:
        """Whether the node's value needs gradients. Any tensor under a transform may."""
        return bool(nodes.tensors_in(nodes.value_of(node))) if node in self.transformed else nodes.needs_grad(node)


def find_contexts(graph: Graph) -> Contexts:
    found = Contexts()
    stack: list[Node] = []
    zones: dict[tuple[str, bool], tuple[Node, Node]] = {}
    transforms: list[Node] = []  # the entering node of each transform that is open
    restoring = _restoring_attention(graph)
    for node in graph.nodes:
        name = nodes.name_of(node) if node.op == "call_function" else None
        if transforms:
            found.transformed.add(node)
        if name in _ENTER_TRANSFORM:
            transforms.append(node)
        elif name in _EXIT_TRANSFORM:
            found.zones.append((transforms.pop(), node))
        elif name in fx.EXITS:
            enter = node.args[0]
            assert isinstance(enter, Node)
            found.exits[enter] = node
            del stack[stack.index(enter) :]
        elif name == fx.SET_GRAD_ENABLED and stack and stack[-1].target is node.target and stack[-1].args != node.args:
            found.exits[stack.pop()] = node
        elif name in MANAGERS:
            found.exits[node] = None
            stack.append(node)
        elif name is not None and not transforms and _changes_state(node):
            # A `with` block ends in the module call in which it began.
            key = (next(reversed(nodes.module_calls(node)), ""), name in fx.ATTENTION_CHOICE)
            zones[key] = (zones.get(key, (node,))[0], node)
            if node in restoring:  # Dynamo records no module call for these
                found.zones.append(zones.pop(key))
    found.zones += zones.values()
    return found


def _restoring_attention(graph: Graph) -> set[Node]:
    """Find the nodes that leave an `sdpa_kernel` block: those that set the same backends as the last such node."""
    calls: list[Any] = [each for each in graph.nodes if nodes.name_of(each) == fx.ATTENTION_CHOICE[0]]
    if len({each.args[1:] for each in calls}) != 1:  # only some set the kernels' priority, so only those restore it
        return set()
    kernels = {each: [kernel.args for kernel in each.args[0]] for each in calls}
    return {each for each in calls if kernels[each] == kernels[calls[-1]]}


def manager_of(enter: Node) -> Callable[..., Any]:
    """Return the context manager, such as `torch.autocast`, that a node enters. It takes the node's arguments."""
    return MANAGERS[nodes.name_of(enter)]


def is_autocast(enter: Node) -> bool:
    return nodes.name_of(enter) == fx.ENTER_AUTOCAST


def is_inference_mode(enter: Node) -> bool:
    return nodes.name_of(enter) == fx.ENTER_INFERENCE_MODE


def _changes_state(node: Node) -> bool:
    if nodes.name_of(node).startswith((*fx.STATELESS, "getitem")):
        return False
    involved = (node, *node.all_input_nodes)
    return not nodes.is_scalar(node) and not any(nodes.tensors_in(nodes.value_of(each)) for each in involved)
