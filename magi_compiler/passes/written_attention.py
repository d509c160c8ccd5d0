"""Fusing `softmax(q @ k.mT * scale + mask) @ v` on a GPU, in 16 bits.

Inductor's patterns for it are off, since fused kernels differ from `softmax` on a row that the mask hides whole. Here
such rows are found, and given eager's result and gradients.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from magi_compiler._torch import attention_backends, fx, shapes
from magi_compiler.graph import nodes
from magi_compiler.graph.contexts import find_contexts
from magi_compiler.graph.convolutions import add_pure, are_like
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.nodes import arguments_of, sizes_of, value_of
from magi_compiler.kernels.cuda.attention import FEW_QUERIES, STEP, ManyQueries
from magi_compiler.kernels.sites.attention import options_for
from magi_compiler.passes import fusion, trained_attention
from magi_compiler.passes.site_ops import site_op

_PRODUCTS = (operator.matmul, torch.matmul, "matmul")
_SOFTMAXES = (F.softmax, torch.softmax, "softmax")
_DROPOUT = {"input": None, "p": 0.5, "training": True}
_LARGEST_SCORE = 16  # in a usual row. A bias that is rounded in steps of twice this leaves nothing of the scores


def rewrite(graph: Graph) -> bool:
    """Fuse each such attention, and return whether there was any."""
    products = [node for node in graph.nodes if node.target in _PRODUCTS and _is_plain_on_gpu(node)]
    if not (products and torch.backends.cuda.mem_efficient_sdp_enabled()) or find_contexts(graph).zones:
        return False
    has_fused = False
    for node in products:
        if (found := _match(node)) is not None:
            with graph.inserting_before(node):
                fusion.replace(node, add_pure(graph, _attend, *found[1:]))
            for step in found[0]:
                graph.erase_node(step)
            has_fused = True
    return has_fused


def _is_plain_on_gpu(product: Node) -> bool:
    """Whether the product and its two operands have four dims, the same batch and heads, and one dtype of 16 bits."""
    result, operands = value_of(product), product.args
    return (
        len(operands) == 2
        and not product.kwargs
        and are_like(product, product, *operands)  # type: ignore[arg-type]
        and (result.is_cuda, result.dtype.itemsize, result.dim()) == (True, 2, 4)
        and all(value_of(each).dim() == 4 and sizes_of(each)[:2] == sizes_of(product)[:2] for each in operands)  # type: ignore[arg-type]
        and all(shapes.guess(size) > 0 for size in result.shape)
    )


def _match(last: Node) -> tuple[Any, ...] | None:
    """The nodes that only lead to this product, latest first, and then the arguments of `_attend`."""
    steps: list[Any] = [last.args[0]]
    while _passes_on(steps[-1], last):
        steps.append(steps[-1].args[0])
    if steps[-1].target not in _SOFTMAXES or not steps[-1].args:
        return None
    if arguments_of(steps[-1], {"input": None, "dim": None})["dim"] not in (-1, 3):
        return None
    steps.append(masked := steps[-1].args[0])
    if masked.target not in (operator.add, torch.add, "add") or masked.kwargs:
        return None
    if not len(masked.args) == len(masked.all_input_nodes) == 2:
        return None
    (scores, mask), scale = masked.args, 1.0
    while isinstance(factor := _factor_of(scores), float):
        steps.append(scores)
        scores, scale = scores.args[0], scale * factor
    if not (scores.target in _PRODUCTS and _is_plain_on_gpu(scores) and are_like(last, scores, mask, masked)):
        return None
    steps.append(scores)
    (q, keys), v = scores.args, last.args[1]
    *_, queries, width = sizes_of(q)
    is_fusible = (
        sizes_of(masked) == sizes_of(scores)
        and sizes_of(mask)[-1:] == sizes_of(scores)[-1:]
        and all(type(each) is int and each > 0 and each % STEP == 0 for each in (width, sizes_of(last)[-1]))
        and not (type(queries) is int and queries < FEW_QUERIES)  # which would leave most of the GPU idle
        and 0 < scale < math.inf
        and torch.cuda.get_device_capability(value_of(last).device) >= (8, 0)  # older kernels lack bfloat16
    )
    is_private = v not in steps and all(len(each.users) == 1 for each in steps)
    has_one_mode = not any(nodes.switches_grad_mode(each) for each in fusion.nodes_after(scores) if each < last)
    is_safe = is_private and has_one_mode and not fusion.written_between(scores, last)
    if not (is_fusible and is_safe) or (nodes.needs_grad(last) and not _can_train(scores, mask, last)):
        return None
    return steps, q, keys, v, mask, scale


def _can_train(scores: Any, mask: Node, last: Any) -> bool:
    """Whether `_HiddenRows` can give the gradients. It has none for the mask, and saves what eager may have copied."""
    widest = max(sizes_of(scores.args[0])[-1], sizes_of(last)[-1])
    return (
        not nodes.needs_grad(mask)
        and widest <= ManyQueries.most_head_bytes // 2
        and trained_attention.last_until_backward([*scores.args, mask, last.args[1]], last)
    )


def _passes_on(node: Node, last: Node) -> bool:
    """Whether the node is a dropout that is off, or a cast to the product's dtype."""
    if node.target is F.dropout:
        given = arguments_of(node, _DROPOUT)
        return bool(node.args) and (given["training"] is False or given["p"] == 0)
    is_cast = node.op == "call_method" and node.target in ("to", "type_as") and effects_of(node).is_pure
    return is_cast and are_like(last, node) and are_like(last, node.all_input_nodes[0], may_be_cast=True)


def _factor_of(node: Node) -> float | None:
    """The number by which the node multiplies its first operand, if that is all that it does."""
    if len(node.args) != 2 or node.kwargs or not isinstance(number := node.args[1], int | float) or not number:
        return None
    return {"aten::mul": float(number), "aten::div": 1 / number}.get(nodes.op_name(node) or "")


def _attend(q: Tensor, keys: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Efficient attention, which unlike cuDNN's needs no plan for each new shape. `keys` is k, transposed.

    In eager, a row whose highest bias is -inf gives NaN. If that bias is finite but huge, the scores are lost in its
    rounding, and the row gives the mean over the keys that have it.
    """
    mask = mask[(None,) * (4 - mask.dim())]
    top, is_finite, is_huge = _rows_of(mask)
    bias = torch.where(is_huge, mask - top, mask).where(is_finite, 0)
    count = mask.size(-1)
    bias = F.pad(bias, (0, (count // STEP + 1) * STEP - count)).contiguous()[..., :count]  # so that rows are aligned
    scoring = q - q.detach().where(is_huge, 0)  # zeros in such a row, whose query still gets a gradient
    if torch.is_grad_enabled() and any(each.requires_grad for each in (q, keys, v)):
        # A checkpoint would take ATen's own op for a random one, and so need torch's loader.
        options = options_for([0, 2, 1, 3], False, scale, False, attention_backends.EFFICIENT)
        result = trained_attention.attend(scoring, keys.mT, v, bias, options)
        result = _HiddenRows.apply(result, keys.mT, q.detach(), v.detach(), mask, options)
    else:
        operands = map(_aligned, (scoring, keys.mT, v))
        result, *_ = fx.EFFICIENT_ATTENTION(*operands, bias.expand(*q.shape[:3], count), False, scale=scale)
    return result.where(is_finite, math.nan).contiguous()  # type: ignore[no-any-return]


def _rows_of(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's highest bias, whether that is finite, and whether it is huge."""
    top = mask.amax(-1, keepdim=True)
    return top, top.isfinite(), top.abs() >= 2 * _LARGEST_SCORE / torch.finfo(mask.dtype).eps


class _HiddenRows(torch.autograd.Function):
    """Passes attention's result on, and adds to its backward what eager gets from the rows that are hidden whole.

    A row of NaN spreads them. A row with a huge bias adds to k's gradient in proportion to its query, for which the
    fused kernel had zeros. That share is the gradient of attention to keys that are all zeros. Our kernels skip the
    rows that bring no gradient, which are usually all.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, k: Tensor, q: Tensor, v: Tensor, mask: Tensor, options: str) -> Tensor:
        ctx.save_for_backward(result, q, v, mask)
        ctx.options = options
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        result, q, v, mask = ctx.saved_tensors
        top, is_finite, is_huge = _rows_of(mask)
        shown, zeros = (mask == top).contiguous(), q.new_zeros(*v.shape[:3], q.size(3))
        logsumexp = shown.sum(-1).float().log().expand(q.shape[:3]).contiguous()
        kept = gradient.where(is_huge, 0), result, logsumexp
        _, of_k, _ = site_op("gpu_attention_sparse_backward")(q, zeros, v, shown, *kept, ctx.options)
        return gradient.where(is_finite, math.nan), of_k, None, None, None, None


def _aligned(heads: Tensor) -> Tensor:
    """The tensor, or a copy if its strides do not allow loads of 16 bytes. A repair of Inductor sees to its offset."""
    *outer, last = heads.stride()
    is_aligned = last == 1 and all(each % STEP == 0 for each in outer)
    return heads if is_aligned else heads.clone(memory_format=torch.contiguous_format)
