"""Deciding whether two tensors are equal to within rounding, and describing how they differ."""

import math
from collections.abc import Iterator, Sequence

import torch

from magi_compiler._torch import attributes

# Relative, by the size of one real number in bytes; bfloat16 has its own.
_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 2e-3, 1: 0.13}
_BFLOAT16_TOLERANCE = 1.6e-2
_MARGIN = 4  # how many times eager's own error the compiled result may be away from eager's
_CHUNK = 2**18  # elements that are compared at a time, so that no large temporary is made
_SAMPLE = 2**14  # elements that a median is taken of


def tolerance(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return _BFLOAT16_TOLERANCE if dtype is torch.bfloat16 else _TOLERANCES[dtype.to_real().itemsize]


def form_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Describe how two tensors differ in dtype, device, layout, `requires_grad` or shape. None if they do not."""
    for name in ("dtype", "device", "layout", "requires_grad", *(() if expected.is_nested else ("shape",))):
        if (mine := getattr(actual, name)) != (theirs := getattr(expected, name)):
            return f"its {name} is {mine}, and eager's is {theirs}"
    return None


def value_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Describe how two tensors' values differ beyond the dtype's tolerance. None if they do not.

    The tolerance is relative to each element's own magnitude plus that of a typical element.
    """
    relative, mine, theirs = tolerance(expected.dtype), _numbers(actual), _numbers(expected)
    if mine.shape != theirs.shape:
        return f"it has {mine.numel()} elements, and eager's has {theirs.numel()}"
    absolute = relative and relative * typical_size(theirs)
    count, worst = 0, (-1.0, 0.0, 0.0)
    for one, other in _unequal_chunks(mine, theirs, torch.float32):
        wrong = ~torch.isclose(one, other, relative, absolute, equal_nan=True) if relative else one != other
        if wrong.any():
            gap, at = torch.where(wrong, (one.double() - other.double()).abs().nan_to_num(torch.inf), -1).max(0)
            count += int(wrong.sum())
            if gap > worst[0]:
                worst = (float(gap), one[at].item(), other[at].item())
    if not count:
        return None
    return f"{count} of {theirs.numel()} elements differ; the worst is {worst[1]:.7g}, and eager's is {worst[2]:.7g}"


def is_within_noise(
    actual: torch.Tensor, expected: torch.Tensor, references: Sequence[torch.Tensor], floor: float = 0.0
) -> bool:
    """Whether `actual` is about as near to eager's result, `expected`, as the `references` are.

    The references are other eager runs, and so measure eager's own rounding error. Both the mean and the largest error
    count, so neither a small bias nor one wild element passes. An error of `floor` is always allowed.
    """
    mean, largest = errors(actual, expected)
    noises = [errors(each, expected, is_reference=True) for each in references]
    mean_noise, largest_noise = (max((noise[index] for noise in noises), default=0.0) for index in (0, 1))
    return mean <= _MARGIN * mean_noise + floor and largest <= 2 * _MARGIN * largest_noise + floor


def errors(actual: torch.Tensor, expected: torch.Tensor, is_reference: bool = False) -> tuple[float, float]:
    """The root mean square and the maximum of the errors against `expected`.

    An integer is either right or wrong. With `is_reference`, NaNs in `actual` do not add to the errors.
    """
    mine, theirs = _numbers(actual), _numbers(expected)
    if mine.shape != theirs.shape or not mine.numel():
        return (0.0, 0.0) if is_reference or mine.shape == theirs.shape else (torch.inf, torch.inf)
    squares, largest = 0.0, 0.0
    for one, other in _unequal_chunks(mine, theirs, torch.float64):
        if other.is_floating_point():
            gaps = (one - other).abs_()
            if not math.isfinite(gaps.max()):
                is_same = (one == other) | (one.isnan() & other.isnan())
                gaps = gaps.where(gaps.isfinite(), 0 if is_reference else torch.inf).masked_fill_(is_same, 0)
        else:
            gaps = (one != other).double()
        squares, largest = squares + float(gaps.dot(gaps)), max(largest, float(gaps.max()))
    return math.sqrt(squares / theirs.numel()), largest


def typical_size(tensor: torch.Tensor) -> float:
    """The median magnitude of the elements that are finite and not zero. A mask's huge entries do not move it."""
    numbers = _numbers(tensor)
    step = numbers.numel() // _SAMPLE | 1
    sizes = _ordinary_sizes(numbers[::step])
    if step > 1 and sizes.numel() < _SAMPLE // 64:  # nearly all are zero, as in the gradient of an embedding
        chunks = (chunk for chunk in numbers.split(_CHUNK) if chunk.count_nonzero())
        sizes = torch.cat([sizes, *map(_ordinary_sizes, chunks)])
    return float(sizes.median()) if sizes.numel() else 0.0


def _ordinary_sizes(numbers: torch.Tensor) -> torch.Tensor:
    sizes = numbers.double().abs()
    return sizes[(sizes > 0) & (sizes < 1e30)]


def _unequal_chunks(
    mine: torch.Tensor, theirs: torch.Tensor, at_least: torch.dtype
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the chunks in which two flat tensors differ, cast to int64 or to floats as precise as `at_least`."""
    if theirs.is_floating_point():
        dtype = torch.float64 if torch.float64 in (mine.dtype, theirs.dtype) else at_least
    else:
        dtype = torch.int64
    for one, other in zip(mine.split(_CHUNK), theirs.split(_CHUNK), strict=True):
        one, other = one.to(other.device, dtype), other.to(dtype)
        if not torch.equal(one, other):
            yield one, other


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Flatten any kind of tensor into a 1-D tensor of real numbers."""
    tensor = tensor.detach()
    if tensor.is_meta:
        return torch.zeros(0, device="cpu")
    if tensor.is_nested:
        return torch.cat([_numbers(each) for each in tensor.unbind()])
    if attributes.is_wrapper_subclass(tensor):
        parts = [getattr(tensor, name) for name in attributes.flatten_subclass(tensor)[0]]
        return torch.cat([_numbers(each).double().cpu() for each in parts if isinstance(each, torch.Tensor)])
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor).flatten()
