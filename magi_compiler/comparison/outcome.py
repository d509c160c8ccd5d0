"""The outcome of one run: its outputs, writes, gradients and random number generators."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from magi_compiler._torch.dispatch_modes import no_dispatch_modes
from magi_compiler._torch.history import edges_behind, edges_of

Convert = Callable[[torch.Tensor], torch.Tensor]  # makes a run's copy of a floating-point operand

_PATTERN_LENGTH = 65521  # a prime, so that the pattern does not line up with a tensor's rows


@dataclass
class Outcome:
    """The results and side effects of one run, eager or compiled. Each dict holds tensors and plain values by path."""

    outputs: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # arguments, weights, buffers and variables, after the call
    gradients: dict[str, Any] = field(default_factory=dict)
    generators: dict[str, torch.Tensor] = field(default_factory=dict)  # the state of each, after the call
    used_gpu_generator: bool = False  # if so, a run in float64 may get other random numbers from the same state


def gradients(results: list[torch.Tensor], leaves: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Run backward with a fixed random cotangent on each result, and return the leaves' gradients by name.

    Cotangents of ones would not do, since they give zero gradients through a softmax.
    """
    if not results or not torch.is_grad_enabled():
        return {}
    with contextlib.ExitStack() as stack:
        # The graph may reach a leaf that was not copied, such as a library's global.
        for leaf in {*leaves.values(), *_leaves_behind(results)}:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        for device in {each.device.type for each in results} & {"cpu", "cuda"}:
            stack.enter_context(torch.autocast(device, enabled=False))  # as in a training loop
        torch.autograd.backward(results, [_cotangent(each, seed) for seed, each in enumerate(results)])
        return {f"the gradient of {path}": leaf.grad for path, leaf in leaves.items()}


def _cotangent(result: torch.Tensor, seed: int) -> torch.Tensor:
    if type(result) is not torch.Tensor or result.is_nested or result.layout is not torch.strided:
        return torch.ones_like(result)
    return random_integers(1, 17, result, seed).div_(8)  # eighths are exact in every dtype


def random_integers(low: int, high: int, like: torch.Tensor, seed: int) -> torch.Tensor:
    """Make seeded random integers with the shape, dtype and device of `like`, without using a global generator."""
    count = like.numel()
    with no_dispatch_modes():
        generator = torch.Generator("cpu").manual_seed(seed)
        pattern = torch.randint(low, high, (min(count, _PATTERN_LENGTH),), generator=generator, device="cpu")
        return pattern.to(like).repeat(-(-count // _PATTERN_LENGTH))[:count].view(like.shape)


def _leaves_behind(results: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    variables = (getattr(node, "variable", None) for node, _ in edges_behind(edges_of(results), (), set()))
    return filter(torch.is_tensor, variables)
