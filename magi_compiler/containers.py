"""Walking nested values: finding or replacing the tensors in containers, and searching graphs of objects."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


def children(value: Any) -> dict[Any, Any]:
    """The items of a tuple, list, dict or dataclass, by index, key or field name. Empty for any other value."""
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module | torch.Tensor):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)}
    return {}


def tensors_in(value: Any, outer: tuple[int, ...] = ()) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists, dicts and dataclasses, in order and with repeats.

    `outer` has the ids of the containers around the value, so that one that holds itself is entered only once.
    """
    if isinstance(value, torch.Tensor):
        return [value]
    items = value if isinstance(value, tuple | list) else children(value).values()
    if not items or id(value) in outer:
        return []
    outer = (*outer, id(value))
    return [tensor for item in items for tensor in tensors_in(item, outer)]


def tensors_by_path(value: Any, path: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor that `tensors_in` would find, with its dotted path, such as `batch.0`."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif id(value) not in outer:
        for key, child in children(value).items():
            yield from tensors_by_path(child, f"{path}.{key}" if path else str(key), (*outer, id(value)))


def reachable(roots: Iterable[Any], inside: Callable[[Any], Iterable[Any]], depth: float = math.inf) -> Iterator[Any]:
    """Search breadth first from `roots`, and yield each object once. `inside` gives an object's neighbours.

    The search goes at most `depth` steps from a root.
    """
    seen: dict[int, Any] = {}  # it holds the objects, so that no id is used again
    level = roots
    while depth >= 0:
        new = []
        for value in level:
            if id(value) not in seen:
                seen[id(value)] = value
                new.append(value)
                yield value
        if not new:
            return
        level, depth = itertools.chain.from_iterable(map(inside, new)), depth - 1


def write(container: Any, items: dict[Any, Any]) -> None:
    """Replace the contents of a list, dict or dataclass with `items`, in place."""
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, dict):
        for key in container.keys() - items.keys():
            del container[key]
        for key, item in items.items():
            container[key] = item
    else:
        for key, item in items.items():
            object.__setattr__(container, key, item)  # it may be frozen


class Mapped:
    """Maps a function over the tensors in nested containers, like `tree_map`, and preserves aliasing.

    A tensor that appears twice is mapped once. A container is copied, with its type, only if one of its items changes.
    """

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._function = function
        self.results: dict[int, tuple[Any, Any]] = {}  # (old, new), by the id of the old

    def __call__(self, value: Any) -> Any:
        if id(value) not in self.results:
            self.results[id(value)] = (value, value)  # for a container that holds itself
            made = self._function(value) if isinstance(value, torch.Tensor) else self._container(value)
            self.results[id(value)] = (value, made)
        return self.results[id(value)][1]

    def _container(self, value: Any) -> Any:
        old = children(value)
        new = {key: self(child) for key, child in old.items()}
        if all(new[key] is child for key, child in old.items()):
            return value
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(new.values())
        write(made := copy.copy(value), new)
        return made


def modules_held_by(value: Any) -> dict[str, torch.nn.Module]:
    """The child modules of a module, or the modules among any other object's attributes, by name."""
    if isinstance(value, torch.nn.Module):
        return dict(value.named_children())
    return {name: each for name, each in getattr(value, "__dict__", {}).items() if isinstance(each, torch.nn.Module)}
