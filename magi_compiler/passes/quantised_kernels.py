"""The pass that turns linear layers on quantised weights into GEMM nodes, whose kernels are autotuned."""

from typing import Any

from torch.fx import Graph

from magi_compiler._torch import shapes
from magi_compiler.config import CompileConfig
from magi_compiler.graph.nodes import TRACED
from magi_compiler.kernels import quantised
from magi_compiler.passes import manager
from magi_compiler.passes.gemm_nodes import IS_TRANSPOSED, SCHEME, gemm


def rewrite(graph: Graph, config: CompileConfig) -> None:
    if not manager.tunes_kernels(config):
        return
    for node in graph.find_nodes(op="call_function", target=quantised.linear):
        x, *inner, bias, scheme = list[Any](node.args)
        leading = x.meta[TRACED].shape[:-1]
        if len(leading) == 1 or not shapes.depends_on_data(list(leading)):
            weights = [each for each in inner if each is not None]
            node.target, node.args = gemm, (x, weights, [] if bias is None else [bias], "none")
            node.meta.update({SCHEME: scheme, IS_TRANSPOSED: False})
