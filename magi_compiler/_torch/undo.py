"""Changes to global state that last for one block or call. A change to torch's own code belongs in `patches.py`."""

import gc
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_open: dict[object, tuple[int, Callable[[], None]]] = {}  # each open block's thread and undo, the oldest first


@contextmanager
def undone_in_forks(undo: Callable[[], None]) -> Iterator[None]:
    """Call `undo` in any child that another thread forks during the block, since the block never ends there."""
    token = object()
    _open[token] = (threading.get_ident(), undo)
    try:
        yield
    finally:
        _open.pop(token, None)


def _undo_other_threads() -> None:
    for token, (thread, undo) in reversed(list(_open.items())):
        if thread != threading.get_ident():
            del _open[token]
            undo()


os.register_at_fork(after_in_child=_undo_other_threads)


@contextmanager
def undone(undo: Callable[[], None]) -> Iterator[None]:
    """Call `undo` as the block ends, and in a child that another thread forks meanwhile. It may be called twice."""
    with undone_in_forks(undo):
        try:
            yield
        finally:
            undo()


class PerThread(threading.local):
    """A `value` of which each thread has its own, first made by `make`."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.value = make()

    def set_during(self, function: Callable[..., Any], value: Any) -> Callable[..., Any]:
        """Wrap a function so that, while it runs, the thread that calls it has this value."""

        def call(*args: Any, **kwargs: Any) -> Any:
            before, self.value = self.value, value
            try:
                return function(*args, **kwargs)
            finally:
                self.value = before

        return call


ABSENT: Any = object()  # the value of a key or an attribute that is not there


@contextmanager
def assigned(owner: Any, name: Any, value: Any) -> Iterator[None]:
    """Set a key of a dict, or an attribute of anything else, during the block. The value `ABSENT` removes it."""
    members = owner if isinstance(owner, dict) else vars(owner)
    before = members.get(name, ABSENT)

    def assign(value: Any) -> None:
        if value is not ABSENT:
            owner.update({name: value}) if members is owner else setattr(owner, name, value)
        elif name in members:
            owner.pop(name) if members is owner else delattr(owner, name)

    with undone(lambda: assign(before)):
        assign(value)
        yield


@contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables during the block. One given as None is left as it is, but still restored."""
    before = {name: os.environ.get(name) for name in values}

    def undo() -> None:
        for name, text in before.items():
            if text is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = text

    with undone(undo):
        os.environ.update({name: text for name, text in values.items() if text is not None})
        yield


@contextmanager
def collector_paused() -> Iterator[None]:
    """Disable Python's cyclic garbage collector in the block, if it is enabled."""
    was_enabled = gc.isenabled()
    with undone(gc.enable if was_enabled else lambda: None):
        if was_enabled:  # or else another thread's block may be about to enable it again
            gc.disable()
        yield
