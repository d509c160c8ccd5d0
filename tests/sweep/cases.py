"""Running a batch of cases, and recording all that can be seen of each."""

import copy
import itertools
import reprlib
from dataclasses import dataclass

import torch
from torch import nn

from magi_compiler.verification.contents import flatten
from sweep.placements import PLACEMENTS, mapped, without_gaps


@dataclass(frozen=True, eq=False)
class Case:
    sample: object
    placement: str
    layout: str  # "as sampled", "transposed" or "with gaps"
    with_gradients: bool
    in_place: bool
    up_to_sign: bool  # the results are unique only up to a sign or a phase

    def __str__(self):
        args, kwargs = mapped(_Shown, (self.sample.args, self.sample.kwargs))
        text = ", ".join([*map(_brief, args), *(f"{name}={_brief(value)}" for name, value in kwargs.items())])
        module = " ".join(repr(self.sample.callee).split())[:120] if isinstance(self.sample.callee, nn.Module) else ""
        mode = "with gradients" if self.with_gradients else "in inference"
        return f"{self.placement} the cut, {'in place, ' * self.in_place}{mode}, {self.layout}: {module}({text})"


class _Shown:
    def __init__(self, tensor):
        self.text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    def __repr__(self):
        return self.text


_brief = reprlib.repr


def tensors_in(value):
    return [each for each in flatten({"": value}).values() if isinstance(each, torch.Tensor)]


class Operands:
    """A fresh copy of a case's sample, laid out as the case asks."""

    def __init__(self, case, in_float64):
        self.case, self.in_float64, self.leaves = case, in_float64, []
        self.callee = case.sample.callee
        if isinstance(self.callee, nn.Module):
            self.callee = copy.deepcopy(self.callee).double() if in_float64 else copy.deepcopy(self.callee)
            self.leaves += self.callee.parameters()
        self.values = mapped(self._copy, (case.sample.args, case.sample.kwargs))
        self.has_gaps = case.layout == "with gaps"
        self.passed = mapped(without_gaps, self.values) if self.has_gaps and case.placement == "before" else self.values

    def _copy(self, original):
        tensor = original.detach().clone()
        if self.in_float64 and (tensor.is_floating_point() or tensor.is_complex()):
            tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
        if self.case.layout == "with gaps":
            tensor = torch.stack([torch.zeros_like(tensor), tensor], -1)
        elif self.case.layout == "transposed":
            dims = tuple(reversed(range(tensor.dim())))
            tensor = tensor.permute(dims).contiguous().permute(dims).clone()
        if not (original.requires_grad and self.case.with_gradients):
            return tensor
        self.leaves.append(tensor.requires_grad_())
        return tensor.clone() if self.case.in_place else tensor  # a leaf may not be written to


def observe(function, cases, in_float64=False):
    """Call `placed`, compiled or not. Returns a dict of values for each case, and the generator's state."""
    cases = sorted(cases, key=lambda case: PLACEMENTS.index(case.placement))
    operands = [Operands(case, in_float64) for case in cases]
    calls = [
        [(each.callee, each.passed, each.has_gaps) for each in operands if each.case.placement == placement]
        for placement in PLACEMENTS
    ]
    torch.default_generator.manual_seed(1)
    with torch.set_grad_enabled(cases[0].with_gradients):
        *groups, _ = function(*calls, torch.ones(1))
    generator, seen = torch.get_rng_state(), {}
    for each, (result, read, made) in zip(operands, itertools.chain(*groups), strict=True):
        buffers = dict(each.callee.named_buffers()) if isinstance(each.callee, nn.Module) else None
        parts = {"result": result, "read": read, "operands": made, "arguments": each.values, "buffers": buffers}
        seen[each.case] = flatten(parts)
        seen[each.case]["aliases"] = aliases(seen[each.case])
    if cases[0].with_gradients:
        _add_gradients(operands, seen)
    return seen, generator


def aliases(values):
    """The groups of paths whose tensors share memory."""
    groups = {}
    for path, value in values.items():
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta and value.numel():
            groups.setdefault(value.untyped_storage().data_ptr(), []).append(path)
    return sorted(group for group in groups.values() if len(group) > 1)


def _add_gradients(operands, seen):
    """One backward serves all the cases, as they share no leaf."""
    losses = []
    for case, values in seen.items():
        generator = torch.Generator().manual_seed(2)
        for path, value in values.items():
            if isinstance(value, torch.Tensor) and value.requires_grad and path.startswith(("result", "read")):
                value = value.to_dense().abs() if case.up_to_sign else value.to_dense()
                value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
                losses.append((value * torch.randint(1, 9, value.shape, generator=generator) / 4).sum())
    if losses:
        torch.autograd.backward(losses)
    for each in operands:
        seen[each.case].update({f"gradient {index}": leaf.grad for index, leaf in enumerate(each.leaves)})
