"""Finding, on each call, the tokens of a batch that no result depends on. `passes/padded_rows.py` inserts the call."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

LARGEST = 2.0**16  # a number that is smaller is taken not to overflow on its way through the layers
_HIDING_BIAS = -(2.0**100)  # no score makes up for this, whereas one could for a bias such as -10000


def find_dead_rows(masks: Sequence[Tensor], read: Sequence[Tensor | int], operands: Sequence[Tensor]) -> Tensor:
    """Flags of shape (batch, tokens, 1) for the tokens that no attention mask shows and that are not read.

    Args:
        masks: as `scaled_dot_product_attention` takes them, on four dims.
        read: for each reader of the result, a token's index, or a factor that is zero for the tokens that it ignores.
        operands: what enters the layers. If any of it is NaN, infinite or huge, no token is dead.
    """
    live = functools.reduce(torch.logical_or, map(_shown_keys, masks))
    places = torch.arange(live.size(1), device=live.device)
    for each in read:
        live = live | ((each != 0).any(2) if isinstance(each, Tensor) else places == each % live.size(1))
    dead = (~live & live.any(1, keepdim=True)).unsqueeze(2)  # NaN in a weight needs a live token to show in each text
    for each in operands:
        dead = dead & (each.abs().amax() < LARGEST)
    return dead


def _shown_keys(mask: Tensor) -> Tensor:
    """Whether any query of any head sees each key.

    A query with equal biases sees all, however low they are. So does one whose softmax is NaN, which then spreads.
    """
    if mask.is_floating_point():
        highest = mask.amax(-1, keepdim=True)
        mask = (mask - highest >= _HIDING_BIAS) | ~highest.isfinite()
    return mask[(None,) * (4 - mask.dim())].any(2).any(1)
