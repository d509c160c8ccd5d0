"""Guessing which modules of a model are repeats of one layer, and so are worth tracing only once."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy


class Census:
    """Counts the modules of each kind: those with the same classes and shapes of weights all the way down."""

    def __init__(self) -> None:
        self._kinds: dict[int, tuple[Any, int]] = {}  # by the id of the module, which is kept alive
        self._counts: collections.Counter[int] = collections.Counter()
        self._inner: dict[int, int] = {}

    def add(self, owner: Any) -> None:
        """Count a module, or the modules in a list or a tuple, and all inside them."""
        for each in owner if type(owner) in (list, tuple) else [owner]:
            if isinstance(each, torch.nn.Module):
                self.kind_of(each)

    def kind_of(self, module: Any) -> int:
        if id(module) not in self._kinds:
            self._kinds[id(module)] = (module, 0)  # a module may hold its owner
            weights = vars(module).get("_parameters", {}).values()
            shapes = tuple(each.shape for each in weights if type(each) is torch.nn.Parameter and not is_lazy(each))
            kind = hash((type(module), shapes, *map(self.kind_of, _children(module))))
            self._kinds[id(module)] = (module, kind)
            self._counts[kind] += 1
        return self._kinds[id(module)][1]

    def is_layer(self, module: Any, calls: int) -> bool:
        """Whether a module's trace is worth reusing: it repeats, at least as often as any block inside it does.

        The blocks inside a module that is being recorded cannot be reused themselves.
        """
        kind = self.kind_of(module)
        repeats = max(self._counts[kind], calls)
        if repeats > 1 and kind not in self._inner:
            blocks = (self.kind_of(each) for each in _descendants(module, set()) if _children(each))
            self._inner[kind] = max(collections.Counter(blocks).values(), default=0)
        return repeats > 1 and repeats >= self._inner[kind]


def _children(module: Any) -> list[Any]:
    children = vars(module).get("_modules")
    return [each for each in children.values() if each is not None] if isinstance(children, dict) else []


def _descendants(module: Any, met: set[int]) -> Iterator[Any]:
    for child in _children(module):
        if id(child) not in met:
            met.add(id(child))
            yield child
            yield from _descendants(child, met)
