"""What the fusing passes share: recognising activations and sums, and moving and replacing nodes safely."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional as F

from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import arguments_of

SUMS = (operator.add, operator.iadd, torch.add, "add", "add_")
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    F.silu: "silu",
    F.gelu: "gelu",
    F.relu6: "relu6",
    F.hardswish: "hardswish",
}
_HARDTANH = {"input": None, "min_val": -1.0, "max_val": 1.0, "inplace": False}


def activation_name(node: Node) -> str | None:
    """The name by which our kernels know the activation that the node applies, or None for any other node."""
    if node.target is F.hardtanh:  # as `nn.ReLU6` calls it
        given = arguments_of(node, _HARDTANH)
        return "relu6" if (given["min_val"], given["max_val"]) == (0, 6) else None
    name = _ACTIVATIONS.get(node.target)
    return "gelu_tanh" if name == "gelu" and node.kwargs.get("approximate") == "tanh" else name


def nodes_after(node: Node) -> Iterator[Node]:
    while node.op != "output":
        yield (node := node.next)


def written_between(first: Node, last: Node) -> set[int | None]:
    """The ids of the storages that the nodes strictly between these two write to."""
    written: set[int | None] = set()
    for node in nodes_after(first):
        if node is last:
            break
        written |= effects_of(node).written
    return written


def replace(node: Node, replacement: Node) -> None:
    """Erase a node in favour of a new one for the same value, which takes over its users and its meta."""
    replacement.meta.update(node.meta)
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
