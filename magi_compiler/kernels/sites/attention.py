"""The call sites of attention in inference."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import probe
from magi_compiler.kernels.operations import Attention, dense_strides
from magi_compiler.kernels.registry import REFERENCE
from magi_compiler.kernels.sites.base import Function, Site, class_of

# Beyond these, every kernel repeats the same blocks, so autotuning on more would only take longer.
_MEASURED_BATCH, _MEASURED_QUERIES, _MEASURED_KEYS = 2, 256, 512

OPERANDS = ("query", "key", "value", "attn_mask")


def named(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `scaled_dot_product_attention`, by their names."""
    return {**dict(zip((*OPERANDS, "dropout_p", "is_causal"), args, strict=False)), **kwargs}


def has_plain_options(given: Mapping[str, Any]) -> bool:
    """Whether the options are constants that a site supports: no dropout, and no mask along with `is_causal`."""
    dropout, is_causal = given.get("dropout_p", 0), given.get("is_causal", False)
    return (
        isinstance(dropout, int | float)
        and dropout == 0
        and (is_causal is False or (is_causal is True and given.get("attn_mask") is None))
        and isinstance(given.get("scale"), int | float | None)
    )


def options_for(order: Sequence[int], is_causal: bool, scale: float | None, *more: Any) -> str:
    """A site's options string, which starts with the fields of `Attention` that the operands do not show."""
    return json.dumps([order, is_causal, scale, *more])


def order_of(q: Tensor) -> tuple[int, ...]:
    """The order of the dims of a result of ATen's flash attention, which is laid out like q."""
    sizes, strides = q.shape, q.stride()
    return *sorted(range(3), key=lambda dim: (-strides[dim], sizes[dim] == 1)), 3


def operation_for(options: str, q: Tensor, mask: Tensor | None) -> Attention:
    order, is_causal, scale, *_ = json.loads(options)
    return Attention(q.dtype, None if mask is None else mask.dtype, tuple(order), is_causal, scale)


class AttentionSite(Site):
    """One call of `scaled_dot_product_attention`. It autotunes for each size class of batches, queries and keys."""

    schema = "(Tensor q, Tensor k, Tensor v, Tensor? mask, str options) -> Tensor"
    operation = Attention

    @staticmethod
    def meta(*arguments: Any) -> Tensor:
        q, _, v, mask, options = arguments
        return q.new_empty_strided(*operation_for(options, q, mask).layout(q, v))  # type: ignore[no-any-return]

    def function_for(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Function:  # type: ignore[override]
        classes = (q.numel().bit_length(), q.shape[-2].bit_length(), k.shape[-2].bit_length())
        return self.by_geometry.get(classes) or self._choose(classes, q, k, v, mask)

    def _choose(self, classes: tuple[int, ...], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Function:
        attention = operation_for(self.options, q, mask)
        kernels = registry.offered(attention, self.libraries)
        functions: dict[str, Function] = {name: kernel.bind(attention) for name, kernel in kernels.items()}
        if not (q.numel() and k.numel() and v.numel()):
            return self.remember(classes, functions[REFERENCE])  # type: ignore[no-any-return]
        sizes = measured_sizes(q, k, v)
        name = self.autotune(
            size_class(attention, sizes), functions, lambda: probes(attention, sizes, mask), is_decoding=q.size(-2) == 1
        )
        return self.remember(classes, functions[name])  # type: ignore[no-any-return]


def measured_sizes(q: Tensor, k: Tensor, v: Tensor) -> list[list[int]]:
    """The sizes of q, k and v to autotune on: tokens rounded down to a power of two, and batch and tokens capped."""

    def sizes(tensor: Tensor, most_tokens: int) -> list[int]:
        *outer, tokens, width = tensor.shape
        if len(outer) == 2:
            outer[0] = min(outer[0], _MEASURED_BATCH)
        return [*outer, min(class_of(tokens), most_tokens), width]

    return [sizes(q, _MEASURED_QUERIES), sizes(k, _MEASURED_KEYS), sizes(v, _MEASURED_KEYS)]


def size_class(attention: Attention, sizes: Sequence[Sequence[int]]) -> str:
    masked = "causal" if attention.is_causal else f"{attention.mask_dtype or 'no'} mask"
    return f"attention from {' and '.join(str(tuple(each)) for each in sizes)}, {attention.dtype}, {masked}"


def probes(attention: Attention, sizes: Sequence[Sequence[int]], mask: Tensor | None) -> list[Tensor | None]:
    """The operands to autotune on. The mask is a corner of the real one, so that it hides what the model's does."""
    q, k, v = (probe(each, dense_strides(each, attention.order), attention.dtype) for each in sizes)
    if mask is not None:
        mask = mask[tuple(map(slice, [*q.shape[:-1], k.size(-2)][-mask.dim() :]))]
    return [q, k, v, mask]
