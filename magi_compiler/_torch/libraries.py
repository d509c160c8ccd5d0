"""What a trace should know of other libraries: what they set up on their first call, and which names vary.

A trace that saw the set-up would serve only a first call, and one that did not would miss in a new process. So it is
done ahead of the call. These are hints: the guards still check all that the trace read.
"""

import sys
import types
from collections.abc import Callable

import torch


def _einops_backend(backends: types.ModuleType) -> None:
    """Fill einops' cache of backends, which otherwise gains an entry when it first meets each class of array."""
    if (get_backend := getattr(backends, "get_backend", None)) is not None:
        tensor = torch.empty(0, device="cpu")
        get_backend(tensor)
        get_backend(torch.nn.Parameter(tensor))


_SET_UPS: dict[str, Callable[[types.ModuleType], None]] = {"einops._backends": _einops_backend}


def set_up(*names: str) -> None:
    """Run the first-call set-up of the named modules, or by default of all. Modules not yet imported are skipped."""
    for name in names or _SET_UPS:
        if name in _SET_UPS and name in sys.modules:
            _SET_UPS[name](sys.modules[name])


def key_attributes() -> tuple[str, ...]:
    """The attributes in which a library keeps a name that differs between calls, and only selects among weights."""
    return ("active_adapter", "_active_adapter") if "peft" in sys.modules else ()
