"""The call sites of attention in a training piece. They replace ATen's flash attention and its backward."""

import json
from typing import Any, ClassVar

import torch
from torch import Tensor

from magi_compiler._torch.state import dispatch_mode_count
from magi_compiler.kernels import registry
from magi_compiler.kernels.cpu.attention.trained_attention import AtenForward
from magi_compiler.kernels.operations import Attention, AttentionBackward, AttentionForward
from magi_compiler.kernels.registry import REFERENCE
from magi_compiler.kernels.sites.attention import measured_sizes, order_of, probes, size_class
from magi_compiler.kernels.sites.base import Function, Site


class AttentionForwardSite(Site):
    """Takes the operands of `AttentionForward`. The options are a JSON list of `is_causal` and the scale."""

    operation: ClassVar[type] = AttentionForward
    yields_to_modes = True

    def run(self, *operands: Any) -> Any:
        if dispatch_mode_count():
            return self._functions(*operands[:4])[1][REFERENCE](*operands)
        return super().run(*operands)

    def function_for(self, *operands: Any) -> Function:
        q, k, *_ = operands
        geometry = (q.shape, q.stride(), k.shape)
        return self.by_geometry.get(geometry) or self.remember(geometry, self._choose(*operands[:4]))  # type: ignore[no-any-return]

    def _functions(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Attention, dict[str, Function]]:
        order = order_of(torch.empty_like(q, device="meta"))
        is_causal, scale = json.loads(self.options)
        attention = Attention(q.dtype, None if mask is None else mask.dtype, order, is_causal, scale, q.device.type)
        operation = self.operation(attention)
        kernels = registry.offered(operation, self.libraries)
        return attention, {name: kernel.bind(operation) for name, kernel in kernels.items()}

    def _choose(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Function:
        attention, functions = self._functions(q, k, v, mask)
        if not _are_plain(q, k, v):
            return functions[REFERENCE]
        sizes, is_backward = measured_sizes(q, k, v), self.operation is AttentionBackward

        def operands() -> list[Any]:
            given = probes(attention, sizes, mask)
            kept = AtenForward(None).bind(AttentionForward(attention))(*given) if is_backward else ()
            return [*given, given[0], *kept] if is_backward else list(given)

        problem = f"{'backward' if is_backward else 'forward'} of {size_class(attention, sizes)}, by {attention.order}"
        return functions[self.autotune(problem, functions, operands)]


class AttentionBackwardSite(AttentionForwardSite):
    """The same site for the operands of `AttentionBackward`."""

    operation = AttentionBackward


def _are_plain(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `scaled_dot_product_attention` would give such operands to ATen's flash attention."""
    agree = q.dim() == k.dim() == 4 and k.shape == v.shape and q.dtype == k.dtype == v.dtype
    return agree and all(each.numel() and each.stride(3) == 1 for each in (q, k, v))
