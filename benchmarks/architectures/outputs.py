"""Running a model once, and comparing what it gave with eager's result."""

import copy
import dataclasses
import random
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

TOLERANCE, BFLOAT16_TOLERANCE = 1e-3, 0.1  # of the largest magnitude in the tensor
_LEAST_NUDGE = 1e-6  # relative; about the error of a sum in float32


def tensors_in(value: Any, path: str = "output") -> dict[str, Tensor]:
    """By path. This reaches into KV caches and diffusers' distributions too."""
    if isinstance(value, Tensor):
        return {path: value}
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value) or type(value).__name__.endswith(("Cache", "Layer", "Distribution")):
        items = vars(value).items()
    else:
        return {}
    return {where: tensor for key, each in items for where, tensor in tensors_in(each, f"{path}.{key}").items()}


def seed_all() -> None:
    """Some models draw from NumPy or from Python in training, as wav2vec2 does for its masks."""
    for seed in (torch.manual_seed, numpy.random.seed, random.seed):
        seed(0)


def run(model: nn.Module, inputs: dict[str, Any]) -> dict[str, Tensor]:
    """The outputs, and in training the parameters' gradients and the buffers too."""
    seed_all()
    with torch.set_grad_enabled(model.training):
        found = tensors_in(model(**inputs))
    if model.training:
        model.zero_grad()
        sum(_loss(each) for each in found.values() if each.requires_grad).backward()
        gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        found |= tensors_in(gradients, "gradient") | tensors_in(dict(model.named_buffers()), "buffer")
    return found


def _loss(output: Tensor) -> Tensor:
    """The weights differ, since a plain sum has no gradient through a normalisation."""
    return (output.flatten() * torch.arange(output.numel()).cos()).sum()


def difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    """The first thing that differs by more than rounding, in words."""
    if odd := actual.keys() ^ expected.keys():
        return f"only {'eager' if min(odd) in expected else 'the compiled model'} gives {min(odd)}"
    # A gradient that is zero in exact arithmetic, as a key's bias has, holds only the rounding of the larger ones.
    largest_gradient = max((_magnitude(v) for path, v in expected.items() if path.startswith("gradient")), default=0)
    is_coarse = any(each.dtype is torch.bfloat16 for each in expected.values())
    for path, tensor in expected.items():
        scale = max(_magnitude(tensor), 0.1 * largest_gradient if path.startswith("gradient") else 0)
        allowed = (BFLOAT16_TOLERANCE if is_coarse else TOLERANCE) * scale if tensor.is_floating_point() else 0
        try:
            torch.testing.assert_close(actual[path], tensor, rtol=0, atol=allowed, equal_nan=True)
        except AssertionError as error:
            return f"{path}: {' '.join(str(error).split())}"
    return None


def nudged(model: nn.Module, seed: int) -> nn.Module:
    """A copy whose weights have moved by about a rounding error."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.is_floating_point():
            step = max(torch.finfo(weight.dtype).eps, _LEAST_NUDGE)
            weight.data.mul_(torch.empty(weight.shape).uniform_(1 - step, 1 + step, generator=generator))
    return model


def without_noise(
    actual: dict[str, Tensor], expected: dict[str, Tensor], others: list[dict[str, Tensor]]
) -> dict[str, Tensor]:
    """`actual`, with each element moved towards eager's by up to twice as far as eager's moves in the `others`.

    Those come from nudged models. Where rounding flips a ReLU, whole rows of a gradient change in eager too.
    """
    moved = dict(actual)
    for path, tensor in expected.items():
        values = [each.get(path) for each in (actual, *others)]
        if tensor.is_floating_point() and all(each is not None and each.shape == tensor.shape for each in values):
            error, *gaps = ((each - tensor).nan_to_num(0, 0, 0) for each in values)
            noise = 2 * torch.stack(gaps).abs().amax(0)
            moved[path] = (actual[path] - error.clamp(-noise, noise)).to(actual[path].dtype)
    return moved


def _magnitude(tensor: Tensor) -> float:
    """Masks hold huge numbers, which must not set the scale."""
    values = tensor.detach().flatten().abs() if tensor.is_floating_point() else torch.zeros(0)
    values = values[values < 1e30]
    return values.max().item() if len(values) else 0.0
