"""The private members of modules, tensor subclasses and functions that we use. Nothing here imports Dynamo."""

import sys
from typing import Any

from magi_compiler._torch.names import name_in, word_in

SUBMODULES, PARAMETERS, BUFFERS = (
    name_in("torch.nn:Module()", name) for name in ("_modules", "_parameters", "_buffers")
)
APPLY = name_in("torch.nn:Module", "_apply")  # through which `.to()` and `.cuda()` convert a module's tensors

INLINE = word_in("torch._dynamo.variables.builder", "_torchdynamo_inline")  # what Dynamo traces in a wrapper's place
DYNAMO_MARKS = word_in("torch._dynamo.eval_frame", "_torchdynamo")  # how the names of its marks on a function begin

_FLATTEN = word_in("torch.utils._python_dispatch", "__tensor_flatten__")
_INDUCTOR_SETTINGS = "torch._inductor." + name_in("torch._inductor", "config")


def flattened(tensor: Any) -> tuple[list[Any], Any] | None:
    """The tensors inside a sharded or quantised one, and the rest of its state. None for any other value."""
    if not hasattr(tensor, _FLATTEN) or isinstance(tensor, type):
        return None
    names, state = getattr(tensor, _FLATTEN)()
    return [getattr(tensor, name) for name in names], state


def chosen_compilers() -> Any:
    """Inductor's setting for the C++ compiler, or None if nobody has imported its settings."""
    settings = sys.modules.get(_INDUCTOR_SETTINGS)
    return settings and settings.cpp.cxx
