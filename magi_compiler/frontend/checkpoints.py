"""Remembering how each call inside a `checkpoint` ran, so that backward can repeat it in the same way.

A checkpoint runs its function again in backward, and expects it to save the same tensors. Eager code and each variant
save different ones. And between the two runs, a target may gain a variant or a graph break, or be switched on or off.
"""

from collections.abc import Callable
from typing import Any

from magi_compiler._torch.checkpoints import current_run

Way = Callable[..., Any]  # takes the function, its arguments and its keywords


class CallRecord:
    """A record of one call inside a `checkpoint`. Its `way`, once known, repeats the call as it first ran."""

    way: Way | None = None


def begin_call(target: Any) -> CallRecord:
    """Return a new record for this call or, during a recomputation, the record of the call being repeated."""
    if (run := current_run()) is None:
        return CallRecord()
    calls = run.notes.setdefault(target, [])
    if run.backward is None:
        calls.append(CallRecord())
        return calls[-1]  # type: ignore[no-any-return]
    return next(run.notes.setdefault((target, run.backward), iter(calls)), None) or CallRecord()


def note_way(target: Any, way: Way) -> None:
    """Record whether and how the current call runs compiled, if it is in a checkpoint's forward with no record yet."""
    if (run := current_run()) is not None and run.backward is None and (calls := run.notes.get(target)):
        calls[-1].way = calls[-1].way or way
