"""The pass that makes a call site of each group norm beside a convolution, with the activation that follows it.

Inductor's own code for these is slow on channels-last images, since a group fills only a part of a vector. On a GPU it
also runs `channel_norms`.
"""

import json
from typing import Any

from torch.fx import Graph, Node
from torch.nn import functional as F

from magi_compiler.config import CompileConfig
from magi_compiler.graph import convolutions
from magi_compiler.graph.convolutions import add_pure
from magi_compiler.graph.nodes import arguments_of, sizes_of
from magi_compiler.passes import channel_norms, manager
from magi_compiler.passes.convolution_epilogue import activation_of
from magi_compiler.passes.convolution_kernels import replace_nodes, tidying
from magi_compiler.passes.norm_inputs import moved_and_offset, saves_a_move
from magi_compiler.passes.site_ops import site_op

_DEFAULTS = {"input": None, "num_groups": None, "weight": None, "bias": None, "eps": 1e-5}


def rewrite(graph: Graph, config: CompileConfig) -> None:
    if not manager.tunes_kernels(config):
        return
    with tidying(graph):
        for node in graph.find_nodes(op="call_function", target=F.group_norm):
            _replace(graph, node)
        for node in graph.find_nodes(op="call_function", target=F.normalize):
            channel_norms.replace(graph, node)


def _replace(graph: Graph, node: Node) -> None:
    given = arguments_of(node, _DEFAULTS)
    if _is_supported(node, given) and saves_a_move(given["input"], (epilogue := activation_of(node)).value):
        options = json.dumps([given["num_groups"], given["eps"], epilogue.activation])
        with graph.inserting_before(epilogue.nodes[-1]):
            x, offset = moved_and_offset(graph, given["input"], epilogue.nodes[-1])
            result = add_pure(graph, site_op("group_norm"), x, given["weight"], given["bias"], offset, options)
            replace_nodes(graph, epilogue, result)


def _is_supported(node: Node, given: dict[str, Any]) -> bool:
    if not convolutions.are_like(node, node, given["input"], given["weight"], given["bias"]):
        return False
    sizes = sizes_of(node)
    are_fixed = len(sizes) > 2 and (type(sizes[1]), type(given["num_groups"]), type(given["eps"])) == (int, int, float)
    return are_fixed and sizes[1] > 0 and convolutions.channels_dim(node) is not None
