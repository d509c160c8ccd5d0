"""Helpers for all the integrations: `Hint`, and tests of which library an object comes from."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from magi_compiler import containers


class Hint(NamedTuple):
    """A hint that one dim of a tensor argument will vary between calls, and so should be traced as dynamic."""

    tensor: torch.Tensor
    dim: int
    may_be_one: bool = False  # size 1 is usual, and should share the program of the larger sizes
    any_layout: bool = False
    is_static: bool = False  # it takes few sizes, each of which is better served by a program of its own


def dims_of_media(arguments: Mapping[str, Any], names: Iterable[str]) -> Iterator[Hint]:
    """Yield a hint for each dim of the named audio, image and video arguments, except a last dim of features.

    The channels get a hint too, which is harmless, since the weights' shapes make them static.
    """
    for name in names:
        for tensor in containers.tensors_in(arguments.get(name)):
            if not (tensor.is_nested or isinstance(tensor, torch.nn.Parameter)):
                has_width = tensor.dim() in (2, 3) and name not in ("sample", "input_values") and "mask" not in name
                yield from (Hint(tensor, dim) for dim in range(tensor.dim() - has_width))


def hooked_module(function: Any) -> torch.nn.Module | None:
    """Return the module behind a `forward` that a diffusers or Accelerate hook has replaced by a partial, or None."""
    bound = function.args if isinstance(function, functools.partial) else ()
    return bound[0] if bound and isinstance(bound[0], torch.nn.Module) else None


def is_from(value: Any, module: str) -> bool:
    """Whether the value's class, or one of its bases, is defined in the module of this name."""
    return any(base.__module__ == module for base in type(value).__mro__)


def library_of(function: Any) -> str:
    """The name of the top-level package that defines a function."""
    return str(getattr(function, "__module__", "")).partition(".")[0]
