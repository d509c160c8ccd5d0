"""Keeping Inductor from guarding on dynamic sizes, where code for all sizes is as quick."""

import platform
from typing import Any

import sympy
import torch
from torch._inductor.codegen import cpp
from torch._inductor.virtualized import V

from magi_compiler._torch.inductor.repairs.overrides import in_aten_if
from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair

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


@repair(SPEED, "test_a_convolution_trains_at_any_size_after_one_trace", since=(2, 13))
def convolution_backward() -> Patches:
    """Call ATen at once for dynamic sizes. Inductor fixes an image's size on its way to that call."""
    yield in_aten_if(torch.ops.aten.convolution_backward.default, _has_dynamic_image)


def _has_dynamic_image(gradient: Any, image: Any, *rest: Any) -> bool:
    return any(getattr(size, "free_symbols", None) for size in image.get_size()[2:])
