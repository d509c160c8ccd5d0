"""The call sites of masked attention in training on a GPU. Their options end with eager's kernel."""

import json
from typing import Any, ClassVar

import torch
from torch import Tensor

from magi_compiler.kernels.autotune import probe
from magi_compiler.kernels.cuda.attention import FEW_QUERIES
from magi_compiler.kernels.cuda.trained_attention import GpuAtenForward, empty_gradient
from magi_compiler.kernels.operations import GpuAttention, GpuAttentionBackward, GpuAttentionForward
from magi_compiler.kernels.sites.gpu_attention import GpuAttentionSite

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor mask"


class ForwardSite(GpuAttentionSite):
    schema = f"({_OPERANDS}, str options) -> (Tensor, Tensor)"
    operation: ClassVar[type[GpuAttention]] = GpuAttentionForward
    title = "forward of "

    @staticmethod
    def meta(*arguments: Any) -> Any:
        result = GpuAttentionSite.meta(*arguments)
        return result, result.new_empty(result.shape[:3], dtype=torch.float32)

    def eagers_backend(self, *call: Any) -> int:
        """The kernel that the trace saw. Torch would choose another for grouped heads that need no gradients."""
        return json.loads(self.options)[-1]  # type: ignore[no-any-return]


class BackwardSite(ForwardSite):
    schema = f"({_OPERANDS}, Tensor gradient, Tensor result, Tensor logsumexp, str options) -> (Tensor, Tensor, Tensor)"
    operation = GpuAttentionBackward
    title = "backward of "

    @staticmethod
    def meta(*arguments: Any) -> Any:
        return tuple(map(empty_gradient, arguments[:3]))

    def run(self, *operands: Any) -> Any:
        return self.function_for(*operands[:4])(*operands)

    def probes(self, operation: GpuAttention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Any]:
        operands = super().probes(operation, q, k, v, mask)
        result, logsumexp = GpuAtenForward(None).bind(operation)(*operands)
        return [*operands, probe(result.shape, result.stride(), result.dtype, result.device), result, logsumexp]


class SparseBackwardSite(BackwardSite):
    """A backward in which few queries have a gradient other than zeros, and which is autotuned for that."""

    title = "sparse backward of "

    def probes(self, operation: GpuAttention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Any]:
        *operands, gradient, result, logsumexp = super().probes(operation, q, k, v, mask)
        gradient[:, :, FEW_QUERIES:] = 0
        return [*operands, gradient, result, logsumexp]
