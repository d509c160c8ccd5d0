"""Giving backward's kernels the saved tensors in the layouts that forward left them in.

A saved-tensor hook, or an assignment to `.data`, may replace one with another that the kernels would misread.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch import generated, state
from magi_compiler.backends.inductor.lowered import LoweredGraph
from magi_compiler.errors import BackwardError
from magi_compiler.runtime import plan
from magi_compiler.runtime.functions import instantiate


class SavedLayouts:
    """The layouts of a call's saved tensors. Calls with the same `key`, of sizes and devices, share the record."""

    def __init__(self, tensors: Sequence[Tensor], key: Any) -> None:
        self.key, self._forms = key, list(map(form_of, tensors))
        self.are_checked = False  # against the layouts that backward was compiled for
        with generated.autocast_disabled():  # the check sees dispatch keys, and backward may run outside autocast
            self._fit = state.tensor_checker(tensors, [x[0] for x in self._forms], [x[1] for x in self._forms])

    def surely_fit(self, tensors: Sequence[Tensor]) -> bool:
        with generated.autocast_disabled():
            return self._fit(*tensors)

    def restored(self, tensors: Sequence[Tensor]) -> Iterable[Tensor]:
        """The tensors, with a copy for each that has another layout now."""
        return tensors if self.surely_fit(tensors) else map(_as_saved, tensors, self._forms)


def checks_apart(backward: LoweredGraph) -> tuple[LoweredGraph, Callable[[Sequence[Any]], Any] | None]:
    """Take the checks of its inputs' layouts out of a backward, as a function to run once for each `SavedLayouts`.

    That can be done only if the sizes among its inputs settle those layouts. Otherwise the function is None.
    """
    steps, names = backward.plan, (*generated.LAYOUT_CHECKS, generated.GROUPED_LAYOUT_CHECK)
    checks = next((each for each in steps.steps if each.callee in names and not each.results), None)
    operands = [steps.values[index] for index in checks.operands] if checks else []
    if checks is None or not all(each.kind == plan.WHOLE and each.storage < steps.inputs for each in operands):
        return backward, None
    check = instantiate(checks.source, generated.WRAPPER_NAMES)
    rest = steps._replace(steps=[each for each in steps.steps if each is not checks])
    return backward._replace(plan=rest), lambda args: check(*(args[each.storage] for each in operands))


def form_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _as_saved(tensor: Tensor, saved_as: tuple[Any, ...]) -> Tensor:
    if form_of(tensor) == saved_as:
        return tensor
    sizes, strides, dtype, device = saved_as
    if tensor.shape != sizes:
        raise BackwardError(
            f"A tensor of shape {tuple(sizes)} was saved for backward, and now has the shape {tuple(tensor.shape)}. "
            "Have saved-tensor hooks give back what they were given, and assign to `.data` only after backward."
        )
    are_alike = (size < 2 or old == new for size, old, new in zip(sizes, strides, tensor.stride(), strict=True))
    if (tensor.dtype, tensor.device) == (dtype, device) and all(are_alike):
        return tensor
    copy = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)  # it may have been expanded
    copy[distinct] = tensor.detach()[distinct]
    return copy
