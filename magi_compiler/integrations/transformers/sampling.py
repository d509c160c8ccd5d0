"""Quicker ways for `generate()` to choose each token on a CPU, with eager's tokens and random numbers.

For one sample, ATen divides each probability by exponential noise and takes the largest. It makes the noise from
uniform doubles, with a scalar logarithm for each token of the vocabulary. Here the same doubles get a vectorised one.
ATen's `argmax` is scalar too, and NumPy's is not. Both give the first NaN, or else the first of the largest values.
"""

import functools
import types
from typing import Any

import numpy
import numpy.typing
import torch
from torch import Tensor

Array = numpy.typing.NDArray[Any]


def argmax(scores: Tensor) -> Array:
    """Return the index of the highest score in each row, as a NumPy array."""
    if isinstance(torch.argmax, types.BuiltinFunctionType) and _is_plain(scores):
        return _argmax(scores)
    return torch.argmax(scores, dim=-1).numpy()


def sampled(scores: Tensor) -> Array:
    """Sample one token for each row from the softmax of its scores, as `torch.multinomial` would."""
    probabilities = torch.nn.functional.softmax(scores, dim=-1)
    if _is_plain(probabilities) and _matches(torch.multinomial) and probabilities.sum() > 0:  # ATen has NaN's error
        return _one_sample(probabilities, None)
    return torch.multinomial(probabilities, num_samples=1).squeeze(1).numpy()


def _is_plain(scores: Tensor) -> bool:
    is_float = type(scores) is Tensor and scores.is_cpu and scores.dtype is torch.float32
    return is_float and scores.dim() == 2 and scores.is_contiguous() and not (scores.requires_grad or scores.is_neg())


def _argmax(scores: Tensor) -> Array:
    return numpy.from_dlpack(scores).argmax(-1)  # type: ignore[no-any-return]  # `numpy()` would forbid resizing the scores


def _one_sample(probabilities: Tensor, generator: torch.Generator | None) -> Array:
    uniform = torch.empty_like(probabilities, dtype=torch.float64).uniform_(generator=generator)
    noise = uniform.neg_().log1p_().float().neg_()
    return _argmax(torch.div(probabilities, noise, out=noise))


@functools.cache
def _matches(multinomial: Any) -> bool:
    """Whether `multinomial` is torch's own, and `_one_sample` reproduces its samples and its generator's state."""
    if not isinstance(multinomial, types.BuiltinFunctionType):
        return False
    ours, atens = (torch.Generator().manual_seed(0) for _ in range(2))
    probabilities = torch.linspace(0, 1, 64 * 257, dtype=torch.float32, device="cpu").view(64, 257)
    is_same = numpy.array_equal(_one_sample(probabilities, ours), multinomial(probabilities, 1, generator=atens)[:, 0])
    return is_same and torch.equal(ours.get_state(), atens.get_state())
