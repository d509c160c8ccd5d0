"""Checking that a custom op declared with `is_repeatable=True` uses no random numbers, if backward recomputes it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from magi_compiler._torch.state import generator_states
from magi_compiler.errors import OpError


class _Watched(threading.local):
    ops: frozenset[str] = frozenset()


_watched = _Watched()


@contextmanager
def watching(ops: frozenset[str]) -> Iterator[None]:
    """Watch these ops for use of random numbers, during a forward whose backward will run them again."""
    before, _watched.ops = _watched.ops, ops
    try:
        yield
    finally:
        _watched.ops = before


def run_kernel(name: str, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an op's kernel. If it is being watched, raise if it advances one of torch's generators."""
    if name not in _watched.ops:
        return kernel(*args, **kwargs)
    before = generator_states(lambda index: index == torch.cuda.current_device())
    result = kernel(*args, **kwargs)
    if not all(torch.equal(generator.get_state(), state) for generator, state in before.items()):
        raise OpError(
            f"{name} draws random numbers, so backward cannot run it again to get its outputs. Declare it without "
            "is_repeatable=True, or pass it its random numbers as a tensor."
        )
    return result
