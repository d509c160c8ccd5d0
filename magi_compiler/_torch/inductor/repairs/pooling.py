"""Repairs to the gradients of pooling."""

from typing import Any

import torch
from torch._inductor import ir, lowering

from magi_compiler._torch.inductor.repairs.overrides import in_aten_if
from magi_compiler._torch.patches import WRONG_RESULT, Patches, Put, repair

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


@repair(WRONG_RESULT, "test_gradients_of_pooling_and_resizing", issue=198119)
def overhanging_windows() -> Patches:
    """Leave average pooling's backward to ATen under `ceil_mode`. Inductor divides by a whole window at the edge."""
    for op in _AVERAGES:
        yield in_aten_if(op, lambda *args, **kwargs: args[_CEIL_MODE])


@repair(WRONG_RESULT, "test_gradients_of_pooling_and_resizing", issue=197888)
def strided_indices() -> Patches:
    for op in _TAKE_INDICES:
        yield Put(lowering._maybe_layout_constraints, op, _with_contiguous_indices)


def _with_contiguous_indices(node: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Make the indices contiguous for a max pool's backward, since some of ATen's kernels ignore their strides.

    ATen's own forward makes them contiguous, but Inductor's lays them out like the image.
    """
    return (*args[:-1], ir.ExternKernel.require_contiguous(args[-1])), kwargs
