"""Telling when a call whose compiled code raised an error can be made again eagerly.

Compiled code applies its Python side effects once all its tensor work is done, and omits most `except` handlers. If
that work has changed nothing, an eager call gives the side effects up to the error, the handlers, and eager's own
exception.
"""

import traceback
from collections.abc import Callable
from typing import Any

from magi_compiler._torch.dispatch_modes import has_saved_tensor_hooks
from magi_compiler.errors import MagiError
from magi_compiler.runtime.check.memory import is_out_of_memory
from magi_compiler.runtime.dispatch import MISS

IS_REPEATABLE = "magi_is_repeatable"  # a global of the glue's function
_OF_VALUES = (RuntimeError, IndexError, ValueError, ArithmeticError)
_FREED_STORAGE = "which was freed or replaced"  # from kernels/cpu/common/storages.h. Eager may crash on such a tensor


def attempt(run: Callable[..., Any], *args: Any) -> Any:
    """Call a dispatcher or a variant. Returns `MISS` for an error after which the call can be made again."""
    try:
        return run(*args)
    except Exception as error:
        if not can_repeat_eagerly(error):
            raise
    return MISS


def can_repeat_eagerly(error: Exception) -> bool:
    """Whether the call can be retried eagerly: an op raised the error inside a graph that has no side effects."""
    if not isinstance(error, _OF_VALUES) or isinstance(error, MagiError) or is_out_of_memory(error):
        return False
    if has_saved_tensor_hooks() or _FREED_STORAGE in str(error):
        return False
    scopes = (frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((scope[IS_REPEATABLE] for scope in scopes if IS_REPEATABLE in scope), False)  # type: ignore[no-any-return]
