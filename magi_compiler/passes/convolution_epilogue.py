"""Finding the nodes after a convolution that can fuse into its kernel: batch norm, residual sum and activation."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.fx import Node
from torch.nn import functional as F

from magi_compiler.graph.convolutions import are_like, channels_dim
from magi_compiler.graph.effects import effects_of, storages_of
from magi_compiler.graph.nodes import arguments_of, sizes_of, value_of
from magi_compiler.passes import fusion

_STATISTICS = ("running_mean", "running_var", "weight", "bias")
_BATCH_NORM = {"input": None, **dict.fromkeys(_STATISTICS), "training": False, "momentum": 0.1, "eps": 1e-5}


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
        if (node := _next_fusible(found)) is not None and take(found, node):
            found.nodes.append(node)
            found.value = found.value if effects_of(node).written else node
    return found


def _next_fusible(found: Epilogue) -> Node | None:
    """The next node to fuse: the result's only user, or its first user if that overwrites it in place."""
    users = set(found.value.users).difference(found.nodes)
    operands = {each for node in found.nodes for source in node.all_input_nodes for each in storages_of(source)}
    for node in fusion.nodes_after(found.nodes[-1]):
        written = effects_of(node).written
        if node in users:
            is_sole = written == storages_of(found.value) and not node.users if written else len(users) == 1
            return node if is_sole and are_like(found.value, node) and _has_same_layout(node, found.value) else None
        if written & operands or effects_of(node).is_opaque:
            break
    return None


def _has_same_layout(node: Node, other: Node) -> bool:
    return sizes_of(node) == sizes_of(other) and channels_dim(node) is not None


def _take_batch_norm(found: Epilogue, node: Node) -> bool:
    given = arguments_of(node, _BATCH_NORM)
    if node.target is not F.batch_norm or given["input"] is not found.value or given["training"] is not False:
        return False
    statistics = [given[name] for name in _STATISTICS]
    are_vectors = all(each is None or sizes_of(each) == sizes_of(node)[1:2] for each in statistics)
    if None in statistics[:2] or not (are_vectors and type(given["eps"]) is float):
        return False
    mean: Node = given["running_mean"]
    is_cast = value_of(mean).dtype is torch.float32  # as under autocast. Eager refuses any other mix
    if not (are_like(node, mean, may_be_cast=is_cast) and are_like(mean, *statistics)):
        return False
    found.statistics, found.epsilon = statistics, given["eps"]
    return True


def _take_residual(found: Epilogue, node: Node) -> bool:
    if node.target not in fusion.SUMS or node.kwargs or not len(node.args) == len(node.all_input_nodes) == 2:
        return False
    other = next(each for each in node.all_input_nodes if each is not found.value)
    if not (are_like(node, other) and sizes_of(other) == sizes_of(node)):
        return False
    found.residual = other
    return True


def _take_division_by_one(found: Epilogue, node: Node) -> bool:
    """Absorb a division by 1, which residual blocks often have as a scale factor left at its default."""
    return node.target is operator.truediv and node.args == (found.value, 1)


def _take_activation(found: Epilogue, node: Node) -> bool:
    if (name := fusion.activation_name(node)) is None or node.all_input_nodes != [found.value]:
        return False
    found.activation = name
    return True
