"""Checking that a compiled piece's outputs share memory with its inputs, and with each other, just as eager's do.

A compiler may answer `x + 0` with `x` itself, or two equal results with one tensor. Their values are right, but a later
write to one would change the other. Generated code aliases alike on every call, so only the first is checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler import tensors
from magi_compiler._torch.memory import storage_id
from magi_compiler.errors import warn
from magi_compiler.runtime.functions import PieceFunction


def checked_once(
    function: PieceFunction, owners: Sequence[int], name: str, settle: Callable[[PieceFunction], None]
) -> PieceFunction:
    """Wrap `function` to check aliasing on its first call, and then pass `settle` the function for later calls.

    For each output, `owners` gives the position in `[*inputs, *outputs]` of the first value that shares its memory.
    """
    settled: list[PieceFunction] = []

    def first_call(args: list[Any]) -> Sequence[Any]:
        if settled:
            return settled[0](args)
        inputs = list(args)  # held, so that no output can be given the address of one that was freed
        outputs = function(args)
        to_copy, loses_a_view = _wrong_aliases([*inputs, *outputs], owners)
        if loses_a_view:
            warn(
                f"{name} returns a copy where eager returns a view, so a write to one will not reach the other. "
                "Fix the backend, or have its `supports` decline that view."
            )
        settled.append((lambda args: _with_copies(function(args), to_copy)) if to_copy else function)
        settle(settled[0])
        return _with_copies(outputs, to_copy) if to_copy else outputs

    return first_call


def unshared(function: PieceFunction, owners: Sequence[int]) -> PieceFunction:
    """Wrap `function` so that every call copies the outputs that alias something they would not alias in eager."""

    def call(args: list[Any]) -> Sequence[Any]:
        inputs, outputs = list(args), function(args)
        return _with_copies(outputs, _wrong_aliases([*inputs, *outputs], owners)[0])

    return call


def _wrong_aliases(values: list[Any], owners: Sequence[int]) -> tuple[dict[int, list[int]], bool]:
    """Map each output that wrongly aliases an earlier value to the later outputs that are views of it.

    Also returns whether any output is a copy where eager's is a view.
    """
    storages = [storage_id(value) if tensors.has_memory(value) else None for value in values]
    inputs = len(values) - len(owners)
    to_copy: dict[int, list[int]] = {}
    loses_a_view = False
    for position, owner in enumerate(owners, inputs):
        if storages[position] is None or storages[owner] is None:
            continue
        if owner == position and storages[position] in storages[:position]:
            to_copy[position - inputs] = []
        elif storages[position] != storages[owner]:
            loses_a_view = True
        elif owner - inputs in to_copy:
            to_copy[owner - inputs].append(position - inputs)
    return to_copy, loses_a_view


def _with_copies(outputs: Sequence[Any], to_copy: dict[int, list[int]]) -> list[Any]:
    outputs = list(outputs)
    for first, views in to_copy.items():
        if not views and outputs[first].is_contiguous():
            outputs[first] = outputs[first].clone()
            continue
        group = [outputs[position] for position in (first, *views)]
        start = min(each.storage_offset() for each in group)
        end = max(each.storage_offset() + tensors.span(each) for each in group)
        base = group[0].as_strided((end - start,), (1,), start).clone()
        for position, each in zip((first, *views), group, strict=True):
            outputs[position] = base.as_strided(each.shape, each.stride(), each.storage_offset() - start)
    return outputs
