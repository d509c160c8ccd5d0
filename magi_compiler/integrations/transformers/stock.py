"""Telling whether the parts of `generate()` are transformers' own code, or a user or a model has replaced them."""

import sys
import types
from collections.abc import Callable
from typing import Any

# Tests whether the model's method of this name is transformers' own (for `forward`, its class's). A wrapper of ours
# counts too, if it has no side effect before it runs the deferred wait for the GPU (`waits.py`).
IsUnchanged = Callable[[str], bool]


def home() -> Any:
    """The module that defines `generate()`."""
    return sys.modules["transformers.generation.utils"]


def inherits(model: Any, name: str) -> bool:
    """Whether the model's class has this method from `GenerationMixin`, where nobody has replaced it."""
    method = getattr(type(model), name)
    return method is getattr(home().GenerationMixin, name) and is_stock(method)


def is_stock(function: Any) -> bool:
    """Whether the function and its decorators are all the code of transformers or torch."""
    if type(function) is not types.FunctionType:
        return False
    is_theirs = function.__globals__.get("__name__", "").startswith(("transformers.", "torch."))
    return is_theirs and ("__wrapped__" not in vars(function) or is_stock(vars(function)["__wrapped__"]))


def is_plain(value: Any, name: str) -> bool:
    """Whether the value's exact class is transformers' class of this name, with its original `__call__`."""
    return type(value) is getattr(home(), name) and is_stock(type(value).__call__)
