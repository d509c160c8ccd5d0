"""The autotuner: checks candidate kernels against a reference, times them, and stores the choice for this machine."""

import bisect
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch.dispatch_modes import no_dispatch_modes

_ROUNDS, _MOST_ROUNDS = 4, 16  # on a quiet machine, and on a busy one
_STEADY = 1.1  # a candidate's timings count as noisy if its second best is more than this times its best
_DROP_FACTOR = 1.5  # a candidate that is slower than the fastest by more than this factor is dropped
_ENOUGH_SECONDS = 0.25  # of timing each candidate, after which no further round starts
# Added to the time of a kernel that is not native. In a model, unlike in a benchmark, its piece must go back to Python
# and take the GIL, and its result is newly allocated.
_CALLBACK_SECONDS, _CALLBACK_FACTOR = 20e-6, 1.05
# How far a kernel may be from ATen, as a share of the largest result. Another order of summing stays well within it.
_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8}
_USUAL_TOLERANCE = 1e-4
ON_GPU = "GPU "  # prefix of the keys of stored choices that do not depend on the host's CPU


@dataclass(frozen=True)
class TimedCandidate:
    """A candidate with instructions for timing it. Any function of no arguments can be a candidate as well."""

    run: Callable[[], Any]
    prepare: Callable[[], None] = lambda: None  # called before each timing
    is_native: bool = False
    is_favourite: bool = False  # it wins without being timed

    def __call__(self) -> Any:
        return self.run()

    def seconds(self) -> float:
        self.prepare()
        started = time.perf_counter()
        self.run()
        elapsed = time.perf_counter() - started
        return elapsed if self.is_native else elapsed * _CALLBACK_FACTOR + _CALLBACK_SECONDS


class Tuner:
    """The autotuner. Call sites ask it to `choose`, and it stores each answer through `read` and `write`."""

    def __init__(self, read: Callable[[str], Any], write: Callable[[str, Any], None]) -> None:
        self.read, self.write = read, write
        self.choices: dict[str, str] = {}
        self.seconds: dict[int, float] = defaultdict(float)  # spent on finding them, by thread

    def choose(self, problem: str, candidates: Mapping[str, Callable[[], Any]]) -> str:
        """The name of the fastest candidate that agrees with the first. Under deterministic algorithms, the first.

        Offer only candidates that are known to take the operands. A stored choice counts only if it is among them.
        """
        if len(candidates) == 1 or torch.are_deterministic_algorithms_enabled():
            return next(iter(candidates))
        question = f"{problem}, {torch.get_num_threads()} threads: {' or '.join(candidates)}"
        return self._answer(question, candidates, lambda: fastest(agreeing(candidates))) or next(iter(candidates))

    def choose_on_gpu(self, problem: str, names: Sequence[str], find_fastest: Callable[[], str]) -> str | None:
        """Choose among kernels for the current GPU by calling `find_fastest`, and store the choice.

        Returns None if there is no choice yet and a CUDA graph is being captured, during which nothing can be timed.
        If memory is too short for timing, the first kernel serves this process, and the next one tries again.
        """

        def find_if_possible() -> str | None:
            return None if torch.cuda.is_current_stream_capturing() else find_fastest()

        if len(names) == 1 or torch.are_deterministic_algorithms_enabled():
            return names[0]
        question = f"{ON_GPU}{torch.cuda.get_device_name()}, {problem}: {' or '.join(names)}"
        try:
            return self._answer(question, names, find_if_possible)
        except torch.OutOfMemoryError:
            return self.choices.setdefault(question, names[0])

    def _answer(self, question: str, names: Collection[str], find_fastest: Callable[[], str | None]) -> str | None:
        if question not in self.choices:
            choice = self.read(question)
            if not (isinstance(choice, str) and choice in names):
                started = time.perf_counter()
                with no_dispatch_modes():  # the mode that checks a piece against eager would skew the timings
                    choice = find_fastest()
                self.seconds[threading.get_ident()] += time.perf_counter() - started
                if choice is None:
                    return None
                self.write(question, choice)
            self.choices[question] = choice
        return self.choices[question]


def probe(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any = "cpu") -> Tensor:
    """A random operand for autotuning. Real ones may be all zeros, on which a wrong kernel would look right."""
    empty = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    return empty.uniform_(-1, 1, generator=torch.Generator(empty.device).manual_seed(0))


def agreeing(candidates: Mapping[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    """The first candidate, and the others that run and give its result in its layout."""
    (first, reference), *others = candidates.items()
    expected = reference()
    found = {first: reference}
    for name, candidate in others:
        with suppress(RuntimeError):  # how a library declines operands
            if _matches(candidate(), expected):
                found[name] = candidate
    return found


def _matches(found: Any, expected: Any) -> bool:
    if isinstance(expected, list | tuple) and all(isinstance(each, Tensor) for each in expected):
        return len(found) == len(expected) and all(map(_matches, found, expected))
    if not isinstance(expected, Tensor):  # a registered backend may time candidates that return something else
        return True
    if _form(found) != _form(expected):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return torch.equal(found, expected)
    tolerance = _TOLERANCES.get(expected.dtype, _USUAL_TOLERANCE)
    if math.isfinite(scale := _largest(expected)):
        return _largest(found - expected) <= tolerance * scale
    scale = _largest(expected.nan_to_num(0, 0, 0))
    return torch.allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def _largest(tensor: Tensor) -> float:
    """The largest magnitude, or NaN if there is one. Unlike `abs().max()`, it needs no copy."""
    return max(tensor.amax().item(), -tensor.amin().item())


def _form(tensor: Tensor) -> tuple[Any, ...]:
    """The dtype, shape and strides to compare. Strides of dims of size 1 are never used, so they are left out."""
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.dtype, tensor.shape, strides


def fastest(candidates: Mapping[str, Callable[[], Any]]) -> str:
    """The name of the fastest candidate. Each is timed once per round and judged by its best time.

    The choice is stored, and is often made while other processes start too. So a candidate whose times are unsteady
    is not dropped while there is time left.
    """
    trials = {
        name: each if isinstance(each, TimedCandidate) else TimedCandidate(each) for name, each in candidates.items()
    }
    if favourites := [name for name, each in trials.items() if each.is_favourite]:
        return favourites[0]
    times: dict[str, list[float]] = {name: [] for name in trials}
    for finished in range(1, _MOST_ROUNDS + 1):
        for name, seconds in times.items():
            bisect.insort(seconds, trials[name].seconds())
        least = min(seconds[0] for seconds in times.values())
        is_judged = {name: _is_steady(seconds) or least > _ENOUGH_SECONDS for name, seconds in times.items()}
        times = {name: t for name, t in times.items() if t[0] <= _DROP_FACTOR * least or not is_judged[name]}
        is_decided = finished >= _ROUNDS and all(is_judged[name] for name, t in times.items() if t[0] > least)
        if len(times) == 1 or is_decided or (finished > 1 and finished * least > _ENOUGH_SECONDS):
            break
    return min(times, key=lambda name: times[name][0])


def _is_steady(seconds: Sequence[float]) -> bool:
    return len(seconds) > 1 and seconds[1] <= _STEADY * seconds[0]
