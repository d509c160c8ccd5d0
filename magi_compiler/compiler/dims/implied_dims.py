"""Guessing which other sizes vary along with those that are named, by the user or by a convention.

A wrong guess is only slower. Each would otherwise cost a trace of its own when it first changes:

- A dim of an integer or boolean argument, such as positions or a mask, that is as long as a named dim.
- An int called `...len` or `...length` in an argument object, such as a KV cache, and that object's dims of that size.
"""

import re
import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from magi_compiler import containers

_LENGTH = re.compile(r"(\w+_)?(len|length)")
_MAX_DEPTH = 5


@dataclass
class ImpliedDims:
    dims: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    lengths: set[str] = field(default_factory=set)  # the names of the int attributes


def guess(named: Sequence[tuple[torch.Tensor, int]], arguments: Sequence[Any]) -> ImpliedDims:
    found = ImpliedDims()
    sizes = {tensor.shape[dim] for tensor, dim in named}
    if not sizes:
        return found
    for owner in filter(_is_plain_object, containers.reachable([arguments], _members, _MAX_DEPTH)):
        lengths = {name: size for name, size in vars(owner).items() if type(size) is int and _LENGTH.fullmatch(name)}
        found.lengths.update(lengths)
        sizes.update(lengths.values())
        for tensor in (each for each in vars(owner).values() if isinstance(each, torch.Tensor)):
            found.dims += _dims_among(tensor, set(lengths.values()))
    settled = {id(tensor) for tensor, _ in named}
    for tensor in containers.tensors_in(arguments):
        if not (tensor.is_floating_point() or tensor.is_complex() or id(tensor) in settled):
            found.dims += _dims_among(tensor, sizes)
    return found


def _dims_among(tensor: torch.Tensor, sizes: set[int]) -> list[tuple[torch.Tensor, int]]:
    shape = () if tensor.is_nested else tensor.shape
    return [(tensor, dim) for dim, size in enumerate(shape) if size > 1 and size in sizes]


def _is_plain_object(value: Any) -> bool:
    """Whether the value is an instance with a `__dict__`, and is no container, tensor, module or callable."""
    is_other = callable(value) or isinstance(value, dict | list | tuple | torch.Tensor | types.ModuleType)
    return not is_other and type(getattr(value, "__dict__", None)) is dict


def _members(value: Any) -> list[Any]:
    if callable(value):
        return []
    return list((vars(value) if _is_plain_object(value) else containers.children(value)).values())
