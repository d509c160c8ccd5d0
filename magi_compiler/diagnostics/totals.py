"""Counters for the whole process. They never fall, even when a model is collected, so they can feed a metric."""

import os
import threading
import weakref

from magi_compiler.diagnostics.stats import Counts


class _Totals:
    lock = threading.RLock()
    living: dict[int, Counts] = {}  # by id
    collected: list[int] = []  # ids that are yet to be moved from `living` to `retired`
    retired = Counts()


def count(owner: object, stats: Counts) -> None:
    """Add a live `Counts` to the process's totals. Its last values are kept once `owner` has been collected."""
    with _Totals.lock:
        _retire()
        _Totals.living[id(stats)] = stats
    weakref.finalize(owner, _Totals.collected.append, id(stats))  # it may run at any point, so it does no more


def _retire() -> None:
    while _Totals.collected:
        _Totals.retired.add_counts(_Totals.living.pop(_Totals.collected.pop()))


def totals() -> Counts:
    """The counts summed over every target that this process has had."""
    total = Counts()
    with _Totals.lock:
        _retire()
        for each in (_Totals.retired, *_Totals.living.values()):
            total.add_counts(each)
    return total


def _replace_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it does not exist."""
    _Totals.lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)
