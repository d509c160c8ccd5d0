"""Keeping a stateful object, such as a KV cache, out of a *template*: the trace of a layer that its repeats copy.

Each layer uses another part of a cache, so what the cache does cannot be copied. The layer gets a stand-in for it. Each
attribute load or call on a stand-in is traced again for every layer, and is a `RetracedCall` in the template. So that
`self.layer_idx` may differ too, a module's ints are stand-ins for as long as they are only passed to such calls.

A stand-in is a lazy variable. Dynamo realises those before it depends on them, which is how any other use is noticed.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import UserDefinedObjectVariable
from torch._dynamo.variables.lazy import LazyCache, LazyVariableTracker

from magi_compiler._torch.dynamo.layer_reuse.paths import Diverged
from magi_compiler._torch.dynamo.layer_reuse.structures import is_lazy, known

_VALUES = (torch.nn.Module, torch.Tensor, enum.Enum, tuple, list, dict, set, frozenset, int, float, str)


class _Cache(LazyCache):
    def __init__(self, variable: Any, on_use: Callable[[], None]) -> None:
        self.variable, self.on_use, self.is_used = variable, on_use, False
        self.vt, self.source = None, variable.source

    def realize(self) -> None:
        self._use()
        self.vt = self.variable.realize()

    @property
    def value(self) -> Any:  # type: ignore[override]
        """The real value, which Dynamo peeks at to learn the type of a lazy variable. That counts as a use."""
        self._use()
        if "value" not in vars(variable := self.variable.realize()):  # such as a list or an iterator
            raise Diverged
        return variable.value

    def _use(self) -> None:
        self.is_used = True
        self.on_use()


class StandIn(LazyVariableTracker):
    """A lazy variable that wraps a real one, and calls `on_use` if Dynamo looks at it."""

    _cache: _Cache

    @classmethod
    def of(cls, variable: Any, on_use: Callable[[], None]) -> "StandIn":
        return cls(_Cache(variable, on_use), source=variable.source)

    def behind(self) -> Any:
        return self._cache.variable

    def is_unused(self) -> bool:
        return not self._cache.is_used

    def retire(self) -> None:
        """Resolve the stand-in to its real variable, wherever it has been stored."""
        self._cache.on_use = lambda: None
        self.realize()


class StandIns:
    """The stand-ins of one recording. `on_opened` is called if Dynamo looks at that of an object."""

    def __init__(self, on_opened: Callable[[], None]) -> None:
        self.made: list[StandIn] = []
        self._objects: set[int] = set()  # the ids of those that are not ints
        self._on_opened = on_opened

    def for_object(self, variable: Any) -> StandIn:
        self.made.append(made := StandIn.of(variable, self._on_opened))
        self._objects.add(id(made))
        return made

    def for_int(self, variable: Any) -> StandIn:
        self.made.append(made := StandIn.of(variable, lambda: None))
        return made

    def is_object(self, variable: Any) -> bool:
        return id(variable) in self._objects


def may_hold_state(variable: Any) -> bool:
    """Whether the variable gets a stand-in: any object but a value, a container, a module or a function."""
    if is_lazy(variable := known(variable)):
        value = variable.peek_value()
        return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, _VALUES))
    return type(variable) is UserDefinedObjectVariable and not isinstance(variable.value, _VALUES)


def is_int(variable: Any) -> bool:
    variable = known(variable)
    return type(variable.peek_value() if is_lazy(variable) else vars(variable).get("value")) is int
