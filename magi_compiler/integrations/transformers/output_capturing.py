"""Installing the hooks behind `output_hidden_states` and `output_attentions` before a trace.

transformers installs them under a lock, which cannot be traced, in the first call that needs them. Once a trace has
stopped there, we call the library's own installer and trace again, and so have one graph.
"""

import sys
import types
from collections.abc import Iterable
from typing import Any

from torch import nn

_HOME = "transformers.utils.output_capturing"
_INSTALLER = "maybe_install_capturing_hooks"
_IS_DONE = "_output_capturing_hooks_installed"
_REGISTRY = "_CAN_RECORD_REGISTRY"


def is_installing(stack: Iterable[Any]) -> bool:
    """Whether a graph break with this stack happened while transformers was installing its output hooks."""
    return any(place.module == _HOME and place.text.startswith(f"{_INSTALLER}(") for place in stack)


def install(arguments: Iterable[Any]) -> bool:
    """Install the hooks of the models among the arguments, outermost first. Returns whether any lacked them."""
    if (home := sys.modules.get(_HOME)) is None:
        return False
    modules = (each for value in arguments if isinstance(value, nn.Module) for each in value.modules())
    waiting = [each for each in modules if not getattr(each, _IS_DONE, False) and _captures(type(each).forward, home)]
    for model in waiting:
        getattr(home, _INSTALLER)(model)
    return any(getattr(each, _IS_DONE, False) for each in waiting)


def registries() -> dict[str, dict[Any, Any]]:
    """Copy transformers' global registries of capturable outputs, by dotted name.

    Building a model fills them, so a process that only unpickles the model lacks their entries.
    """
    registry = getattr(sys.modules.get(_HOME), _REGISTRY, None)
    return {f"{_HOME}:{_REGISTRY}": dict(registry)} if isinstance(registry, dict) else {}


def must_stay_whole(function: types.FunctionType) -> bool:
    """Whether the function is one of transformers' for capturing outputs, which must not be split at a graph break.

    Once traced, such a function keeps state in a global that other threads would see.
    """
    return function.__globals__.get("__name__") == _HOME


def _captures(function: Any, home: Any) -> bool:
    """Whether the function has transformers' decorator that installs the hooks for capturing outputs."""
    while function is not None:
        if getattr(function, "__globals__", None) is vars(home) and _INSTALLER in function.__code__.co_names:
            return True
        function = getattr(function, "__wrapped__", None)
    return False
