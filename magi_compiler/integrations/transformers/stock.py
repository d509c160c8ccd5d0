"""Telling whether the parts of `generate()` are transformers' own code, or a user or a model has replaced them."""

import sys
import types
from collections.abc import Callable
from typing import Any

# Whether a method of the model is the stock one (for `forward`, its class's), or a wrapper of ours that
# has no effect before it settles a wait.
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
    """Whether the value is of the class of this name in `home()`, whose `__call__` nobody has replaced."""
    return type(value) is getattr(home(), name) and is_stock(type(value).__call__)
