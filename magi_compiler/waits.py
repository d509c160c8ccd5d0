"""Putting off a wait for the GPU until the next compiled call is about to launch its first kernel.

A loop that waits for one step's result before it makes the next call leaves the GPU idle while the host checks guards
and prepares buffers. None of that work has an effect, so it can come before the wait. If the result shows that the
call must not be made, the wait raises an exception, which abandons the call.
"""

import contextvars
from collections.abc import Callable
from typing import Any

_wait = contextvars.ContextVar[Callable[[], None] | None]("magi_compiler_wait", default=None)
pending = _wait.get
defer = _wait.set


def settle() -> None:
    """Run this thread's deferred wait for the GPU, if it has one. Call this before anything that has a side effect."""
    if (wait := pending()) is not None:
        defer(None)
        wait()


def settling_first(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        settle()
        return function(*args)

    return call
