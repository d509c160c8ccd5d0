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
    """Call ATen's kernel under `ceil_mode`. Inductor divides by the whole window at the edge too (pytorch#198119)."""
    lower, in_aten = lowering.lowerings[op], lowering.fallback_handler(op, add_to_fallback_set=False)
    return lambda *args, **kwargs: (in_aten if args[_CEIL_MODE] else lower)(*args, **kwargs)


def _with_contiguous_indices(node: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Make the indices contiguous for a max pool's backward, since some of ATen's kernels ignore their strides.

    ATen's own forward makes them contiguous, but Inductor's lays them out like the image (pytorch#197888).
    """
    return (*args[:-1], ir.ExternKernel.require_contiguous(args[-1])), kwargs
