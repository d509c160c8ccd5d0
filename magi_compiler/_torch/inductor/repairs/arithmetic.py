"""Eager's arithmetic, where Inductor's differs by more than rounding."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.codegen.cpp import CppVecOverrides

from magi_compiler._torch.inductor.repairs.loops import BYTES
from magi_compiler._torch.inductor.repairs.overrides import decomposed
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Wrap, repair

aten = torch.ops.aten

# The Taylor series of erf(x) / x in x * x, which is exact to float32 below the limit.
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
_ERF_SERIES_LIMIT = 0.5


@repair(WRONG_RESULT, "test_special_values")
def floor_division_of_floats() -> Patches:
    remainders = (aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
    yield from decomposed(dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide))
    yield from decomposed(dict.fromkeys(remainders, _remainder))


def _divide(left: Any, right: Any, *, rounding_mode: str | None) -> Any:
    """Floor-divide floats as eager does. Inductor floors the rounded quotient: `2.5 // 0.1` gives 25 and not 24."""
    dtype = torch.result_type(left, right)
    if rounding_mode != "floor" or not dtype.is_floating_point:
        return NotImplemented
    left, right = _widened(left, right)
    rest = torch.fmod(left, right)
    whole = ((left - rest) / right).round()
    floored = torch.where(_have_opposite_signs(rest, right), whole - 1, whole)
    quotient = left / right
    floored = torch.where(floored == 0, quotient * 0, floored)  # a zero has the quotient's sign
    is_special = (right == 0).logical_or(quotient.isinf().logical_and(left.isfinite()))
    return torch.where(is_special, quotient, floored).to(dtype)


def _remainder(left: Any, right: Any) -> Any:
    """Compute a float remainder from `fmod`. Inductor's `a - quotient * b` is only noise if the quotient is large."""
    dtype = torch.result_type(left, right)
    if not dtype.is_floating_point:
        return NotImplemented
    left, right = _widened(left, right, narrow_first=dtype)
    rest = torch.fmod(left, right)
    return torch.where(_have_opposite_signs(rest, right), rest + right, rest).to(dtype)


def _widened(left: Any, right: Any, narrow_first: torch.dtype | None = None) -> list[Tensor]:
    """Convert both operands to tensors of at least float32, after rounding them to `narrow_first` if that is given."""
    wide = torch.promote_types(torch.result_type(left, right), torch.float32)
    device, first = (left if isinstance(left, Tensor) else right).device, narrow_first or wide
    tensors = (
        each if isinstance(each, Tensor) else torch.full((), each, dtype=wide, device=device) for each in (left, right)
    )
    return [each.to(first).to(wide) for each in tensors]


def _have_opposite_signs(rest: Tensor, divisor: Tensor) -> Tensor:
    # Here and above, `!=`, `&` and `|` on masks would make Inductor's analysis of ranges raise for `arange(n) // 2.0`.
    return (rest != 0).logical_and((rest < 0).logical_xor(divisor < 0))


@repair(WRONG_RESULT, "test_loops")
def sums_of_bytes() -> Patches:
    yield from decomposed(dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum))


def _sum(values: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    """Cast first, sum in int64, and narrow afterwards. The cast inside a vectorised sum in int8 would saturate."""
    if dtype not in BYTES:
        return NotImplemented
    return values.to(dtype).sum(*args, **kwargs).to(dtype)


@repair(WRONG_RESULT, "test_loops")
def positions_of_extremes() -> Patches:
    yield from decomposed({op: functools.partial(_position, op) for op in (aten.argmax.default, aten.argmin.default)})


def _position(op: Any, values: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Flatten before a full argmax or argmin. Inductor counts in the order of its loops, which it may have swapped."""
    if dim is not None or values.dim() < 2:
        return NotImplemented
    return op(values.flatten(), 0).view([1] * values.dim() if keepdim else [])


@repair(WRONG_RESULT, "test_loops")
def extremes_of_bools() -> Patches:
    yield from decomposed({op: functools.partial(_extreme_of_bools, op) for op in (aten.max.dim, aten.min.dim)})


def _extreme_of_bools(op: Any, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Take the max or min of bools as ints. The vectorised C++ compares masks as floats, and a true one is NaN."""
    if values.dtype is not torch.bool:
        return NotImplemented
    extreme, position = op(values.int(), *args, **kwargs)
    return extreme.bool(), position


@repair(WRONG_RESULT, "test_loops")
def any_of_bytes() -> Patches:
    yield from decomposed(
        {op: functools.partial(_any_byte, op) for op in (aten.any.default, aten.any.dim, aten.any.dims)}
    )


def _any_byte(op: Any, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return uint8 from `any` of a uint8 tensor, as eager does. Inductor returns bool."""
    return op(values.bool(), *args, **kwargs).to(torch.uint8) if values.dtype is torch.uint8 else NotImplemented


@repair(WRONG_RESULT, "test_a_zero_factor_ignores_the_addend")
def ignored_addends() -> Patches:
    products: dict[Any, Any] = {
        aten.addmm.default: torch.mm,
        aten.baddbmm.default: torch.bmm,
        aten.addmv.default: torch.mv,
    }
    yield from decomposed({op: functools.partial(_without_addend, product) for op, product in products.items()})


def _without_addend(
    product: Callable[..., Tensor], addend: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    """Ignore the addend if `beta=0`, as eager does, since it is often uninitialised. Inductor multiplies it by 0."""
    if beta != 0:
        return NotImplemented
    return product(left, right) if alpha == 1 else product(left, right) * alpha


@repair(WRONG_RESULT, "test_a_forward_mode_jacobian_can_be_trained_through")
def zeros_without_memory() -> Patches:
    """Give memory to the zeros that forward-mode AD makes. Inductor would read them, and reuse them as a buffer."""
    yield from decomposed({aten._efficientzerotensor.default: aten.zeros.default})


@repair(WRONG_RESULT, "test_small_results_keep_their_digits")
def small_results() -> Patches:
    """Use the vector type's own `expm1` and `atanh`. Inductor uses `exp` and `log`, which lose a small result."""
    yield Wrap(CppVecOverrides, "expm1", lambda _, x: f"{x}.expm1()")
    yield Wrap(CppVecOverrides, "atanh", lambda _, x: f"{x}.atanh()")


@repair(WRONG_RESULT, "test_special_values")
def small_erf() -> Patches:
    """Make `erf` exact near 0. Only direct calls change, since eager's own GELU is no more exact than Inductor's."""
    yield from decomposed({aten.erf.default: _erf}, only_as_called=True)


def _erf(values: Tensor) -> Any:
    """Use a Taylor series for erf near 0, where the vectorised C++'s absolute error of 2e-7 is the whole result."""
    if not values.is_cpu or values.dtype is torch.float64 or not values.is_floating_point():
        return NotImplemented
    x = values.float()
    square, series = x * x, _ERF_SERIES[-1]
    for coefficient in reversed(_ERF_SERIES[:-1]):
        series = square * series + coefficient  # type: ignore[assignment]
    return torch.where(x.abs() < _ERF_SERIES_LIMIT, x * series, x.erf()).to(values.dtype)


@repair(WRONG_RESULT, "test_special_values", issue=197089)
def variances() -> Patches:
    for op in (aten.var, aten.std, aten.var_mean, aten.std_mean):
        takes_root, with_mean = op in (aten.std, aten.std_mean), op in (aten.var_mean, aten.std_mean)
        spread = functools.partial(_spread, takes_root=takes_root, with_mean=with_mean)
        yield from decomposed({op.correction: spread}, only_as_called=True)


def _spread(
    values: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False, takes_root: bool, with_mean: bool
) -> Any:
    """Compute `var` and `std` of float32 in float64 on the CPU, as eager does.

    In float32 the variance is lost for values that are far from 0, and their squares overflow or vanish. Eager's own
    norms are no more exact than Inductor's, so they stay as quick as they are.
    """
    if not values.is_cpu or values.dtype is not torch.float32:
        return NotImplemented
    dims = list(dim or range(values.dim())) if values.dim() else []
    count = math.prod(values.shape[each] for each in dims)
    wide = values.double()
    mean = wide.sum(dims, keepdim=True) / count
    squares = (wide - mean).square().sum(dims, keepdim=keepdim)
    variance = squares / (squares.new_full((), count) - (1 if correction is None else correction)).clamp_min(0)
    spread = (variance.sqrt() if takes_root else variance).float()
    return (spread, mean.view(spread.shape).float()) if with_mean else spread
