"""Saving and restoring this thread's autocast state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

_ALL_DEVICES = ("cpu", "cuda", "xpu", "mps")


class AutocastState:
    """A snapshot of autocast for some kinds of device, and of how many `autocast` blocks are open."""

    def __init__(self, devices: Iterable[str] = ("cpu", "cuda")) -> None:
        self._devices = [(each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in devices]
        self._caches_casts, self._depth = torch.is_autocast_cache_enabled(), _depth()

    def restore(self) -> None:
        """Put the settings back, and leave the blocks that have been entered since."""
        for device, is_enabled, dtype in self._devices:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self._caches_casts)
        for _ in range(_depth() - self._depth):  # casts of weights are cached until the depth is back at 0
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()


@contextmanager
def restored() -> Iterator[None]:
    """Restore autocast after the block. A backend that fails between a graph's enter and exit nodes leaves it on."""
    before = AutocastState(_ALL_DEVICES)
    try:
        yield
    finally:
        before.restore()


def _depth() -> int:
    torch.autocast_increment_nesting()  # the only way to read it
    return torch.autocast_decrement_nesting()
