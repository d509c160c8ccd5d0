"""The pass that turns `scaled_dot_product_attention` into a call site, whose kernel is autotuned."""

from typing import Any

import torch
from torch.fx import Graph, Node

from magi_compiler._torch import attention_backends, shapes, state
from magi_compiler.config import CompileConfig
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import find_contexts
from magi_compiler.graph.convolutions import add_pure
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import value_of
from magi_compiler.kernels.cuda.attention import FEW_QUERIES, ManyQueries
from magi_compiler.kernels.sites.attention import OPERANDS, has_plain_options, named, options_for
from magi_compiler.passes import fusion, trained_attention, written_attention
from magi_compiler.passes.repeated_heads import repeats_in, without_repeats
from magi_compiler.passes.site_ops import site_op


def rewrite(graph: Graph, config: CompileConfig) -> None:
    for node in _served_calls(graph):
        _replace(node)
    written_attention.rewrite(graph)


def rewrite_for_training(graph: Graph) -> bool:
    """Replace the calls that need gradients in a GPU's piece, and return whether there were any."""
    calls = [node for node in _served_calls(graph) if value_of(node).requires_grad and _has_eagers_backward(node)]
    for node in calls:
        _replace(node)
    return written_attention.rewrite(graph) or bool(calls)


def _served_calls(graph: Graph) -> list[Node]:
    calls = graph.find_nodes(op="call_function", target=state.ATTENTION)
    zones = find_contexts(graph).zones if calls else []  # such as under vmap, or where the model itself names a kernel
    return [node for node in calls if not any(first < node < last for first, last in zones) and is_served(node)]


def is_served(node: Node) -> bool:
    """Whether this call of attention suits a site. None does if the user has ruled out a kernel that it stands for."""
    given, flags = named(node.args, node.kwargs), torch.backends.cuda
    operands: list[Any] = list(map(given.get, OPERANDS))
    # Despite its name, `sdpa_kernel` sets the flag of flash attention for the CPU too.
    if not (flags.flash_sdp_enabled() and has_plain_options(given) and _has_plain_operands(node, operands)):
        return False
    if value_of(node).is_cpu:
        return value_of(node).dtype is not torch.float16 and not value_of(node).requires_grad
    return flags.mem_efficient_sdp_enabled() and flags.math_sdp_enabled() and _gains_on_gpu(node, given)


def _gains_on_gpu(node: Node, given: dict[str, Any]) -> bool:
    """Whether a GPU's site takes the call, and either it has a choice of kernels or it need not repeat heads.

    Any other call is left to Inductor, which costs the host less.
    """
    q, k, v = (nodes.sizes_of(given[name]) for name in OPERANDS[:3])
    if len(q) != 4 or k[1] != v[1] or not all(isinstance(each, int) for each in (k[3], v[3])):
        return False
    mask = given.get("attn_mask")
    if value_of(node).requires_grad:  # ATen's causal kernels already skip what is hidden
        is_known = value_of(node).dtype.itemsize == 2 and max(k[3], v[3]) <= ManyQueries.most_head_bytes // 2
        return is_known and mask is not None and value_of(mask).dtype is torch.bool and _backend_of(node) is not None
    has_no_bias = mask is None or value_of(mask).dtype is torch.bool
    return bool(
        (isinstance(q[2], int) and q[2] < FEW_QUERIES)
        or (has_no_bias and value_of(node).dtype.itemsize == 2)
        or repeats_in(given["key"], given["value"], node)
    )


def _backend_of(node: Node) -> int | None:
    """The fused kernel that eager runs for this call with a mask, if any."""
    return next(filter(None, map(attention_backends.BIASED.get, effects_of(node).ops)), None)


def _has_eagers_backward(node: Node) -> bool:
    """Whether a site may save the mask and the distinct heads, where eager saves copies, and differentiate by them.

    It may not if they are written to before backward, or if the heads may have been repeated under `no_grad`.
    """
    given = named(node.args, node.kwargs)
    heads = [each.path[0] for each in repeats_in(given["key"], given["value"], node)]
    if heads and any(nodes.switches_grad_mode(each) for each in fusion.nodes_after(min(heads)) if each < node):
        return False
    return trained_attention.last_until_backward([given["attn_mask"], *heads], node)


def _has_plain_operands(node: Node, operands: list[Node | None]) -> bool:
    values = [value_of(each) for each in (node, *operands) if each is not None]
    if not all(shapes.is_plain_tensor(each) and not each.is_neg() for each in values):
        return False
    result, q, k, v, *mask = values
    is_cast = any(each.dtype != result.dtype for each in (q, k, v))
    return (
        result.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and not shapes.depends_on_data([each.shape for each in values])
        and q.dim() == k.dim() == v.dim() == result.dim() <= 4
        and shapes.sizes_of(result)[:-1] == shapes.sizes_of(q)[:-1]
        and not any(0 in shapes.sizes_of(each) for each in values)
        # Whether a wider mask is rounded depends on autocast, which only a cast of the others shows.
        and all(each.dim() >= 2 and (is_cast or each.dtype in (torch.bool, result.dtype)) for each in mask)
    )


def _order_for(node: Node) -> list[int]:
    """The order in memory of the result's dims. It is eager's, unless the result is only copied into another."""
    result = value_of(node)
    if result.dim() == 4 and not result.requires_grad and _only_has_heads_joined(node):
        return [0, 2, 1, 3]
    return shapes.dim_order(result)


def _only_has_heads_joined(node: Node) -> bool:
    """Whether attention's result is only transposed by (1, 2) and copied, as when its heads are concatenated."""
    user = _only_user(node)
    if user is not None and nodes.name_of(user) == "reshape" and nodes.sizes_of(user) == nodes.sizes_of(node):
        user = _only_user(user)
    if user is None or nodes.name_of(user) != "transpose" or user.args[1:] not in ((1, 2), (2, 1)):
        return False
    copy = _only_user(user)
    is_copy = copy is not None and nodes.name_of(copy) in ("contiguous", "reshape", "flatten")
    return is_copy and shapes.is_plainly_contiguous(value_of(copy))  # type: ignore[arg-type]


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _replace(node: Node) -> None:
    given, dtype = named(node.args, node.kwargs), value_of(node).dtype
    operands: list[Any] = list(map(given.get, OPERANDS))
    options: list[Any] = [_order_for(node), given.get("is_causal", False), given.get("scale")]
    needs_cast = [each is not None and value_of(each).dtype not in (torch.bool, dtype) for each in operands]
    kind = "attention" if value_of(node).is_cpu else "gpu_attention"
    with node.graph.inserting_before(node):
        if kind == "gpu_attention":
            options.append(not all(isinstance(nodes.sizes_of(each)[2], int) for each in operands[:2]))
            for _ in range(0 if operands[3] is None else 4 - value_of(operands[3]).dim()):
                operands[3] = add_pure(node.graph, "unsqueeze", operands[3], 0)
        operands[1:3] = without_repeats(operands[1], operands[2], node)
        for position in (position for position, is_needed in enumerate(needs_cast) if is_needed):  # as autocast would
            operands[position] = add_pure(node.graph, "to", operands[position], dtype)
        if value_of(node).requires_grad:
            site = node.graph.call_function(
                trained_attention.attend, (*operands, options_for(*options, _backend_of(node)))
            )
        else:
            site = node.graph.call_function(site_op(kind), (*operands, options_for(*options)))
    fusion.replace(node, site)
