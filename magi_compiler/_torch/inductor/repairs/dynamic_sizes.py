"""Keeping dynamic sizes dynamic, where Inductor would guard on them or compile their values in."""

import platform
from contextlib import nullcontext
from typing import Any

import sympy
import torch
from torch._guards import TracingContext
from torch._inductor import ir, output_code
from torch._inductor.codegen import cpp
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Mod

from magi_compiler._torch.inductor.repairs.overrides import in_aten_if
from magi_compiler._torch.patches import SPEED, WRONG_RESULT, Patches, Wrap, repair
from magi_compiler._torch.undo import assigned

_LIGHT_TYPES = (torch.float32, torch.int32, torch.int64, torch.bool)


@repair(SPEED, "test_a_sum_is_traced_once_for_short_and_long_rows")
def cascades_at_any_length() -> Patches:
    """Compile a sum over a dynamic length once, for short and long inputs alike.

    On the CPU, Inductor sums more than 4,096 floats in cascades, and guards on which side of that a dynamic length
    lies. Cascades are right at every length, and with our light header they cost a short row next to nothing. Torch's
    own header allocates for each row, so code that will need it keeps the guard.
    """
    yield Wrap(cpp.CppKernel, "need_use_acc_helper", _needs_cascades)


def _needs_cascades(original: Any, kernel: Any, reduction: str, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    is_dynamic = any(sympy.sympify(each).free_symbols for each in kernel.call_ranges[kernel.reduction_depth :])
    if reduction == "sum" and dtype is torch.float32 and is_dynamic and V.graph.is_inference and _suits_light_header():
        return True
    return original(kernel, reduction, dtype, *args, **kwargs)


def _suits_light_header() -> bool:
    tensors = (each for each in V.graph.example_inputs or () if isinstance(each, torch.Tensor))
    return platform.machine() == "x86_64" and all(each.dtype in _LIGHT_TYPES for each in tensors)


@repair(SPEED, "test_a_convolutions_input_gets_its_gradient_at_any_length", since=(2, 13))
def convolution_backward() -> Patches:
    """Leave a convolution's backward to ATen if the image's size is dynamic. Inductor's lowering would pin it."""
    yield in_aten_if(torch.ops.aten.convolution_backward.default, _has_dynamic_image)


def _has_dynamic_image(gradient: Any, image: Any, *rest: Any) -> bool:
    return any(getattr(size, "free_symbols", None) for size in image.get_size()[2:])


@repair(WRONG_RESULT, "test_a_convolution_trains_at_any_size_after_one_trace", until=(2, 15))
def strides_of_saved_tensors() -> Patches:
    yield Wrap(output_code, "set_tracing_context_output_strides", _reported_as_symbols)


def _reported_as_symbols(report: Any, *args: Any) -> None:
    """Have Inductor report the strides of forward's results as symbols, as it does under `fakify_first_call`.

    AOTAutograd compiles backward for those strides if Inductor has laid a saved tensor out anew, as it does for a
    convolution. Given the numbers of the traced call, backward would fail at any other size.
    """
    context = TracingContext.try_get()
    with assigned(context, "fakify_first_call", True) if context else nullcontext():
        report(*args)


@repair(SPEED, "test_a_convolution_serves_every_batch_and_size[3-layout6]", since=(2, 13), until=(2, 13))
def strides_divided_exactly() -> Patches:
    """Order strides such as `(h - 2) * (w - 2)` without sympy's `%`, whose fractions Inductor then fails to bound."""
    yield Wrap(ir.Layout, "_stride_expr_ge_or_false", _is_stride_no_smaller)


def _is_stride_no_smaller(_: Any, stride: Any, other: Any) -> bool:
    holds = V.graph.sizevars.guard_or_false
    if holds(sympy.Eq(other, 0)):
        return True
    if holds(sympy.Eq(stride, 0)):
        return False
    is_multiple = sympy.denom(sympy.cancel(sympy.sympify(stride) / other)) == 1
    return bool(holds(sympy.Ge(stride, other)) or is_multiple or holds(sympy.Eq(Mod(stride, other), 0)))
