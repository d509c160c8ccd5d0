"""The kernels for attention in training: ATen's flash attention with its backward, and ours."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch import generated
from magi_compiler.kernels.cpu.attention.fused_attention import FusedAttention, has_known_types, parameters_for
from magi_compiler.kernels.native import NativeFunction
from magi_compiler.kernels.operations import AttentionBackward, AttentionForward, dense_strides
from magi_compiler.kernels.registry import REFERENCE, Kernel, register

_TOKENS_FIRST = (0, 2, 1, 3)  # memory order of the dims of ATen's gradients, and of its logsumexp


@register
class AtenForward(Kernel[AttentionForward]):
    name = REFERENCE
    operation = AttentionForward

    def takes(self, forward: AttentionForward) -> bool:
        return True

    def bind(self, forward: AttentionForward) -> Callable[..., Any]:
        op, attention = getattr(torch.ops.aten, generated.ATTENTION_FORWARD).default, forward.attention
        return lambda q, k, v, mask: op(q, k, v, 0.0, attention.is_causal, attn_mask=mask, scale=attention.scale)


@register
class AtenBackward(Kernel[AttentionBackward]):
    name = REFERENCE
    operation = AttentionBackward

    def takes(self, backward: AttentionBackward) -> bool:
        return True

    def bind(self, backward: AttentionBackward) -> Callable[..., Any]:
        op, attention = getattr(torch.ops.aten, generated.ATTENTION_BACKWARD).default, backward.attention
        return lambda q, k, v, mask, gradient, *kept: op(
            gradient, q, k, v, *kept, 0.0, attention.is_causal, attn_mask=mask, scale=attention.scale
        )


@register
class FusedForward(Kernel[AttentionForward]):
    name = FusedAttention.name
    operation = AttentionForward
    source = FusedAttention.source

    def takes(self, forward: AttentionForward) -> bool:
        return has_known_types(forward.attention)

    def bind(self, forward: AttentionForward) -> Callable[..., Any]:
        def outputs(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
            result = _empty(q.shape, forward.attention.order, q.dtype)
            return result, _empty(q.shape[:3], _TOKENS_FIRST[:3], torch.float32)

        reference = AtenForward(None).bind(forward)
        return NativeFunction(self.library, "attend", parameters_for(forward.attention), outputs, reference)


@register
class FusedBackward(Kernel[AttentionBackward]):
    name = FusedAttention.name
    operation = AttentionBackward
    source = Path(__file__).with_name("attention_backward.cpp")

    def takes(self, backward: AttentionBackward) -> bool:
        return has_known_types(backward.attention)

    def bind(self, backward: AttentionBackward) -> Callable[..., Any]:
        def outputs(*operands: Any) -> tuple[Tensor, ...]:
            return tuple(_empty(each.shape, _TOKENS_FIRST, each.dtype) for each in operands[:3])

        reference = AtenBackward(None).bind(backward)
        return NativeFunction(self.library, "differentiate", parameters_for(backward.attention), outputs, reference)


def _empty(sizes: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Tensor:
    return generated.empty_strided_cpu(tuple(sizes), tuple(dense_strides(sizes, order)), dtype)  # type: ignore[no-any-return]
