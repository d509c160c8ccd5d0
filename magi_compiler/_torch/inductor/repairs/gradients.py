"""Cheaper decompositions for the gradients of cross-entropy and GELU."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.weak import WeakTensorKeyDictionary

from magi_compiler._torch.inductor.repairs.overrides import decomposed
from magi_compiler._torch.patches import SPEED, Patches, repair

aten = torch.ops.aten

_MEAN = 1  # ATen's code for that reduction


@repair(SPEED, "test_the_backward_of_cross_entropy_sums_no_row")
def one_hot_gradients() -> Patches:
    """Make one pass over the logits in the backward of cross-entropy.

    The gradient of `nll_loss` has one nonzero in each row, and the backward of `log_softmax` needs each row's sum.
    Inductor would add up the whole row. Here the first decomposition hands the nonzero values to the second.
    """
    row_sums = WeakTensorKeyDictionary()  # for each gradient of `nll_loss`, with the trace in which they are known

    def nll_loss(
        gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Any, total: Tensor
    ) -> Any:
        if x.dim() < 2:
            return NotImplemented
        is_counted = target != ignored
        values = -(gradient / total if reduction == _MEAN else gradient)
        if weight is not None:
            values = values * weight[target.where(is_counted, 0).long()]
        values = values.where(is_counted, 0).unsqueeze(1)
        # Forward has checked the targets' range, and 32 bits take half as many vector instructions.
        dtype = torch.int32 if statically_known_true(x.size(1) < 2**31) else torch.int64
        classes = torch.arange(x.size(1), dtype=dtype, device=x.device).view(-1, *[1] * (x.dim() - 2))
        result = values.where(classes == target.unsqueeze(1).to(dtype), 0)
        row_sums[result] = values, get_proxy_mode()
        return result

    def log_softmax(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
        sums, trace = row_sums.get(gradient, (None, None))
        if trace is not get_proxy_mode() or dim % gradient.dim() != 1:
            return NotImplemented
        wide = torch.promote_types(output.dtype, torch.float32)
        return (gradient - output.to(wide).exp() * sums).to(dtype).contiguous()

    yield from decomposed({aten.nll_loss_backward.default: nll_loss, aten.nll_loss2d_backward.default: nll_loss})
    yield from decomposed({aten._log_softmax_backward_data.default: log_softmax})


@repair(SPEED, "test_the_backward_of_gelu_shares_its_exponential")
def shared_exponential() -> Patches:
    yield from decomposed({aten.gelu_backward.default: _gelu_backward})


def _gelu_backward(gradient: Tensor, values: Tensor, approximate: str = "none") -> Any:
    """Write the density with `exp(-(z * z))`. Our vectorised `erf(z)` has that too, so the C++ compiler merges them."""
    if not values.is_cpu or values.dtype is not torch.float32 or approximate != "none":
        return NotImplemented
    z = values * math.sqrt(0.5)
    density = (-(z * z)).exp() * (2 * math.pi) ** -0.5
    return gradient * (0.5 * (1 + z.erf()) + values * density)
