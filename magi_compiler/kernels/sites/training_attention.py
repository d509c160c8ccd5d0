"""The call sites of attention in a training piece. They take the arguments of ATen's flash attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch import generated
from magi_compiler._torch.state import dispatch_mode_count
from magi_compiler.kernels import registry
from magi_compiler.kernels.cpu.attention.trained_attention import AtenForward
from magi_compiler.kernels.operations import Attention, AttentionBackward, AttentionForward
from magi_compiler.kernels.sites.attention import measured_sizes, order_of, probes, size_class
from magi_compiler.kernels.sites.base import Function, Site


class _TrainingSite(Site):
    def _function(self, operands: Sequence[Any], is_causal: bool, scale: float | None) -> Function:
        q, k, _, mask = operands
        mask_dtype = None if mask is None else mask.dtype
        geometry = (q.shape, q.stride(), k.shape, q.dtype, mask_dtype, is_causal, scale)
        if (known := self.by_geometry.get(geometry)) is None:
            order = order_of(torch.empty_like(q, device="meta"))
            operation = self.operation(Attention(q.dtype, mask_dtype, order, is_causal, scale))
            known = self.remember(geometry, self._choose(operation, *operands))
        return known  # type: ignore[no-any-return]

    def _choose(self, operation: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Function:
        attention, sizes = operation.attention, measured_sizes(q, k, v)
        is_backward = isinstance(operation, AttentionBackward)

        def operands() -> list[Any]:
            given = probes(attention, sizes, mask)
            kept = AtenForward(None).bind(AttentionForward(attention))(*given) if is_backward else ()
            return [*given, *given[:1] * is_backward, *kept]

        kernels = registry.offered(operation, self.libraries)
        functions: dict[str, Function] = {name: kernel.bind(operation) for name, kernel in kernels.items()}
        problem = f"{'backward' if is_backward else 'forward'} of {size_class(attention, sizes)}, by {attention.order}"
        return functions[self.autotune(problem, functions, operands)]


class AttentionForwardSite(_TrainingSite):
    operation = AttentionForward

    def run(  # type: ignore[override]
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Any:
        if dropout_p or dispatch_mode_count() or not _are_plain(q, k, v):
            op = getattr(torch.ops.aten, generated.ATTENTION_FORWARD)
            return op(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
        operands = (q, k, v, attn_mask)
        return self._function(operands, is_causal, scale)(*operands)


class AttentionBackwardSite(_TrainingSite):
    operation = AttentionBackward

    def run(  # type: ignore[override]
        self,
        gradient: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: Tensor,
        logsumexp: Tensor,
        dropout_p: float,
        is_causal: bool,
        *,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Any:
        if dropout_p or dispatch_mode_count() or not _are_plain(q, k, v):
            op = getattr(torch.ops.aten, generated.ATTENTION_BACKWARD)
            return op(gradient, q, k, v, result, logsumexp, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
        operands = (q, k, v, attn_mask)
        return self._function(operands, is_causal, scale)(*operands, gradient, result, logsumexp)


def _are_plain(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `scaled_dot_product_attention` would give such operands to ATen's flash attention."""
    agree = q.dim() == k.dim() == 4 and k.shape == v.shape and q.dtype == k.dtype == v.dtype
    return agree and all(each.numel() and each.stride(3) == 1 for each in (q, k, v))
