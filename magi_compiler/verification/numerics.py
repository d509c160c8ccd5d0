"""Whether two tensors are equal to rounding."""

from collections.abc import Sequence

import torch

from magi_compiler._torch import attributes

# Relative, by the size of one real number in bytes; bfloat16 has its own.
_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 2e-3, 1: 0.13}
_BFLOAT16_TOLERANCE = 1.6e-2
_MARGIN = 4  # how many times eager's own error the compiled result may be away from eager's


def tolerance(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return _BFLOAT16_TOLERANCE if dtype is torch.bfloat16 else _TOLERANCES[dtype.to_real().itemsize]


def form_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """A difference that rounding cannot explain."""
    for name in ("dtype", "device", "layout", "requires_grad", *(() if expected.is_nested else ("shape",))):
        if (mine := getattr(actual, name)) != (theirs := getattr(expected, name)):
            return f"its {name} is {mine}, and eager's is {theirs}"
    return None


def value_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Each element may be off by the dtype's tolerance, of its own size plus that of a typical element."""
    relative, mine, theirs = tolerance(expected.dtype), _numbers(actual), _numbers(expected)
    if mine.shape != theirs.shape:
        return f"it has {mine.numel()} elements, and eager's has {theirs.numel()}"
    if torch.equal(mine, theirs):
        return None
    if relative:
        wrong = ~torch.isclose(mine, theirs, relative, relative * typical_size(expected), equal_nan=True)
    else:
        wrong = mine != theirs
    if not wrong.any():
        return None
    worst = int(torch.where(wrong, (mine.double() - theirs.double()).abs().nan_to_num(torch.inf), -1).argmax())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; "
        f"the worst is {mine[worst].item():.7g}, and eager's is {theirs[worst].item():.7g}"
    )


def is_within_noise(
    actual: torch.Tensor, expected: torch.Tensor, references: Sequence[torch.Tensor], floor: float = 0.0
) -> bool:
    """Whether `actual` is about as near to eager's result as the references are, which show eager's own error.

    Both the mean and the largest error count, so neither a small bias nor one wild element passes. An error of `floor`
    is always allowed.
    """
    mean, largest = errors(actual, expected)
    noises = [errors(each, expected, is_reference=True) for each in references]
    mean_noise, largest_noise = (max((noise[index] for noise in noises), default=0.0) for index in (0, 1))
    return mean <= _MARGIN * mean_noise + floor and largest <= 2 * _MARGIN * largest_noise + floor


def errors(actual: torch.Tensor, expected: torch.Tensor, is_reference: bool = False) -> tuple[float, float]:
    """The root mean square and the maximum. An integer is right or wrong. A reference's NaNs excuse nothing."""
    mine, theirs = _numbers(actual), _numbers(expected)
    if mine.shape != theirs.shape or not mine.numel():
        return (0.0, 0.0) if is_reference or mine.shape == theirs.shape else (torch.inf, torch.inf)
    is_same = (mine == theirs) | (mine.isnan() & theirs.isnan())
    gaps = torch.where(is_same, 0, (mine - theirs).abs()) if theirs.is_floating_point() else (~is_same).double()
    gaps = torch.where(gaps.isfinite(), gaps, 0 if is_reference else torch.inf)
    return float(gaps.square().mean().sqrt()), float(gaps.max())


def typical_size(tensor: torch.Tensor) -> float:
    """The median, which a mask's huge entries do not move, of the elements that are finite and not zero."""
    sizes = _numbers(tensor).double().abs()
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]
    return float(sizes.median()) if sizes.numel() else 0.0


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in one row on the CPU, as float64 unless they are integers."""
    tensor = tensor.detach()
    if tensor.is_meta:
        return torch.zeros(0, device="cpu")
    if tensor.is_nested:
        return torch.cat([_numbers(each) for each in tensor.unbind()])
    if attributes.is_wrapper_subclass(tensor):
        parts = [getattr(tensor, name) for name in attributes.flatten_subclass(tensor)[0]]
        return torch.cat([_numbers(each).double() for each in parts if isinstance(each, torch.Tensor)])
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return (tensor.double() if tensor.is_floating_point() else tensor.long()).flatten()
