"""Eager's answer for a workload, which every system's output is checked against, and the work that it takes."""

import copy
from typing import Any

import torch
from decoding import NEW_TOKENS, Decoding
from torch import Tensor

from magi_compiler.demo.run import relative_error
from magi_compiler.demo.workloads import Workload


class WrongAnswer(Exception):
    pass


def _checked(error: float, allowed: float) -> float:
    if not error <= allowed:
        raise WrongAnswer(f"The output is off by {error:.1e}, and {allowed:.1e} is allowed.")
    return error


def _in_float64(workload: Workload) -> Workload:
    return copy.deepcopy(workload).to(next(iter(workload.inputs.values())).device.type, torch.float64)


def _attention_flops(query: Any, key: Any, value: Any, dropout: float = 0, causal: bool = False, **_: Any) -> int:
    batch, heads, queries, width = query
    return 2 * batch * heads * queries * key[2] * (width + value[3]) // (2 if causal else 1)


def _expert_flops(rows: Any, weights: Any, *_: Any, **__: Any) -> int:
    """Each row is multiplied by the matrix of one expert."""
    return 2 * rows[0] * rows[1] * weights[-1]


class OutputReference:
    """Low precision is judged by float64, beside eager's own error.

    `flops` counts matrix products, attention and direct convolutions, with two for each multiply-add.
    """

    def __init__(self, workload: Workload) -> None:
        from torch.utils.flop_counter import FlopCounterMode  # it imports Triton, which a timed start must pay for

        uncounted = {
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
            torch.ops.aten._grouped_mm: _expert_flops,
        }
        with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
            eager = workload.run()
        self.flops = counter.get_total_flops()
        self.expected, self.allowed = eager, 1e-4
        if eager.dtype != torch.float32:
            self.expected = _in_float64(workload).run()
            self.allowed = 2 * relative_error(eager, self.expected)

    def check(self, output: Tensor) -> float:
        return _checked(relative_error(output, self.expected), self.allowed)


class TokenReference:
    """In float32 the tokens must be eager's.

    In low precision, rounding decides between close logits, and the texts then part. So each token must be nearly
    float64's best after the tokens before it. The margin is twice eager's own error in a logit.
    """

    def __init__(self, workload: Decoding, expected: Tensor) -> None:
        self.expected = expected
        self.exact = None if workload.model.dtype == torch.float32 else _in_float64(workload).model
        if self.exact is not None:
            errors = workload.model(self.expected).logits - self.exact(self.expected).logits
            self.allowed = 2 * float(errors.abs().max())

    def check(self, tokens: Tensor) -> float:
        if tokens.shape != self.expected.shape or (self.exact is None and not torch.equal(tokens, self.expected)):
            raise WrongAnswer("The tokens are not eager's.")
        if self.exact is None:
            return 0.0
        logits = self.exact(tokens).logits[0, -NEW_TOKENS - 1 : -1]
        logits[:, self.exact.generation_config.eos_token_id] = -torch.inf  # as `min_new_tokens` does
        shortfall = logits.amax(1) - logits.gather(1, tokens[0, -NEW_TOKENS:, None])[:, 0]
        return _checked(float(shortfall.max()), self.allowed)


def reference_for(workload: Workload) -> OutputReference | TokenReference:
    return TokenReference(workload, workload.run()) if isinstance(workload, Decoding) else OutputReference(workload)
