"""Making torch usable in a child that was forked while other threads were at work."""

import ctypes
import importlib
from contextlib import suppress

import torch


def forget_other_threads() -> None:
    """Reset the locks and thread pools of the parent's other threads. A wait for one of them would never end."""
    # GNU OpenMP would wait for its pool. This runs each region on one thread, and leaves the thread count as it is.
    with suppress(OSError, AttributeError):
        ctypes.CDLL(torch._C.__file__).omp_set_max_active_levels(0)
    # A thread in a random op holds the generator's lock, and Dynamo takes that to save the generator's state.
    torch.random.default_generator = torch.Generator()  # type: ignore[attr-defined]
    # A thread that imports holds the lock of that module.
    importlib._bootstrap._module_locks.clear()  # type: ignore[attr-defined]
