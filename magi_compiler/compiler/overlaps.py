"""Noticing that another thread compiled while this one checked guards.

Torch's tracers replace `Module.__call__` for the whole process as they run. Guards fail meanwhile, so such a miss is
looked up again.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Compiles:
    threads: list[int] = []  # the one that holds the compile lock, if any
    ended = 0


os.register_at_fork(after_in_child=_Compiles.threads.clear)


@contextmanager
def compiling() -> Iterator[None]:
    """Count the block as a compile. The caller holds the compile lock."""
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
    """Whether another thread has compiled since the mark. If it is still doing so, wait for it first."""
    if _Compiles.threads[:] in ([], [threading.get_ident()]):
        return _Compiles.ended != start
    from magi_compiler._torch.dynamo import isolation

    with isolation.compile_lock():
        return True
