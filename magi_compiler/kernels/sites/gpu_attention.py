"""The call site of attention in inference on a GPU."""

import json
import math

from torch import Tensor

from magi_compiler._torch import attention_backends
from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import probe
from magi_compiler.kernels.cuda.attention import FEW_QUERIES
from magi_compiler.kernels.operations import GpuAttention, dense_strides
from magi_compiler.kernels.registry import CUBINS, REFERENCE
from magi_compiler.kernels.sites.attention import AttentionSite, operation_for, size_class
from magi_compiler.kernels.sites.base import Function, class_of

# cuDNN builds a plan for each new shape, which takes as long as thousands of calls. So if the tokens are dynamic, its
# time counts this many times over for a prompt. In decoding, where each step has a new shape, it may not win at all.
_PLAN_HANDICAP = 1.5


class GpuAttentionSite(AttentionSite):
    """One call of `scaled_dot_product_attention` on four dims. Its options also say whether the tokens are dynamic."""

    operation = GpuAttention  # type: ignore[assignment]

    def function_for(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Function:  # type: ignore[override]
        classes = (q.numel().bit_length(), q.size(2).bit_length(), k.size(2).bit_length())
        if (function := self.by_geometry.get(classes)) is None:
            functions, name = self._candidates_and_choice(q, k, v, mask)
            function = functions[REFERENCE] if name is None else self.remember(classes, functions[name])
        return function  # type: ignore[no-any-return]

    def _candidates_and_choice(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[dict[str, Function], str | None]:
        attention, is_dynamic = operation_for(self.options, q, mask), json.loads(self.options)[3]
        backend = attention_backends.backend_for(q, k, v, mask, attention.is_causal)
        queries, widths = class_of(max(q.size(2), 1)), (k.size(3), v.size(3))
        false_bias, capability = attention_backends.false_bias(backend), self.libraries[CUBINS].capability
        operation = GpuAttention(attention, widths, queries, false_bias, capability)
        kernels = registry.offered(operation, self.libraries)
        functions = {name: kernel.bind(operation) for name, kernel in kernels.items()}
        if not (q.numel() and k.numel()):
            return functions, REFERENCE
        sizes = [
            [class_of(batch), heads, class_of(tokens), width]
            for batch, heads, tokens, width in map(Tensor.size, (q, k, v))
        ]
        problem, handicaps = size_class(attention, sizes), {}
        if is_dynamic and backend == attention_backends.CUDNN:
            problem += ", with cuDNN's plans"
            handicaps[REFERENCE] = math.inf if queries < FEW_QUERIES else _PLAN_HANDICAP

        def make_operands() -> list[Tensor | None]:
            return [*(probe(x.shape, dense_strides(x.shape, range(4)), x.dtype, x.device) for x in (q, k, v)), mask]

        return functions, self.autotune_on_gpu(problem, kernels, functions, make_operands, handicaps)
