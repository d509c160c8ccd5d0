"""Finding the non-reentrant `torch.utils.checkpoint` that the present thread is inside, from its saved-tensor hooks."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from magi_compiler._torch.names import name_in, word_in
from magi_compiler._torch.versions import private

_MODULE = "torch.utils.checkpoint"
_FORWARD, _RECOMPUTATION = name_in(_MODULE, "_checkpoint_hook"), name_in(_MODULE, "_recomputation_hook")
# Variables in the closures of their pack hooks.
_FRAME, _WEAK_FRAME, _BACKWARD = (word_in(_MODULE, name) for name in ("frame", "target_frame_ref", "gid"))

innermost_hooks: Callable[[bool], Any] = private("_C._autograd._top_saved_tensors_default_hooks")


class CheckpointRun(NamedTuple):
    """One run of the function given to `torch.utils.checkpoint`: its forward, or a recomputation in backward."""

    notes: dict[Any, Any]  # shared by the forward and all its recomputations, and freed with them
    backward: Any  # the id of the backward that is recomputing it, or None in forward


def current_run() -> CheckpointRun | None:
    if (hooks := innermost_hooks(False)) is None:
        return None
    pack = inspect.unwrap(hooks[0])
    owner = getattr(pack, "__qualname__", "").partition(".")[0]
    if owner not in (_FORWARD, _RECOMPUTATION) or pack.__module__ != _MODULE:
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    frame = cells[_FRAME].cell_contents if owner == _FORWARD else cells[_WEAK_FRAME].cell_contents()
    backward = None if owner == _FORWARD else cells[_BACKWARD].cell_contents
    return CheckpointRun(vars(frame).setdefault("_magi_notes", {}), backward)
