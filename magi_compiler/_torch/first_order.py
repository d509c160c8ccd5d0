"""Gradients that were computed without a history, and that raise an error if they are differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from magi_compiler.errors import BackwardError


class FirstOrderOnly(torch.autograd.Function):
    """Runs a backward under `create_graph=True`, and refuses with `message` to be differentiated.

    It takes all that the gradients depend on, since `torch.autograd.grad` skips a node that leads to none of its
    targets, and would then give a wrong answer rather than this error.
    """

    @staticmethod
    def forward(ctx: Any, backward: Callable[[], Sequence[Any]], message: str, *sources: Any) -> tuple[Any, ...]:
        ctx.message = message
        return tuple(None if each is None else each.detach() for each in backward())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise BackwardError(ctx.message)


def of_traced_backward(gradient: torch.Tensor, creates_graph: bool, *sources: Any) -> Any:
    """Wrap a gradient from an `autograd.Function` backward traced with autograd off, so a double backward raises."""
    if not creates_graph:
        return gradient
    message = (
        "A double backward cannot go through a compiled autograd.Function whose backward switches the grad mode or "
        "applies another Function. Call it from a function under torch.compiler.disable."
    )
    return FirstOrderOnly.apply(lambda: [gradient], message, *sources)[0]
