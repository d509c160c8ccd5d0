"""Attention in a GPU's training piece, as a call site for its forward and one for its backward."""

from typing import Any

import torch
from torch import Tensor

from magi_compiler.passes.site_ops import site_op


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: str) -> Tensor:
    """What the pass `fused_attention` puts in the graph. AOTAutograd traces through it, and finds the sites' ops."""
    return _Sites.apply(q, k, v, mask, options)  # type: ignore[no-any-return]


class _Sites(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, ctx.options = arguments
        result, logsumexp = site_op("gpu_attention_forward")(*arguments)
        ctx.save_for_backward(*operands, result, logsumexp)
        return result  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        *operands, result, logsumexp = ctx.saved_tensors
        return *site_op("gpu_attention_backward")(*operands, gradient, result, logsumexp, ctx.options), None, None
