"""Finding a write whose operands overlap, such as `x[1:].copy_(x[:-1])`, on fake tensors and without adding a guard.

ATen raises an error for some of these, and gives others a result that depends on the order of its loop. A compiler
reads all the old values first.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from magi_compiler._torch import shapes


def is_unsafe(written: Sequence[Tensor], operands: Sequence[Tensor], is_elementwise: bool) -> bool:
    """Whether an op may write to an element that it also uses as another. `operands` includes the `written` ones."""
    by_storage = defaultdict(list)
    for each in operands:
        by_storage[shapes.storage_id(each)].append(each)
    in_memory = (each for each in written if shapes.storage_id(each) is not None and not each.is_nested)
    return any(_overlaps(each, by_storage[shapes.storage_id(each)], is_elementwise) for each in in_memory)


def _overlaps(written: Tensor, sharing: list[Tensor], is_elementwise: bool) -> bool:
    others = [each for each in sharing if _place(each) != _place(written)]
    return (
        any(stride == 0 and size != 1 for size, stride in zip(*_place(written)[-2:], strict=True))
        or (len(sharing) - len(others) > 1 and not is_elementwise)
        or not all(_are_apart(written, each) for each in others)
    )


def _place(tensor: Tensor) -> tuple[Any, ...]:
    sizes, strides = (list(map(shapes.expression, each)) for each in (tensor.shape, tensor.stride()))
    return tensor.dtype, shapes.expression(tensor.storage_offset()), sizes, strides


def _are_apart(one: Tensor, other: Tensor) -> bool:
    """Whether one tensor ends before the other begins, in the storage as a whole or within each step of some dim."""
    periods = [None, *(stride for stride in one.stride() if statically_known_true(stride > 1))]
    return one.dtype is other.dtype and any(
        _precedes(one, other, period) or _precedes(other, one, period) for period in periods
    )


def _precedes(first: Tensor, second: Tensor, period: Any) -> bool:
    gap = second.storage_offset() - first.storage_offset()
    if period is None:
        return statically_known_true(_reach(first, None) < gap)
    gap %= period
    return statically_known_true(_reach(first, period) < gap) and statically_known_true(
        gap + _reach(second, period) < period
    )


def _reach(tensor: Tensor, period: Any) -> Any:
    """The distance in memory from the first element to the last, ignoring dims that step by whole periods."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return sum(
        (n - 1) * stride for n, stride in dims if period is None or not statically_known_true(stride % period == 0)
    )
