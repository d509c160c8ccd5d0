"""The pass that makes a gate, as in SwiGLU, and a residual connection part of the epilogue of the GEMM before them."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import shapes
from magi_compiler.config import CompileConfig
from magi_compiler.graph.nodes import TRACED, sizes_of, value_of
from magi_compiler.passes import fusion
from magi_compiler.passes.fake_values import strides_of
from magi_compiler.passes.gemm_nodes import absorb, fusible_user, gemm, gemms_in, is_frozen

_OPERATIONS = {  # in the order in which the epilogue applies them
    "gate": (operator.mul, operator.imul, torch.mul, "mul", "mul_"),
    "residual": fusion.SUMS,
}


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in reversed(gemms_in(graph)):  # of two GEMMs that meet in one op, the later takes it
        for role, targets in () if is_frozen(node, config) else _OPERATIONS.items():
            user = fusible_user(node)
            if user is not None and (other := _other_operand(node, user, targets)) is not None:
                user.prepend(node)
                absorb(node, user)
                node.update_kwarg(role, other)


def _other_operand(node: Node, user: Node, targets: Collection[Any]) -> Node | None:
    if user.target not in targets or user.kwargs or len(user.args) != 2 or fusion.written_between(node, user):
        return None
    other = user.args[user.args[0] is node]
    if not isinstance(other, Node) or other is node or not _is_in_memory(other):
        return None
    are_plain = all(shapes.is_plain_tensor(each.meta.get(TRACED)) for each in (other, user))
    return other if are_plain and _form(other) == _form(user) == _form(node) else None


def _is_in_memory(node: Node) -> bool:
    """Whether the value will be in memory anyway. Inductor may fuse any other into its user and never store it."""
    return node.op == "placeholder" or node.target is gemm or len(node.users) > 1


def _form(node: Node) -> tuple[Any, ...]:
    return value_of(node).dtype, sizes_of(node), strides_of(node)
