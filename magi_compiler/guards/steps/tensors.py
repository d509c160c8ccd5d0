"""The steps that check tensors' metadata and memory. They never read a tensor's values."""

from typing import Any

import torch

from magi_compiler._torch import state
from magi_compiler.guards.steps.base import GuardStep
from magi_compiler.guards.steps.context import BindContext
from magi_compiler.tensors import overlaps


class TensorMatch(GuardStep):
    """A guard that the value is a tensor with this metadata.

    `check` runs once, when the program is loaded. For each call after that, `TensorsEnd` checks all tensors at once.
    """

    type_name: str
    dtype: str
    device: str  # "cpu or cuda:0" for an offloaded weight, which may be on either
    requires_grad: bool
    dispatch_keys: str
    sizes: list[int | None]  # None stands for a dynamic size or stride
    strides: list[int | None]

    def check(self, context: BindContext, value: Any) -> None:
        if difference := _difference(self, value):
            suffix, old, new = difference
            mismatch = context.changed(self.register, old, new, "{}" + suffix)
            if suffix != ".shape":
                raise mismatch
            context.resized = context.resized or mismatch  # a program that differs in sizes alone is the nearest
        context.tensors[self.register] = self


def describe_tensor(
    tensor: torch.Tensor, sizes: state.Sizes, strides: state.Sizes, streamed_to: str | None
) -> TensorMatch:
    """Build a tensor's guard step. A weight that is `streamed_to` a device may be on the host or on that device."""
    name, dtype, device, requires_grad, keys = _properties(tensor)
    device = device if streamed_to is None else f"cpu or {streamed_to}"
    return TensorMatch(name, dtype, device, requires_grad, keys, list(sizes), list(strides))


class TensorsEnd(GuardStep):
    """Checks in one native call that all tensors so far match their `TensorMatch`, and are distinct objects.

    One such step follows the guards on the arguments, and another follows the rest.
    """

    def check(self, context: BindContext, value: Any) -> None:
        if context.resized is not None:
            raise context.mismatch(context.resized.reason)
        first: dict[int, int] = {}
        for each in context.tensors:
            if (other := first.setdefault(id(context.values[each]), each)) != each:
                raise context.mismatch(f"{context.name(each)} is now the same tensor as {context.name(other)}")
        if context.tensors:
            # One native call checks each tensor's description, and that they are distinct.
            sizes, strides = zip(*((each.sizes, each.strides) for each in context.tensors.values()), strict=True)
            native = state.tensor_checker([context.values[each] for each in context.tensors], sizes, strides)
            context.emit_call(native, *context.tensors)


class Overlaps(GuardStep):
    """Checks that the graph's mutated inputs alias exactly the same other inputs as they did in the trace."""

    registers: list[int]
    written: list[int]  # these and the pairs are positions in `registers`
    pairs: list[tuple[int, int]]

    def check(self, context: BindContext, value: Any) -> None:
        registers, written, pairs = self.registers, self.written, self.pairs
        if not context.available(registers):
            return
        expected = {tuple(pair) for pair in pairs}
        for pair in expected ^ overlaps([context.values[each] for each in registers], written):
            one, other = (context.name(registers[index]) for index in pair)
            raise context.mismatch(f"{one} and {other} {'no longer' if pair in expected else 'now'} share memory")
        context.emit_call(lambda *found: overlaps(found, written) == expected, *registers)


_PROPERTIES = ("'s type", ".dtype", ".device", ".requires_grad", "'s kind")


def _properties(tensor: torch.Tensor) -> tuple[str, str, str, bool, str]:
    kind = type(tensor)
    name = kind.__name__ if kind in (torch.Tensor, torch.nn.Parameter) else f"{kind.__module__}.{kind.__qualname__}"
    dtype = str(tensor.dtype).removeprefix("torch.")
    return (name, dtype, str(tensor.device), tensor.requires_grad, state.tensor_kind(tensor))


def _difference(step: TensorMatch, value: Any) -> tuple[str, Any, Any] | None:
    """Find the first way in which a value fails a tensor guard: the property's name, and its old and new value."""
    if not isinstance(value, torch.Tensor):
        return "", "a tensor", None if value is None else f"a {type(value).__name__}"
    expected: tuple[Any, ...] = (step.type_name, step.dtype, step.device, step.requires_grad, step.dispatch_keys)
    for name, old, new in zip(_PROPERTIES, expected, _properties(value), strict=True):
        if old != new and not (" or " in step.device and _has_only_moved(name, old, new)):
            return name, old, new
    for name, was, found in ((".shape", step.sizes, value.shape), (".stride()", step.strides, value.stride())):
        if len(was) != len(found) or any(
            fixed is not None and fixed != now for fixed, now in zip(was, found, strict=True)
        ):
            return name, str(tuple(was)).replace("None", "*"), tuple(found)
    return None


def _has_only_moved(name: str, old: Any, new: Any) -> bool:
    """Whether a difference in device or dispatch keys is only that of an offloaded weight having moved."""
    if name == ".device":
        return new in old.split(" or ")
    return name == _PROPERTIES[-1] and {*old.split()} ^ {*new.split()} == {"CPU", "CUDA"}
