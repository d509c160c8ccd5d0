"""Repairs to the gradients of pooling."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._inductor import ir, lowering

from magi_compiler._torch.patches import updated

aten = torch.ops.aten

_AVERAGES = (aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default)
_CEIL_MODE = 5  # its position among their arguments
_TAKE_INDICES = (
    aten.adaptive_max_pool2d_backward.default,
    aten.adaptive_max_pool3d_backward.default,
    aten.fractional_max_pool2d_backward.default,
    aten.fractional_max_pool3d_backward.default,
    aten.max_pool3d_with_indices_backward.default,
)


def repairs() -> list[AbstractContextManager[None]]:
    return [
        updated(lowering.lowerings, {op: _overhanging_windows_in_aten(op) for op in _AVERAGES}),
        updated(lowering._maybe_layout_constraints, dict.fromkeys(_TAKE_INDICES, _with_contiguous_indices)),
    ]


def _overhanging_windows_in_aten(op: Any) -> Callable[..., Any]:
    """Inductor divides by the whole window even where `ceil_mode` lets it overhang the image (pytorch#198119)."""
    lower, in_aten = lowering.lowerings[op], lowering.fallback_handler(op, add_to_fallback_set=False)
    return lambda *args, **kwargs: (in_aten if args[_CEIL_MODE] else lower)(*args, **kwargs)


def _with_contiguous_indices(node: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Some of ATen's kernels ignore the strides of their last argument, which its own forward makes contiguous.

    Inductor's forward lays the indices out like the image (pytorch#197888).
    """
    return (*args[:-1], ir.ExternKernel.require_contiguous(args[-1])), kwargs
