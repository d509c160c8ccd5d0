"""The call site of attention in inference on a GPU."""

import functools
import json
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from magi_compiler._torch import attention_backends
from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import probe
from magi_compiler.kernels.cuda.attention import FEW_QUERIES, CudnnAttention
from magi_compiler.kernels.operations import GpuAttention, dense_strides
from magi_compiler.kernels.registry import CUBINS, REFERENCE
from magi_compiler.kernels.sites.attention import AttentionSite, operation_for, order_of, size_class
from magi_compiler.kernels.sites.base import Function, class_of

# cuDNN builds a plan for each new shape, in about 0.4 s. So if the tokens are dynamic, each call on a prompt is charged
# a share of that, as if 2,000 calls had its shape. In decoding, where each step has a new shape, it may not win at all.
_PLAN_SHARE = 6e10  # the multiply-adds that an H100 does in that time
_MOST_HANDICAP = 1.5


class GpuAttentionSite(AttentionSite):
    """One call of `scaled_dot_product_attention` on four dims. Its options end with whether the tokens are dynamic."""

    operation: ClassVar[type] = GpuAttention  # type: ignore[assignment]
    title = ""  # what the name of its problem starts with

    def _choose(self, classes: tuple[int, ...], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Function:
        attention, is_dynamic = operation_for(self.options, q, mask), json.loads(self.options)[3]
        backend = self.eagers_backend(q, k, v, mask, attention.is_causal)
        queries, widths = class_of(max(q.size(2), 1)), (k.size(3), v.size(3))
        false_bias, capability = attention_backends.false_bias(backend, q.dtype), self.libraries[CUBINS].capability
        group = q.size(1) // max(k.size(1), 1)
        operation = self.operation(attention, widths, queries, false_bias, capability, backend, group)
        kernels = registry.offered(operation, self.libraries)
        functions: dict[str, Function] = {name: kernel.bind(operation) for name, kernel in kernels.items()}
        if not (q.numel() and k.numel()):
            return functions[REFERENCE]
        problem, handicap = size_class(attention, [_classes_of(*x.shape) for x in (q, k, v)]), 1.0
        cudnn = REFERENCE if backend == attention_backends.CUDNN else CudnnAttention.name
        if is_dynamic and cudnn in kernels:
            work = math.prod(q.shape[:3]) * k.size(2) * sum(widths)
            problem, handicap = f"{problem}, with cuDNN's plans", min(1 + _PLAN_SHARE / work, _MOST_HANDICAP)
            if queries < FEW_QUERIES:  # only a match with ATen is left to check, and once will do for all sizes
                problem, handicap = f"decoding with {operation}", math.inf
        make_operands = functools.partial(self.probes, operation, q, k, v, mask)
        name = self.autotune_on_gpu(self.title + problem, kernels, functions, make_operands, {cudnn: handicap})
        return functions[REFERENCE] if name is None else self.remember(classes, functions[name])  # type: ignore[no-any-return]

    def eagers_backend(self, *call: Any) -> int:
        return attention_backends.backend_for(*call)

    def probes(self, operation: GpuAttention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Any]:
        """The operands to autotune on: random ones, and the real mask with a few rows changed."""
        mask = None if mask is None else _with_hidden_rows(mask, q)
        return [*(probe(x.shape, dense_strides(x.shape, order_of(x)), x.dtype, x.device) for x in (q, k, v)), mask]


def _with_hidden_rows(mask: Tensor, q: Tensor) -> Tensor:
    """A copy of the mask in which the first rows show no key. ATen's kernels differ in what such a row gives.

    A row that all of a prompt's queries share is repeated for each head. One for each query could take gigabytes.
    """
    _, heads, queries, _ = q.shape
    if queries < FEW_QUERIES:
        mask = mask.expand(-1, heads, queries, -1)
    elif heads > 2 and (mask.size(2) == 1 or mask.stride(2) == 0):
        mask = mask[:, :, :1].expand(-1, heads, -1, -1)
    else:
        mask = mask.expand(-1, -1, queries, -1)
    copy = mask.clone(memory_format=torch.contiguous_format)
    rows = copy.flatten(0, 2)
    if mask.dtype is torch.bool:
        rows[0].fill_(False)
    else:
        rows[0].fill_(torch.finfo(mask.dtype).min)
        rows[1:2].fill_(-math.inf)
    return copy


def _classes_of(batch: int, heads: int, tokens: int, width: int) -> list[int]:
    return [class_of(batch), heads, class_of(tokens), width]
