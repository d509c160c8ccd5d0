"""Timing on a noisy machine: the calls that are compared take turns, so that the noise treats them alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from magi_compiler.demo.run import timed

TURN_SECONDS = 0.04  # a call that is quicker than this is repeated to fill its turn
PAUSE_SECONDS = 0.015  # OpenMP's threads spin for some milliseconds after a call, which would slow another thread pool
MOST_TURNS = 21

Call = Callable[[], Any]


def take_turns(
    calls: Mapping[str, Call], turns: int = 5, seconds: float = 8, before: Call | None = None
) -> dict[str, list[float]]:
    """The seconds of each call in each turn. There are `turns` turns at least, and more while `seconds` last.

    `before` runs, untimed, ahead of every call. A turn is then a single call.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    for turn in range(max(turns, MOST_TURNS)):
        if turn >= turns and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            repeats = 1
            if before is not None:
                before()
            elif turn > 0 and samples[name][-1] < TURN_SECONDS:
                repeats = int(TURN_SECONDS / samples[name][-1])
                timed(call)  # wakes the threads, which is a large part of a quick call
            samples[name].append(timed(functools.partial(_repeat, call, repeats))[1] / repeats)
    return samples


def _repeat(call: Call, repeats: int) -> None:
    for _ in range(repeats):
        call()


def median_seconds(calls: Mapping[str, Call], **options: Any) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in take_turns(calls, **options).items()}
