"""Delaying a fork while another thread imports the compiler.

The child would get half-imported modules, with their import locks held by a thread that it lacks. All else that a
compile has under way is undone in the child, by `_torch/patches.py`.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 30  # the import may itself be waiting for the thread that forks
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
    deadline, own = time.monotonic() + _PATIENCE_SECONDS, threading.get_ident()
    while any(thread != own and _is_importing(thread) for thread in list(_threads)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _forget_other_threads() -> None:
    _threads[:] = [thread for thread in _threads if thread == threading.get_ident()]


os.register_at_fork(before=_wait, after_in_child=_forget_other_threads)
