"""The pass that makes an activation the epilogue of the GEMM before it."""

import torch
from torch.fx import Graph
from torch.nn import functional as F

from magi_compiler.config import CompileConfig
from magi_compiler.graph.effects import effects_of
from magi_compiler.passes.gemm_nodes import gemms_in

_ACTIVATIONS = {F.relu: "relu", torch.relu: "relu", "relu": "relu", F.silu: "silu", F.gelu: "gelu"}


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in gemms_in(graph):
        user, *others = node.users or [node]
        activation = _ACTIVATIONS.get(user.target)
        if activation is not None and not others and user.args == (node,) and not effects_of(user).written:
            node.update_arg(3, "gelu_tanh" if user.kwargs.get("approximate") == "tanh" else activation)
            user.replace_all_uses_with(node)
            graph.erase_node(user)
