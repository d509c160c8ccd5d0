"""The pass that converts a boolean attention mask to a bias once, where ATen's GPU kernel would in every layer."""

from collections import defaultdict

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional as F

from magi_compiler import tensors
from magi_compiler._torch import fx, shapes
from magi_compiler._torch.dynamo import watch
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import find_contexts
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.memory import find_memory
from magi_compiler.graph.nodes import value_of
from magi_compiler.passes import fused_attention, manager


def rewrite(module: GraphModule, config: CompileConfig) -> None:
    graph = module.graph
    has_sites = config.backend == "inductor" and manager.fuses_attention(config)  # our kernels read the mask as it is
    users: dict[tuple[Node, torch.dtype], list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        if (mask := _boolean_mask(node)) is not None and not (has_sites and fused_attention.is_served(node)):
            users[mask, value_of(node).dtype].append(node)
    shared = {key: calls for key, calls in users.items() if len(calls) > 1}
    if not shared or find_contexts(graph).zones or any(effects_of(node).changes_metadata for node in graph.nodes):
        return
    memory = find_memory(graph)
    for (mask, dtype), calls in shared.items():
        if not memory.is_written(mask):
            bias = _bias_after(mask, dtype)
            for call in calls:
                call.replace_input_with(mask, bias)


def _boolean_mask(call: Node) -> Node | None:
    """The call's boolean mask, if it runs efficient attention: the one kernel known to turn False into -inf."""
    mask = call.args[3] if len(call.args) > 3 else call.kwargs.get("attn_mask")
    if not isinstance(mask, Node) or fx.EFFICIENT_ATTENTION not in effects_of(call).ops:
        return None
    value = value_of(mask)
    is_plain = shapes.is_plain_tensor(value) and value.dim() > 0 and not shapes.depends_on_data(value.shape)
    return mask if is_plain and value.dtype is torch.bool else None


def _bias_after(mask: Node, dtype: torch.dtype) -> Node:
    """Insert the node that converts the mask to a bias, next to the mask so that the layers' graphs stay equal."""
    graph, value = mask.graph, value_of(mask)
    place = graph.find_nodes(op="placeholder")[-1] if mask.op == "placeholder" else mask
    with graph.inserting_after(place):
        bias = graph.call_function(tensors.attention_bias, (mask, dtype))
    bias.meta[fx.MODULE_STACK] = {} if mask.op == "placeholder" else nodes.module_calls(mask)
    with value.fake_mode, watch.observing(bias, value.fake_mode, value):
        bias.meta[fx.EXAMPLE_VALUE] = tensors.attention_bias(value, dtype)
    return bias
