"""Dividing one budget for saved tensors among the compiled subgraphs (*pieces*) of a model."""

import heapq
from collections.abc import Callable, Sequence

from magi_compiler.recompute.min_cut import SaveOption


def frontier(choices: Sequence[SaveOption]) -> list[SaveOption]:
    """The Pareto frontier of work and bytes, from the fastest choice to the smallest."""
    found: list[SaveOption] = []
    for choice in sorted(choices, key=lambda each: (each.work, each.bytes)):
        if not found or choice.bytes < found[-1].bytes:
            found.append(choice)
    return found


def fit(
    choices: Sequence[Sequence[SaveOption]], total: Callable[[list[SaveOption]], int], budget: int
) -> list[SaveOption]:
    """Pick one option for each subgraph, with little recomputation and a `total` of bytes that fits the budget.

    The search is greedy. It starts from the fastest options, and takes the step that costs least work for each byte
    saved. It then undoes the steps that the budget does not need. If nothing fits, it returns the smallest options.
    """
    frontiers = [frontier(each) for each in choices]
    picks = [0] * len(frontiers)

    def chosen() -> list[SaveOption]:
        return [options[pick] for options, pick in zip(frontiers, picks, strict=True)]

    def price(index: int, pick: int) -> float:
        larger, smaller = frontiers[index][pick : pick + 2]
        return (smaller.work - larger.work) / (larger.bytes - smaller.bytes)

    steps = sorted((price(index, 0), index) for index, options in enumerate(frontiers) if len(options) > 1)
    while steps and total(chosen()) > budget:
        _, index = heapq.heappop(steps)
        picks[index] += 1
        if picks[index] + 1 < len(frontiers[index]):
            heapq.heappush(steps, (price(index, picks[index]), index))
    moved = [index for index, pick in enumerate(picks) if pick]
    for index in sorted(moved, key=lambda index: -price(index, picks[index] - 1)):
        while picks[index]:
            picks[index] -= 1
            if total(chosen()) > budget:
                picks[index] += 1
                break
    return chosen()
