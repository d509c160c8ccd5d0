"""Attention in a GPU's training piece, as a call site for its forward and one for its backward."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from magi_compiler.graph.effects import storages_of
from magi_compiler.graph.piece import IS_WRITTEN
from magi_compiler.passes import fusion
from magi_compiler.passes.site_ops import site_op


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: str) -> Tensor:
    """What the pass `fused_attention` puts in the graph. AOTAutograd traces through it, and finds the sites' ops."""
    return _Sites.apply(q, k, v, mask, options)  # type: ignore[no-any-return]


def last_until_backward(values: Iterable[Node], user: Node) -> bool:
    """Whether the program writes to none of the values after this user of theirs, so that it may save them."""
    inputs = [each for each in user.graph.find_nodes(op="placeholder") if each.meta.get(IS_WRITTEN)]
    written = fusion.written_between(user, user.graph.output_node()).union(*map(storages_of, inputs))
    return all(written.isdisjoint(storages_of(each)) for each in values)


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
