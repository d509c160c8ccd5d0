"""Repairs to pooling and its gradients."""

import functools
import itertools
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from magi_compiler._torch.inductor.repairs.overrides import in_aten_if
from magi_compiler._torch.patches import SPEED, WRONG_RESULT, Patches, Put, repair

aten = torch.ops.aten

_AVERAGES = (aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default)
_CEIL_MODE = 5  # its position among their arguments
_SMALL_WINDOW = 5  # pixels across, up to which fusing gains more than the overhang costs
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


@repair(SPEED, "test_a_window_that_is_larger_than_its_image_is_not_walked")
def oversized_windows() -> Patches:
    """Leave average pooling to ATen if its window may be larger than the image. Inductor visits all of the window.

    EfficientNet pools 7 x 7 pixels with one of 1,280 x 1,280, which `ceil_mode` allows.
    """
    for op, dims in ((aten.avg_pool2d.default, 2), (aten.avg_pool3d.default, 3)):
        yield in_aten_if(op, functools.partial(_may_be_oversized, dims))


def _may_be_oversized(
    dims: int,
    x: Any,
    window: list[int],
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    *_: Any,
    **__: Any,
) -> bool:
    fits = map(V.graph.sizevars.statically_known_leq, itertools.cycle(window), x.get_size()[-dims:])
    return ceil_mode and max(window) > _SMALL_WINDOW and not all(fits)


@repair(WRONG_RESULT, "test_gradients_of_pooling_and_resizing", issue=197888)
def strided_indices() -> Patches:
    for op in _TAKE_INDICES:
        yield Put(lowering._maybe_layout_constraints, op, _with_contiguous_indices)


def _with_contiguous_indices(node: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Make the indices contiguous for a max pool's backward, since some of ATen's kernels ignore their strides.

    ATen's own forward makes them contiguous, but Inductor's lays them out like the image.
    """
    return (*args[:-1], ir.ExternKernel.require_contiguous(args[-1])), kwargs
