"""Putting back the checks of values that ATen's kernels make and that their decompositions leave out."""

import functools
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch.inductor.repairs.overrides import decomposed, in_aten
from magi_compiler._torch.patches import WRONG_RESULT, Patches, repair

aten = torch.ops.aten

_REFUSE_NEGATIVE_INDICES = (aten.index_select.default, aten.index_add.default, aten.index_copy.default)
# Their decompositions write wherever the indices say, even outside the result.
_IN_ATEN = (aten.max_unpool2d.default, aten.max_unpool3d.default)


@repair(WRONG_RESULT, "test_atens_checks_of_values_are_kept")
def checks_of_values() -> Patches:
    checked: dict[Any, Any] = {
        aten.binary_cross_entropy.default: _binary_cross_entropy,
        aten.repeat_interleave.Tensor: _repeat_interleave,
        aten.div.Tensor_mode: _truncating_division,
        **{op: functools.partial(_without_negative_indices, op) for op in _REFUSE_NEGATIVE_INDICES},
    }
    yield from decomposed(checked, only_as_called=True)
    yield from in_aten(_IN_ATEN)


def _require(condition: Tensor, message: str) -> None:
    aten._assert_async.msg(condition.all(), message)


def _binary_cross_entropy(given: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    for name, values in (("input", given), ("target", target)):
        _require((values >= 0) & (values <= 1), f"all elements of {name} should be between 0 and 1")
    return NotImplemented


def _repeat_interleave(repeats: Tensor, *, output_size: Any = None) -> Any:
    if output_size is not None:
        _require(repeats >= 0, "repeats can not be negative")
        _require(repeats.sum() == output_size, "allocated size does not match required size")
    return NotImplemented


def _truncating_division(left: Any, right: Any, *, rounding_mode: str | None) -> Any:
    """Check integer division for a divisor of 0, and handle -1 apart. In C++, `x / 0` and `INT_MIN / -1` crash."""
    dtype = torch.result_type(left, right)
    if rounding_mode != "trunc" or dtype.is_floating_point or not isinstance(right, Tensor):
        return NotImplemented
    _require(right != 0, "ZeroDivisionError")
    is_minus_one = (right == -1) & dtype.is_signed
    quotient = torch.div(left, right.masked_fill((right == 0) | is_minus_one, 1), rounding_mode="trunc")
    return torch.where(is_minus_one, -quotient, quotient)


def _without_negative_indices(op: Any, values: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Move negative indices out of range, so that the bounds check rejects them. The decomposition wraps them."""
    length, index = (values.shape[dim], index.reshape(-1)) if values.dim() else (1, index)
    return op(values, dim, index.masked_fill(index < 0, length), *args, **kwargs)
