"""The schedule of weight offload, as pure functions: which weights stay on the GPU, and when each copy starts.

A *unit* is one compiled subgraph or eager op. `sizes[i]` is the bytes to copy to the GPU for unit i. That copy is
issued as unit `starts[i]` begins, and its buffer lives until unit i ends. Copies run one at a time, in unit order.
"""

import bisect
import itertools
from collections.abc import Collection, Sequence

DISTANCE = 2  # how many units with weights a fixed look-ahead covers
_WINDOW = 6  # a measured schedule holds at most this many times the largest unit


def residents(
    units: Sequence[Sequence[int]],
    sizes: Sequence[int],
    seconds: Sequence[float],
    present: Collection[int],
    budget: float,
) -> set[int]:
    """Choose the weights to keep on the GPU: those already `present`, and then as many as `budget` bytes allow.

    `units` lists each unit's weights, and here `sizes` is by weight. Units with the most bytes for each second of
    compute come first. Equal units are picked evenly over the model, so that the copy stream is never idle for long.
    """
    density = {i: sum(sizes[w] for w in unit) / max(seconds[i], 1e-9) for i, unit in enumerate(units) if unit}
    groups: list[list[int]] = []
    for unit in sorted(density, key=lambda unit: -density[unit]):
        if not groups or density[unit] < 0.8 * density[groups[-1][0]]:  # nearer than this is noise
            groups.append([])
        groups[-1].append(unit)
    chosen = set(present)
    room = budget - sum(sizes[weight] for weight in chosen)
    for group in groups:
        wanted = sum(sizes[w] for w in {w for unit in group for w in units[unit]} - chosen)
        share, credit = min(1, room / wanted) if wanted else 0, 0.0
        for unit in sorted(group):
            missing = set(units[unit]) - chosen
            size = sum(sizes[weight] for weight in missing)
            credit += share * size
            if 2 * credit >= size and size <= room:
                chosen, room, credit = chosen | missing, room - size, credit - size
    return chosen


def fixed_starts(sizes: Sequence[int]) -> list[int]:
    """Schedule each unit's copy to start a fixed `DISTANCE` ahead, counting only the units that need a copy."""
    loaded = [unit for unit, size in enumerate(sizes) if size]
    behind = [bisect.bisect_left(loaded, unit) - DISTANCE for unit in range(len(sizes))]
    return _delayed_to_fit([loaded[index] if index >= 0 else 0 for index in behind], sizes, sum(sizes))


def latest_starts(sizes: Sequence[int], seconds: Sequence[float], bandwidth: float) -> list[int]:
    """Schedule each copy, from measured times, to start as late as it can without making any unit wait longer."""
    earliest = _delayed_to_fit([0] * len(sizes), sizes, _WINDOW * max(sizes))
    begins = timeline(earliest, sizes, seconds, bandwidth)
    reached = [0.0, *(begin + length for begin, length in zip(begins, seconds, strict=True))]
    starts, deadline = list(range(len(sizes))), float("inf")
    for unit in reversed(starts):
        if sizes[unit]:
            deadline = min(deadline, begins[unit]) - sizes[unit] / bandwidth
            starts[unit] = max(earliest[unit], min(unit, bisect.bisect_right(reached, deadline + 1e-9) - 1))
    return starts


def timeline(starts: Sequence[int], sizes: Sequence[int], seconds: Sequence[float], bandwidth: float) -> list[float]:
    """Simulate a schedule of copies, and return the time at which each unit begins."""
    reached, begins, copied = [0.0], [], 0.0
    for unit, start in enumerate(starts):
        if sizes[unit]:
            copied = max(copied, reached[start]) + sizes[unit] / bandwidth
        begins.append(max(reached[unit], copied if sizes[unit] else 0))
        reached.append(begins[-1] + seconds[unit])
    return begins


def _delayed_to_fit(starts: Sequence[int], sizes: Sequence[int], limit: int) -> list[int]:
    """Delay copies so that no more than `limit` bytes, and never all the weights, are held at once."""
    limit = min(limit, sum(sizes) - 1)
    before = [0, *itertools.accumulate(sizes)]
    return [
        max(start, min(unit, bisect.bisect_left(before, before[unit + 1] - limit))) for unit, start in enumerate(starts)
    ]
