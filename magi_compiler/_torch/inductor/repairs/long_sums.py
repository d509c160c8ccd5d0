"""Compiling a sum over a dynamic length once, for short and long inputs alike.

On the CPU, Inductor sums more than 4,096 floats in cascades, and guards on which side of that a dynamic length lies.
A mean over an image would then be traced again above 64 x 64 pixels. Cascades are right at every length, and with our
light header they cost a short row next to nothing. Torch's own header allocates for each row, so code that will need it
keeps the guard.
"""

import platform
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
from torch._inductor.codegen import cpp
from torch._inductor.virtualized import V

from magi_compiler._torch.patches import wrapped

_LIGHT_TYPES = (torch.float32, torch.int32, torch.int64, torch.bool)


def at_any_length() -> AbstractContextManager[None]:
    return wrapped(cpp.CppKernel, "need_use_acc_helper", _needs_cascades)


def _needs_cascades(original: Any, kernel: Any, reduction: str, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    is_dynamic = any(sympy.sympify(each).free_symbols for each in kernel.call_ranges[kernel.reduction_depth :])
    if reduction == "sum" and dtype is torch.float32 and is_dynamic and V.graph.is_inference and _suits_light_header():
        return True
    return original(kernel, reduction, dtype, *args, **kwargs)


def _suits_light_header() -> bool:
    tensors = (each for each in V.graph.example_inputs or () if isinstance(each, torch.Tensor))
    return platform.machine() == "x86_64" and all(each.dtype in _LIGHT_TYPES for each in tensors)
