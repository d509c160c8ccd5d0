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
    menus: Sequence[Sequence[SaveOption]], total: Callable[[list[SaveOption]], int], budget: int
) -> list[SaveOption]:
    """Pick one option for each subgraph, with little recomputation and a `total` of bytes that fits the budget.

    The search is greedy. It starts from the fastest options, and takes the step that costs least work for each byte
    saved. It then undoes the steps that the budget does not need. If nothing fits, it returns the smallest options.
    """
    ladders = [frontier(menu) for menu in menus]
    rungs = [0] * len(ladders)

    def chosen() -> list[SaveOption]:
        return [ladder[rung] for ladder, rung in zip(ladders, rungs, strict=True)]

    def price(index: int, rung: int) -> float:
        larger, smaller = ladders[index][rung : rung + 2]
        return (smaller.work - larger.work) / (larger.bytes - smaller.bytes)

    steps = sorted((price(index, 0), index) for index, ladder in enumerate(ladders) if len(ladder) > 1)
    while steps and total(chosen()) > budget:
        _, index = heapq.heappop(steps)
        rungs[index] += 1
        if rungs[index] + 1 < len(ladders[index]):
            heapq.heappush(steps, (price(index, rungs[index]), index))
    moved = [index for index, rung in enumerate(rungs) if rung]
    for index in sorted(moved, key=lambda index: -price(index, rungs[index] - 1)):
        while rungs[index]:
            rungs[index] -= 1
            if total(chosen()) > budget:
                rungs[index] += 1
                break
    return chosen()
