"""The kernels for attention: eager's, and our own, which reads the keys and values once for each group of heads."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from magi_compiler._torch.generated import empty_strided_cpu
from magi_compiler._torch.state import ATTENTION
from magi_compiler.kernels import constants
from magi_compiler.kernels.native import NativeFunction, dtype_name
from magi_compiler.kernels.operations import Attention, dense_strides
from magi_compiler.kernels.registry import REFERENCE, Kernel, register

_ELEMENT_TYPES = constants.enum("ElementType")


@register
class AtenAttention(Kernel[Attention]):
    name = REFERENCE
    operation = Attention

    def takes(self, attention: Attention) -> bool:
        return True

    def bind(self, attention: Attention) -> Callable[..., Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            is_grouped = q.dim() > 2 and not q.size(-3) == k.size(-3) == v.size(-3)
            result: Tensor = ATTENTION(
                q, k, v, mask, is_causal=attention.is_causal, scale=attention.scale, enable_gqa=is_grouped
            )
            return laid_out(result, attention)

        return attend


def laid_out(result: Tensor, attention: Attention) -> Tensor:
    """One of ATen's results in the order that the operation asks for, after a copy if it has another."""
    strides = dense_strides(result.shape, attention.order)
    return result if list(result.stride()) == strides else result.new_empty_strided(result.shape, strides).copy_(result)


@register
class FusedAttention(Kernel[Attention]):
    name = "fused"
    operation = Attention
    source = Path(__file__).with_name("attention.cpp")

    def takes(self, attention: Attention) -> bool:
        return has_known_types(attention)

    def bind(self, attention: Attention) -> Callable[..., Tensor]:
        def result(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            return empty_strided_cpu(*map(tuple, attention.layout(q, v)), attention.dtype)  # type: ignore[no-any-return]

        reference = AtenAttention(None).bind(attention)
        return NativeFunction(self.library, "attend", parameters_for(attention), result, reference)


def has_known_types(attention: Attention) -> bool:
    floats = (torch.float32, torch.bfloat16)
    return attention.dtype in floats and attention.mask_dtype in (None, torch.bool, *floats)


def parameters_for(attention: Attention) -> list[int | float]:
    """The native kernel's parameters, in the order in which `Attention` in attention_operands.h reads them."""
    types = (_ELEMENT_TYPES[dtype_name(each)] for each in (attention.dtype, attention.mask_dtype or torch.bool))
    return [*types, attention.is_causal, attention.scale is not None, float(attention.scale or 0)]
