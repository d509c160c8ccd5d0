"""The strides of an input that the user has marked with `mark_unbacked`, so that its sizes may be 0 or 1.

Torch infers an input's strides from its example: as products of sizes, or as constants where a size is 0 or 1. In a
real tensor a size of 0 counts as 1 in the strides, so each pattern of empty dims would be traced again, which is what
the mark is there to prevent.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils._sympy.functions import Max

from magi_compiler._torch.patches import SPEED, Patches, Wrap, repair


def _infer(
    original: Callable[..., Any],
    shape_env: ShapeEnv,
    source: Any,
    sizes: Sequence[Any],
    example_sizes: Sequence[Any],
    example_strides: Sequence[Any],
    *rest: Any,
) -> Any:
    """Infer a contiguous unbacked input's strides from `max(1, size)`. They are guarded against the real strides."""
    is_marked = any(map(free_unbacked_symbols, sizes[1:]))
    if is_marked and all(type(each) is int for each in (*example_sizes, *example_strides)):
        if list(example_strides) == _contiguous(example_sizes, max):
            return list(map(sympy.sympify, _contiguous(sizes, Max)))
    return original(shape_env, source, sizes, example_sizes, example_strides, *rest)


def _contiguous(sizes: Sequence[Any], larger: Callable[..., Any]) -> list[Any]:
    return [math.prod(larger(1, size) for size in sizes[dim + 1 :]) for dim in range(len(sizes))]


@repair(SPEED, "test_a_marked_tensor_that_holds_data_may_be_empty_or_strided")
def strides_beside_empty_dims() -> Patches:
    yield Wrap(ShapeEnv, "_compute_symbolic_stride", _infer)
