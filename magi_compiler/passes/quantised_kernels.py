"""The pass that gives each linear layer on a quantised weight a call site, whose kernel is autotuned."""

import functools

from torch.fx import Graph

from magi_compiler._torch import shapes
from magi_compiler.config import CompileConfig
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import TRACED
from magi_compiler.kernels import quantised
from magi_compiler.kernels.native import dtype_name
from magi_compiler.passes import fusion, manager
from magi_compiler.passes.gemm_nodes import as_rows, like_rows_of
from magi_compiler.passes.site_ops import site_op


def rewrite(graph: Graph, config: CompileConfig) -> None:
    if not manager.tunes_kernels(config):
        return
    layers = graph.find_nodes(op="call_function", target=quantised.linear)
    # Layers with one input share its 2-D form, or Inductor would copy it for each; but not if anything is written to.
    has_writes = bool(layers) and any(effects_of(node).written for node in graph.nodes)
    rows_of = as_rows if has_writes else functools.cache(as_rows)
    for node in layers:
        x, *others, scheme = node.args
        *leading, width = x.meta[TRACED].shape
        if len(leading) != 1 and shapes.depends_on_data(leading):
            continue
        options = f"{scheme}, {dtype_name(node.meta[TRACED].dtype)}"
        with graph.inserting_before(node):
            matrix = graph.call_function(site_op("quantised_linear"), (rows_of(x, int(width)), *others, options))
            result = like_rows_of(x, matrix)
        fusion.replace(node, result)
