"""The pass that makes an activation the epilogue of the GEMM before it."""

import torch
from torch.fx import Graph
from torch.nn import functional as F

from magi_compiler.config import CompileConfig
from magi_compiler.passes.gemm_nodes import absorb, gemms_in, next_step

_RELUS = (F.relu, torch.relu, torch.relu_, "relu", "relu_")
_ACTIVATIONS = {**dict.fromkeys(_RELUS, "relu"), F.silu: "silu", F.gelu: "gelu"}


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in gemms_in(graph):
        step = next_step(node)
        if step is not None and step.target in _ACTIVATIONS and step.args == (node,) and "out" not in step.kwargs:
            node.update_arg(3, "gelu_tanh" if step.kwargs.get("approximate") == "tanh" else _ACTIVATIONS[step.target])
            absorb(node, step)
