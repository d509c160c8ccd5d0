"""Keeping a gradient `None` through a compiled piece, as it stays through eager's ops.

A custom backward may return `None` for a value. AOTAutograd's backward takes zeros in its place, so the weights
upstream of it would get a gradient of zeros, and an optimizer would then decay them. Eager gives such zeros only to an
`autograd.Function`, of which a reentrant checkpoint is one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

ZEROS = -1  # among the outputs that an input leads to, this stands for an `autograd.Function`, and is never absent


class Flow(NamedTuple):
    """Which of a piece's inputs get their gradients from which of its outputs. Outputs are given by position."""

    differentiable: list[int]
    feeds: list[list[int]]  # for each input that autograd sees, those among them that it leads to


def without_unreached(flow: Flow, of_inputs: Sequence[Any], of_outputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs' gradients, with None for each that leads only to outputs that have none."""
    absent = {position for position in flow.differentiable if of_outputs[position] is None}
    if not absent:
        return of_inputs
    return tuple(None if absent.issuperset(fed) else each for each, fed in zip(of_inputs, flow.feeds, strict=True))
