"""Keeping a gradient `None` through a compiled piece, as it stays through eager's ops.

A custom backward may return `None` for a value. AOTAutograd's backward takes zeros in its place, so the weights
upstream of it would get a gradient of zeros, and an optimizer would then decay them. Eager gives such zeros only to an
`autograd.Function`, of which a reentrant checkpoint is one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

ZEROS = -1  # in `Flow.feeds`, it marks an input that gets zeros from an `autograd.Function`, and so never None


class Flow(NamedTuple):
    """Which outputs of a compiled subgraph send gradients to each of its inputs. Outputs are given by position."""

    differentiable: list[int]
    feeds: list[list[int]]  # for each input that autograd sees, the differentiable outputs that depend on it


def without_unreached(flow: Flow, of_inputs: Sequence[Any], of_outputs: Sequence[Any]) -> Sequence[Any]:
    """Return the inputs' gradients, with None for each input whose dependent outputs all have a gradient of None."""
    absent = {position for position in flow.differentiable if of_outputs[position] is None}
    if not absent:
        return of_inputs
    return tuple(None if absent.issuperset(fed) else each for each, fed in zip(of_inputs, flow.feeds, strict=True))
