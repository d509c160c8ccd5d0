"""Finding the nodes after a convolution that can fuse into its kernel: batch norm, residual sum and activation."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional as F

from magi_compiler._torch import shapes
from magi_compiler.graph.convolutions import are_like, arguments_of, channels_dim
from magi_compiler.graph.effects import effects_of, storages_of
from magi_compiler.graph.nodes import value_of

_STATISTICS = ("running_mean", "running_var", "weight", "bias")
_BATCH_NORM = {"input": None, **dict.fromkeys(_STATISTICS), "training": False, "momentum": 0.1, "eps": 1e-5}
_SUMS = (operator.add, operator.iadd, torch.add, "add", "add_")
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **{F.silu: "silu", F.gelu: "gelu"},
}


@dataclass
class Epilogue:
    """What is done to the result of a convolution or a group norm, in the order of the fields."""

    nodes: list[Node]  # that op, and those that are absorbed
    value: Node  # the node that stands for the result: the last of them that does not work in place
    statistics: list[Node | None] = field(default_factory=lambda: [None] * len(_STATISTICS))
    epsilon: float = 0.0
    residual: Node | None = None
    activation: str = "none"


def epilogue_of(convolution: Node) -> Epilogue:
    return _absorb(convolution, _take_batch_norm, _take_residual, _take_division_by_one, _take_activation)


def activation_of(norm: Node) -> Epilogue:
    return _absorb(norm, _take_activation)


def _absorb(first: Node, *steps: Callable[[Epilogue, Node], bool]) -> Epilogue:
    """Grow an epilogue by trying each step in order. It runs at its last node, so earlier results must be unshared."""
    found = Epilogue([first], first)
    for take in steps:
        if (node := _next_step(found)) is not None and take(found, node):
            found.nodes.append(node)
            found.value = found.value if effects_of(node).written else node
    return found


def _next_step(found: Epilogue) -> Node | None:
    """The next node to fuse: the result's only user, or its first user if that overwrites it in place."""
    users = set(found.value.users).difference(found.nodes)
    operands = {each for node in found.nodes for source in node.all_input_nodes for each in storages_of(source)}
    for node in _after(found.nodes[-1]):
        written = effects_of(node).written
        if node in users:
            is_sole = written == storages_of(found.value) and not node.users if written else len(users) == 1
            return node if is_sole and are_like(found.value, node) and _has_same_layout(node, found.value) else None
        if written & operands or effects_of(node).is_opaque:
            break
    return None


def _after(node: Node) -> Iterator[Node]:
    while node.op != "output":
        yield (node := node.next)


def _sizes(node: Node) -> list[Any]:
    return list(map(shapes.expression, value_of(node).shape))


def _has_same_layout(node: Node, other: Node) -> bool:
    return _sizes(node) == _sizes(other) and channels_dim(node) is not None


def _take_batch_norm(found: Epilogue, node: Node) -> bool:
    given = arguments_of(node, _BATCH_NORM)
    if node.target is not F.batch_norm or given["input"] is not found.value or given["training"] is not False:
        return False
    statistics = [given[name] for name in _STATISTICS]
    are_vectors = all(each is None or _sizes(each) == _sizes(node)[1:2] for each in statistics)
    if None in statistics[:2] or not (are_vectors and are_like(node, *statistics) and type(given["eps"]) is float):
        return False
    found.statistics, found.epsilon = statistics, given["eps"]
    return True


def _take_residual(found: Epilogue, node: Node) -> bool:
    if node.target not in _SUMS or node.kwargs or not len(node.args) == len(node.all_input_nodes) == 2:
        return False
    other = next(each for each in node.all_input_nodes if each is not found.value)
    if not (are_like(node, other) and _sizes(other) == _sizes(node)):
        return False
    found.residual = other
    return True


def _take_division_by_one(found: Epilogue, node: Node) -> bool:
    """Absorb a division by 1, which residual blocks often have as a scale factor left at its default."""
    return node.target is operator.truediv and node.args == (found.value, 1)


def _take_activation(found: Epilogue, node: Node) -> bool:
    if node.target not in _ACTIVATIONS or node.all_input_nodes != [found.value]:
        return False
    found.activation = "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else _ACTIVATIONS[node.target]
    return True
