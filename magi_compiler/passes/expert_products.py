"""The pass that undoes a library's stand-in for the grouped product of a mixture's experts.

Torch cannot trace `grouped_mm` in float32, so under a compiler transformers calls a custom op of its own instead. Here
that becomes the op which eager runs, and `grouped_kernels` makes a call site of it before Inductor sees it.
"""

from torch.fx import GraphModule

from magi_compiler._torch import fx
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import EFFECTS, Effects
from magi_compiler.integrations.transformers import GROUPED_PRODUCT
from magi_compiler.passes import grouped_kernels, manager, site_ops


def rewrite(module: GraphModule, config: CompileConfig) -> None:
    graph = module.graph
    calls = [node for node in graph.nodes if nodes.op_name(node) == GROUPED_PRODUCT]
    if calls and manager.has_site_pass(config, "grouped_kernels") and site_ops.may_have_sites(graph):
        for node in calls:
            if operands := grouped_kernels.supported_operands(node):
                node.target, node.args, node.kwargs = fx.GROUPED_MM, operands, {}
                node.meta[EFFECTS] = Effects(ops=(fx.GROUPED_MM_OP,))
