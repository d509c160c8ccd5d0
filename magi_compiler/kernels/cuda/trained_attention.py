"""The kernels for masked attention in training on a GPU: eager's, and ours, which skip what a boolean mask hides."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from magi_compiler import tensors
from magi_compiler._torch import attention_backends, cuda_launch
from magi_compiler.kernels.cuda.attention import (
    ROW_HEADER,
    STEP,
    ManyQueries,
    Tiles,
    constants_for,
    readable,
    scale_of,
    strides_if_plain,
    strides_of,
)
from magi_compiler.kernels.cuda.cubins import Build, Launcher, pointer
from magi_compiler.kernels.operations import GpuAttention, GpuAttentionBackward, GpuAttentionForward, dense_strides
from magi_compiler.kernels.registry import REFERENCE, Kernel, register

_TOKENS_FIRST = (0, 2, 1, 3)


def empty_gradient(like: Tensor) -> Tensor:
    """A tensor for the gradient of q, k or v, with the tokens before the heads, as a projection wants it."""
    return like.new_empty_strided(like.shape, dense_strides(like.shape, _TOKENS_FIRST))  # type: ignore[no-any-return]


def _in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if tensor.permute(*order).is_contiguous():
        return tensor.as_strided(tensor.shape, dense_strides(tensor.shape, order))
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, order)).copy_(tensor)  # type: ignore[no-any-return]


def _for_aten(operation: GpuAttention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """The operands as eager's kernel gets them. Efficient attention needs repeated heads, and a bias for each."""
    q, k, v = map(readable, (q, k, v))
    if operation.backend == attention_backends.CUDNN:
        return q, k, v, q.new_zeros(()).where(mask, operation.false_bias)
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    bias = tensors.attention_bias(mask, q.dtype) if mask.dtype is torch.bool else mask  # which then has aligned rows
    return q, k, v, bias.expand(*q.shape[:3], k.size(2))


@register
class GpuAtenForward(Kernel[GpuAttention]):
    name = REFERENCE
    operation: ClassVar[type[GpuAttention]] = GpuAttentionForward

    def takes(self, operation: GpuAttention) -> bool:
        return True

    def bind(self, operation: GpuAttention) -> Callable[..., Any]:
        def attend(*operands: Tensor) -> tuple[Tensor, Tensor]:
            q, k, v, bias = _for_aten(operation, *operands)
            out, logsumexp = attention_backends.forward(operation.backend, q, k, v, bias, operation.attention.scale)
            return _in_order(out, operation.attention.order), _in_order(logsumexp, range(3))

        return attend


@register
class GpuAtenBackward(GpuAtenForward):
    operation = GpuAttentionBackward

    def bind(self, operation: GpuAttention) -> Callable[..., Any]:
        def differentiate(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *kept: Tensor) -> tuple[Tensor, ...]:
            given, kept = _for_aten(operation, q, k, v, mask), (readable(kept[0]), *kept[1:])
            of_q, *shared = attention_backends.backward(operation.backend, given, kept, operation.attention.scale)
            if shared[0].size(1) != k.size(1):
                shared = [each.unflatten(1, (k.size(1), -1)).sum(2) for each in shared]
            return tuple(_in_order(each, _TOKENS_FIRST) for each in (of_q, *shared))

        return differentiate


@register
class SkippingForward(ManyQueries):
    """The kernel for prompts, which here also writes the logsumexp."""

    operation = GpuAttentionForward
    reference = GpuAtenForward
    has_logsumexp = True


@register
class SkippingBackward(ManyQueries):
    """Three launches: one packs the mask, and those of `jit/attention_backward.py` follow."""

    operation = GpuAttentionBackward

    @classmethod
    def variants(cls, operation: GpuAttention) -> Sequence[Tiles]:
        """A block has `rows` queries or keys, and steps through the others by `keys`."""
        is_narrow = max(operation.widths) <= 64
        if operation.capability == 90:
            return [Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3)] if is_narrow else [Tiles(128, 32, 8, 4)]
        return [Tiles(64, 32, 4 if is_narrow else 8, 2)]

    def bind(self, operation: GpuAttention) -> Callable[..., Any]:
        pack, reference = self.bind_packing(operation), GpuAtenBackward(None).bind(operation)
        by_queries = self._launcher(operation, "by_queries", ("out", "gradient"), ("packed", "are_odd"), ("of_q",))
        by_keys = self._launcher(operation, "by_keys", ("gradient",), ("packed",), ("of_k", "of_v"))
        rows, scale, (width, v_width) = self.variant.rows, scale_of(operation), operation.widths
        allocate, dtype = cuda_launch.wrapper_names()[cuda_launch.ALLOCATES], operation.attention.dtype

        def empty(batch: int, heads: int, tokens: int, width: int) -> Any:  # as by `empty_gradient`, but quicker
            return allocate((batch, heads, tokens, width), (tokens * heads * width, width, heads * width, 1), dtype)

        def differentiate(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *kept: Tensor) -> tuple[Tensor, ...]:
            (gradient, out, logsumexp), (batch, heads, queries, _), (_, kv_heads, keys, _) = kept, q.shape, k.shape
            strides = strides_if_plain(q, k, v, mask)
            if strides is None or heads != kv_heads * operation.group:  # the number of heads may be dynamic
                return reference(q, k, v, mask, *kept)  # type: ignore[no-any-return]
            gradient, blocks = readable(gradient), batch * heads * -(-queries // rows)
            packed, *of_packed, are_odd = pack(k, v, mask, strides, batch, kv_heads, keys)
            means = allocate((batch * heads * queries,), (1,), torch.float32)
            ranges = allocate((blocks * ROW_HEADER,), (1,), torch.int32)
            of_q = empty(batch, heads, queries, width)
            of_k, of_v = empty(batch, kv_heads, keys, width), empty(batch, kv_heads, keys, v_width)
            last = (*gradient.stride()[:3], *of_packed)
            given = (q, k, v, out, gradient, logsumexp, packed, are_odd, means, ranges, of_q, batch, heads, queries)
            by_queries(blocks, 1, 1, *given, keys, scale, *strides[:9], *out.stride()[:3], *last)
            for_keys = (q, k, v, gradient, logsumexp, packed, means, ranges, of_k, of_v, batch, kv_heads, queries)
            by_keys(batch * kv_heads * -(-keys // rows), 1, 1, *for_keys, keys, scale, *strides[:9], *last)
            return of_q, of_k, of_v

        return differentiate

    def _launcher(
        self, operation: GpuAttention, name: str, read: Sequence[str], of_mask: Sequence[str], results: Sequence[str]
    ) -> Launcher:
        """The launcher of a function that reads these tensors besides q, k and v, and these parts of the mask."""
        activations, tiles = pointer(operation.attention.dtype), self.variant
        types = {
            **dict.fromkeys(("q", "k", "v", *read), activations),
            "logsumexp": pointer(torch.float32),
            **dict.fromkeys(of_mask, pointer(torch.int32)),
            "means": pointer(torch.float32),
            "ranges": pointer(torch.int32),
            **dict.fromkeys(results, activations),
            **dict.fromkeys(("batches", "heads", "queries", "keys"), "i32"),
            "scale": "fp32",
            **strides_of("q", "k", "v", *read, multiple=STEP),
            **strides_of("packed"),
        }
        constants = {**constants_for(operation), "GROUP": operation.group, "ROWS": tiles.rows, "STEP": tiles.keys}
        return self.launcher(Build(f"attention_backward.{name}", types, constants, *tiles[2:]))
