"""Choosing among kernels by timing them, once for each machine."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

_ROUNDS = 5
_OUT_OF_THE_RACE = 1.5  # times the best, after three rounds


class Tuner:
    def __init__(self, read: Callable[[str], Any], write: Callable[[str, str], None]) -> None:
        self._read, self._write = read, write
        self.choices: dict[str, str] = {}

    def choose(self, problem: str, candidates: Mapping[str, Callable[[], Any]]) -> str:
        """The name of the fastest candidate for this class of problem; the first, where timing may not decide."""
        if len(candidates) == 1 or torch.are_deterministic_algorithms_enabled():
            return next(iter(candidates))
        question = f"{problem}, {torch.get_num_threads()} threads: {' or '.join(candidates)}"
        if question not in self.choices:
            choice = self._read(question)
            if not (isinstance(choice, str) and choice in candidates):
                choice = fastest(candidates)
                self._write(question, choice)
            self.choices[question] = choice
        return self.choices[question]


def fastest(candidates: Mapping[str, Callable[[], Any]]) -> str:
    """They take turns, and each is judged by its best time, which noise cannot flatter."""
    best = dict.fromkeys(candidates, float("inf"))
    for finished in range(1, _ROUNDS + 1):
        for name in best:
            started = time.perf_counter()
            candidates[name]()
            best[name] = min(best[name], time.perf_counter() - started)
        if finished > 2:
            best = {name: seconds for name, seconds in best.items() if seconds < _OUT_OF_THE_RACE * min(best.values())}
    return min(best, key=best.__getitem__)
