"""Eager's results for zeros of either sign, infinities, and values that a type cannot hold."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, lowering
from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides
from torch._inductor.index_propagation import SymPyOps, TypedExpr
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from magi_compiler._torch.inductor.repairs.overrides import decomposed
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Put, Wrap, repair

aten, prims = torch.ops.aten, torch.ops.prims

_CLAMPS = (aten.clamp_min.default, aten.clamp_max.default)
_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)


@repair(WRONG_RESULT, "test_special_values")
def large_acosh() -> Patches:
    """Compute `acosh` lane by lane. The vectorised one squares its argument, which overflows."""
    yield Wrap(CppVecOverrides, "acosh", lambda _, x: CppVecOverrides._scalarize(CppOverrides.acosh)(x))


@repair(WRONG_RESULT, "test_special_values")
def casts_to_int8() -> Patches:
    yield from decomposed({prims.convert_element_type.default: _cast})


def _cast(values: Tensor, dtype: torch.dtype) -> Any:
    """Cast floats to int8 through int32, so that large values wrap around as in eager. Vectorised C++ saturates."""
    if dtype is torch.int8 and values.is_floating_point() and values.is_cpu:
        return values.to(torch.int32).to(dtype)
    return NotImplemented


@repair(WRONG_RESULT, "test_special_values")
def casts_of_constants() -> Patches:
    yield Wrap(SymPyOps, "to_dtype", _cast_of_a_constant)


def _cast_of_a_constant(fold: Callable[..., Any], value: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """Cast a large constant float to an integer as eager does. Inductor's `int()` has no limits and refuses inf."""
    if not (value.is_constant() and value.dtype.is_floating_point) or dtype.is_floating_point or abs(value.expr) < 128:
        return fold(value, dtype, *args, **kwargs)
    if set(V.graph.device_types) - {"cpu"}:
        return NotImplemented
    with _disable_current_modes():
        return TypedExpr(torch.tensor(value.expr, dtype=value.dtype, device="cpu").to(dtype).item(), dtype)


@repair(WRONG_RESULT, "test_special_values")
def inverse_roots() -> Patches:
    yield from decomposed({aten.pow.Tensor_Scalar: _power})


def _power(values: Tensor, exponent: Any) -> Any:
    """Compute `x ** -0.5` with `rsqrt`, as eager does. `pow` differs from it at -0 and at minus infinity."""
    return values.rsqrt() if isinstance(exponent, float) and exponent == -0.5 else NotImplemented


@repair(WRONG_RESULT, "test_special_values")
def zeros_of_softshrink() -> Patches:
    op = aten.softshrink.default
    yield from decomposed({op: _softshrink})
    yield Put(op.py_kernels, torch._C.DispatchKey.Autograd, _softshrink, op._dispatch_cache.clear)


def _softshrink(values: Tensor, limit: Any = 0.5) -> Tensor:
    """Decompose `softshrink` to give +0. The usual decomposition multiplies by 0, which keeps a minus sign."""
    return torch.where(values.abs() <= limit, 0, values - values.sign() * limit)


@repair(WRONG_RESULT, "test_special_values")
def zeros_of_short_sums() -> Patches:
    yield from decomposed({op: functools.partial(_short_sum, op) for op in _SUMS}, only_as_called=True)


def _short_sum(op: Any, values: Tensor, dims: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Add 0 to a short sum or mean. Inductor unrolls it without its initial 0, so negative zeros add up to -0."""
    count = math.prod(values.shape[dim] for dim in dims) if dims and values.dim() else values.numel()
    if not (values.is_floating_point() and statically_known_true(count < config.unroll_reductions_threshold)):
        return NotImplemented
    takes_dims = op in (aten.sum.dim_IntList, aten.mean.dim)
    total = op(values, dims, *args, **kwargs) if takes_dims else op(values, **kwargs)
    return total + 0.0 if total.is_floating_point() else total


@repair(WRONG_RESULT, "test_special_values")
def zeros_of_clamps() -> Patches:
    """Swap a clamp's operands to keep an input of -0, as eager does. On a tie, max and min return the second."""
    for op in _CLAMPS:
        yield Wrap(lowering.lowerings, op, lambda lower, values, bound: lower(bound, values))
