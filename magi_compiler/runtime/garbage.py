"""Pausing Python's cyclic garbage collector while the package imports, compiles or loads.

Each of these makes many lasting objects, and so a full collection due. That can take a third of a warm start.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from magi_compiler._torch.undo import collector_paused, undone

_MAX_COLLECTIONS = 5  # a compile's own garbage takes fewer, and other threads may make more for ever
_FEWEST_FROZEN = 2000  # a bare interpreter has more objects, and Python 3.12 itself freezes a few hundred


def _may_freeze() -> bool:
    """Whether the user has not called `gc.freeze()`, which our `gc.unfreeze()` would undo."""
    return gc.get_freeze_count() < _FEWEST_FROZEN


@contextmanager
def uncollected() -> Iterator[None]:
    """Disable the collector in the block, then move all objects to the oldest generation.

    They are scanned only if the block has imported something. An import can leave a frame in a cycle, as
    `torch.fx.wrap` does, and that holds every calling frame, with all the variables that it has when it returns.
    """
    modules = len(sys.modules)
    with collector_paused():
        yield
        if len(sys.modules) > modules:
            gc.collect(0)
        if _may_freeze():
            gc.freeze()
            gc.unfreeze()


@contextmanager
def collected_once() -> Iterator[None]:
    """Disable the collector in the block, and collect the block's cycles at its end.

    Nearly all that a trace allocates lives until its end, so earlier passes only cost time. Its cycles keep the
    call's arguments alive. They also hold weak references to the weights, which `swap_tensors` refuses.
    """
    was_enabled, may_freeze = gc.isenabled(), _may_freeze()

    def resume() -> None:
        if may_freeze:
            gc.unfreeze()
        if was_enabled:
            gc.enable()

    with undone(resume):
        if was_enabled:  # or else another thread's compile may be about to enable it again
            gc.disable()
        if may_freeze:  # so that the collection skips all that was there before
            gc.freeze()
        try:
            yield
        finally:
            for _ in range(_MAX_COLLECTIONS):  # freeing a fake tensor lets go of further cycles
                if not gc.collect():
                    break
