"""Guessing which lists of ints in a call hold sizes, such as the tokens for each expert or for each rank.

Dynamo makes an int dynamic only once it has changed, so a list may cost a trace for each of its items. A list is taken
to hold sizes if it adds up to the size of a dynamic dim, or contains one. The `max_seqlen` that goes with
attention over packed sequences varies with them too. A wrong guess is only slower.
"""

import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from magi_compiler.compiler.miss import Miss

_MAX_DEPTH = 3
_LONGEST_SEQUENCE = r"(?!L\['self').*[.']max_seqlen(_q|_k|_kv)?('\])?$"


def patterns(miss: Miss, varying: Iterable[tuple[torch.Tensor, int]], static_sizes: Collection[int]) -> list[str]:
    """Patterns for Dynamo's `dynamic_sources` that match the lists of sizes. `varying` are the dynamic dims."""
    sizes = {tensor.shape[dim] for tensor, dim in varying} - {0, 1, *static_sizes}
    arguments = dict(zip(miss.signature.names[1:], miss.roots[1:], strict=True))
    names = {name for name, value in _named_values(arguments, 0) if _holds_sizes(value, sizes)} if sizes else set()
    # Dynamo spells an item as L['counts'][0], L['routing'].counts[0] or L['kwargs']['counts'][0].
    items = [rf".*[.']{name}('\])?\[\d+\]$" for name in sorted(names)]
    return [*items, _LONGEST_SEQUENCE] if sizes else []


def _holds_sizes(value: Any, sizes: set[int]) -> bool:
    """Whether the value is a list of ints that sums to or has one of `sizes`. Tuples, often shapes, stay constant."""
    if type(value) is not list or not all(type(item) is int and item >= 0 for item in value):
        return False
    return sum(value) in sizes or not sizes.isdisjoint(value)


def _named_values(members: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each argument, and of the members of dicts and non-callable objects in it."""
    for name, value in list(members.items()):
        if not (isinstance(name, str) and name.isidentifier()):
            continue
        yield name, value
        if depth < _MAX_DEPTH and not (callable(value) or isinstance(value, torch.Tensor | types.ModuleType)):
            inner = value if type(value) is dict else getattr(value, "__dict__", None)
            if type(inner) is dict:
                yield from _named_values(inner, depth + 1)
