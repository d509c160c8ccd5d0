"""Changes to global state that last for one `with` block."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original, is_inherited = getattr(owner, name), name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables, and put them back afterwards. None leaves one as it is, but still puts it back."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: text for name, text in values.items() if text is not None})
    try:
        yield
    finally:
        for name, text in before.items():
            if text is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = text
