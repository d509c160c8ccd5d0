"""Keeping a compile from disturbing the other threads of the process.

`os.fork` waits while another thread is importing the compiler. The child would otherwise get half-imported modules,
with their import locks held by a thread that it lacks. `_torch/undo.py` undoes the rest of a compile in the child.

A guard check that overlaps a compile is repeated. Torch's tracers replace `Module.__call__` for the whole process as
they run, which makes guards fail meanwhile.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_FORK_WAIT_SECONDS = 30  # the import may itself be waiting for the thread that forks
_threads: list[int] = []  # the threads that are loading or compiling a program


@contextmanager
def waiting_for_imports() -> Iterator[None]:
    _threads.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _threads.remove(thread)


def _is_importing(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _wait() -> None:
    deadline, own = time.monotonic() + _FORK_WAIT_SECONDS, threading.get_ident()
    while any(thread != own and _is_importing(thread) for thread in list(_threads)) and time.monotonic() < deadline:
        time.sleep(0.01)


class _Compiles:
    threads: list[int] = []  # the one that holds the compile lock, if any
    ended = 0


@contextmanager
def compiling() -> Iterator[None]:
    """Record that this thread is compiling, for `waited_since`. The caller must hold the compile lock."""
    _Compiles.threads[:], before = [threading.get_ident()], list(_Compiles.threads)
    try:
        yield
    finally:
        _Compiles.ended += 1
        _Compiles.threads[:] = before


def mark() -> int:
    """The number of compiles that have ended. Take it before a look-up, and pass it to `waited_since` afterwards."""
    return _Compiles.ended


def waited_since(start: int) -> bool:
    """Whether another thread has compiled since `mark` returned `start`. Waits for a compile that is under way."""
    if _Compiles.threads[:] in ([], [threading.get_ident()]):
        return _Compiles.ended != start
    from magi_compiler._torch.dynamo import isolation

    with isolation.compile_lock():
        return True


def _forget_other_threads() -> None:
    _threads[:] = [thread for thread in _threads if thread == threading.get_ident()]
    _Compiles.threads.clear()


os.register_at_fork(before=_wait, after_in_child=_forget_other_threads)
