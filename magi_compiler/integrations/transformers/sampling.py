"""A quicker `multinomial` for the sampling of `generate()` on a CPU, with eager's tokens and random numbers.

For one sample, ATen divides each probability by exponential noise and takes the largest. It makes the noise from
uniform doubles, with a scalar logarithm for each token of the vocabulary. Here the same doubles get a vectorised one.
"""

import functools
import types
from typing import Any

import torch
from torch import Tensor


class QuickTorch:
    """Stands in for the module `torch` in the loop of `generate()`, whose probabilities come from a softmax."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def multinomial(self, probabilities: Tensor, num_samples: int) -> Tensor:
        is_plain = type(probabilities) is Tensor and probabilities.is_cpu and probabilities.dtype is torch.float32
        if is_plain and num_samples == 1 and probabilities.is_contiguous() and _matches(torch.multinomial):
            if probabilities.sum() > 0:  # ATen has an error for NaN
                return _one_sample(probabilities, None)
        return torch.multinomial(probabilities, num_samples)


def _one_sample(probabilities: Tensor, generator: torch.Generator | None) -> Tensor:
    uniform = torch.empty_like(probabilities, dtype=torch.float64).uniform_(generator=generator)
    noise = uniform.neg_().log1p_().float().neg_()
    return torch.div(probabilities, noise, out=noise).argmax(-1, keepdim=True)


@functools.cache
def _matches(multinomial: Any) -> bool:
    """Whether this is ATen's function, and this build of it gives the same samples and uses the same numbers."""
    if not isinstance(multinomial, types.BuiltinFunctionType):
        return False
    ours, atens = (torch.Generator().manual_seed(0) for _ in range(2))
    probabilities = torch.linspace(0, 1, 64 * 257, dtype=torch.float32, device="cpu").view(64, 257)
    is_same = torch.equal(_one_sample(probabilities, ours), multinomial(probabilities, 1, generator=atens))
    return is_same and torch.equal(ours.get_state(), atens.get_state())
