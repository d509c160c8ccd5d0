"""The pass that has a GEMM leave out the rows that `masked_fill` then sets to zero, such as those of padded tokens."""

from typing import Any

from torch.fx import Graph

from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.passes import fusion
from magi_compiler.passes.gemm_nodes import DEAD_ROWS, SCHEME, absorb, fusible_user, gemms_in


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in gemms_in(graph):
        user = fusible_user(node)
        if user is None or user.target != "masked_fill" or user.args[::2] != (node, 0) or SCHEME in node.meta:
            continue
        dead: Any = user.args[1]
        is_by_row = nodes.sizes_of(dead) == [*nodes.sizes_of(node)[:-1], 1]
        if is_by_row and type(user.args[2]) is int and dead < node and not fusion.written_between(node, user):
            node.meta[DEAD_ROWS] = dead
            absorb(node, user)
