"""Keeping a gradient `None` through a compiled piece, as it stays through eager's ops.

A custom backward may return `None` for a value. AOTAutograd's backward takes zeros in its place, so the weights before
it would get a gradient of zeros, and an optimizer would then decay them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Flow(NamedTuple):
    """Which of a piece's inputs get their gradients from which of its outputs. Outputs are given by position."""

    differentiable: list[int]
    feeds: list[list[int]]  # for each input that autograd sees, those among them that it leads to


def keeping_none(function: Callable[..., Sequence[Any]], flow: Flow) -> Callable[..., Sequence[Any]]:
    """For a piece that AOTAutograd's own function runs."""
    hook, first = functools.partial(without_unreached, flow), flow.differentiable[0]

    def call(*inputs: Any) -> Sequence[Any]:
        outputs = function(*inputs)
        if (step := outputs[first].grad_fn) is not None:
            step.register_hook(hook)
        return outputs

    return call


def without_unreached(flow: Flow, of_inputs: Sequence[Any], of_outputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """The inputs' gradients, with None for each that leads only to outputs that have none. None if none changes."""
    absent = {position for position in flow.differentiable if of_outputs[position] is None}
    if not absent:
        return None
    return tuple(None if absent.issuperset(fed) else each for each, fed in zip(of_inputs, flow.feeds, strict=True))
