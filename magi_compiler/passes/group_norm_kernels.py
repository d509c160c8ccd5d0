"""The pass that makes a call site of each group norm beside a convolution, with the activation that follows it.

Inductor's own code for these is slow on channels-last images, since a group fills only a part of a vector.
"""

import json
from typing import Any

from torch.fx import Graph, Node
from torch.nn import functional as F

from magi_compiler.config import CompileConfig
from magi_compiler.graph import convolutions
from magi_compiler.graph.convolutions import TO_FIRST, TO_LAST
from magi_compiler.graph.nodes import arguments_of, sizes_of, value_of
from magi_compiler.passes import manager
from magi_compiler.passes.convolution_epilogue import Epilogue, activation_of
from magi_compiler.passes.convolution_kernels import drop_round_trips, replace_nodes
from magi_compiler.passes.site_ops import site_op

_DEFAULTS = {"input": None, "num_groups": None, "weight": None, "bias": None, "eps": 1e-5}


def rewrite(graph: Graph, config: CompileConfig) -> None:
    if not manager.tunes_kernels(config):
        return
    for node in graph.find_nodes(op="call_function", target=F.group_norm):
        given = arguments_of(node, _DEFAULTS)
        if _is_supported(node, given) and _saves_a_move(given["input"], epilogue := activation_of(node)):
            options = json.dumps([given["num_groups"], given["eps"], epilogue.activation])
            with graph.inserting_before(epilogue.nodes[-1]):
                x = convolutions.channels_to_last(graph, given["input"], value_of(node).dim())
                result = convolutions.add_pure(graph, site_op("group_norm"), x, given["weight"], given["bias"], options)
                replace_nodes(graph, epilogue, result)
    drop_round_trips(graph)


def _is_supported(node: Node, given: dict[str, Any]) -> bool:
    if not convolutions.are_like(node, node, given["input"], given["weight"], given["bias"]):
        return False
    sizes = sizes_of(node)
    are_fixed = len(sizes) > 2 and (type(sizes[1]), type(given["num_groups"]), type(given["eps"])) == (int, int, float)
    return are_fixed and sizes[1] > 0 and convolutions.channels_dim(node) is not None


def _saves_a_move(x: Node, epilogue: Epilogue) -> bool:
    """Whether a channels-last group norm saves a copy: its input has that layout, or a user of its result wants it."""
    is_wanted = any(copy.meta.get(TO_LAST) for user in epilogue.value.users for copy in user.users)
    return is_wanted or bool(x.meta.get(TO_FIRST)) or convolutions.channels_dim(x) == -1
