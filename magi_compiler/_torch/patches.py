"""Changes to global state that last for one `with` block."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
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


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original, is_inherited = getattr(owner, name), name not in vars(owner)
    if isinstance(owner, type) and not is_inherited:
        original = vars(owner)[name]  # a static method stays one

    def undo() -> None:
        setattr(owner, name, original)
        if is_inherited:
            delattr(owner, name)

    with undone(undo):
        setattr(owner, name, value)
        yield


def wrapped(owner: Any, name: str, hook: Callable[..., Any]) -> AbstractContextManager[None]:
    """Route calls of `owner.name` to `hook(original, *args, **kwargs)` during the block."""
    original = getattr(owner, name)
    return replaced(owner, name, lambda *args, **kwargs: hook(original, *args, **kwargs))


@contextmanager
def updated(table: dict[Any, Any], changes: dict[Any, Any]) -> Iterator[None]:
    """Update a dict for the block, in place, since other modules import it by name. A None value removes its key."""
    before = {key: table.get(key) for key in changes}

    def apply(values: dict[Any, Any]) -> None:
        for key, value in values.items():
            table.pop(key, None) if value is None else table.update({key: value})

    with undone(lambda: apply(before)):
        apply(changes)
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
