"""Copying outputs into eager's layout, for a piece that differs from eager in nothing but their strides.

Tracing mispredicts some layouts, such as a convolution's at batch 1. A copy costs far less than running op by op.
"""

from collections.abc import Sequence
from typing import Any

import torch

from magi_compiler.runtime.functions import PieceFunction

# The position of an output, and its dims from the outermost in memory to the innermost. That holds for any sizes.
Orders = Sequence[tuple[int, Sequence[int]]]


def reordered(function: PieceFunction, orders: Orders, args: list[Any]) -> Sequence[Any]:
    """Call the function, and copy each output listed in `orders` unless it is already dense in that dim order."""
    outputs = list(function(args))
    for at, order in orders:
        if not (output := outputs[at]).permute(order).is_contiguous():
            with torch.set_grad_enabled(output.requires_grad):
                copy = torch.empty_permuted(output.shape, list(order), dtype=output.dtype, device=output.device)
                outputs[at] = copy.copy_(output)
    return outputs
