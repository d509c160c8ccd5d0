"""The pass that makes an activation the epilogue of the GEMM before it."""

from torch.fx import Graph

from magi_compiler.config import CompileConfig
from magi_compiler.passes import fusion
from magi_compiler.passes.gemm_nodes import absorb, fusible_user, gemms_in


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in gemms_in(graph):
        user = fusible_user(node)
        if (
            user
            and (name := fusion.activation_name(user))
            and user.all_input_nodes == [node]
            and "out" not in user.kwargs
        ):
            node.update_arg(3, name)
            absorb(node, user)
