"""Serialisable descriptions of the calls of Python's `random` in traced code.

The bytecode that Dynamo generates makes them all before the graph runs, through a closure that has no name. So stored
code holds a recipe, from which `from_recipe` builds an equivalent function.
"""

import inspect
import random
import types
from collections.abc import Callable
from typing import Any

from magi_compiler._torch.names import word_in

_CLOSURE = word_in("torch._dynamo.output_graph", "_gen_rand_values")

Recipe = tuple[tuple[str, tuple[Any, ...], dict[str, Any]], ...]  # each function of `random`, with its arguments


def recipe_of(value: Any) -> Recipe | None:
    """List the calls in Dynamo's closure, or return None for other values and for calls on another generator."""
    if not isinstance(value, types.FunctionType) or value.__name__ != _CLOSURE:
        return None
    [calls] = inspect.getclosurevars(inspect.unwrap(value)).nonlocals.values()
    if any(getattr(random, getattr(function, "__name__", ""), None) != function for function, _, _ in calls):
        return None
    return tuple((function.__name__, tuple(args), dict(kwargs)) for function, args, kwargs in calls)


def from_recipe(recipe: Recipe) -> Callable[[], list[Any]]:
    calls = [(getattr(random, name), args, kwargs) for name, args, kwargs in recipe]
    return lambda: [function(*args, **kwargs) for function, args, kwargs in calls]
