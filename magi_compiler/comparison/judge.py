"""Comparing a compiled run with the eager one, and telling rounding from a fault."""

import cmath
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from magi_compiler.comparison import numerics
from magi_compiler.comparison.outcome import Convert, Outcome, random_integers
from magi_compiler.tensors import has_memory

KINDS = ("outputs", "state", "gradients")
NEVER_ROUNDING = 0.25  # an error of this share of a typical element
_ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()
_FEW = 16  # with fewer elements, eager may be near the float64 result by luck
_NUDGED_RUNS = 4
# Rounding now and then flips a ReLU, a maximum or a choice of expert. A nudge of this many steps of float32 makes such
# flips far more common in the nudged runs than in the compiled one, and yet stays well inside float32's tolerance.
_FINE_NUDGE_STEPS = 64


class Judge:
    """Compares a run's results with eager's. A value outside its dtype's tolerance may still pass as rounding.

    It passes if its error is like eager's own. That is eager's distance from a run in float64, or else how far eager's
    result moves when its inputs are nudged by about a rounding step. These further runs are made only when needed.
    """

    def __init__(self, run: Callable[[Convert | None], Outcome]) -> None:
        """Run the eager reference. `run(convert)` runs eagerly on copies of the inputs, made by `convert` if given."""
        self.run = run
        self.eager = run(None)
        self._nudged_runs: dict[int, Outcome | None] = {}  # by seed

    def differences(self, outcome: Outcome, is_strict: bool = False) -> Iterator[str]:
        """Describe each value that differs from eager's. With `is_strict`, only the dtype's tolerance is allowed."""
        for kind in KINDS:
            mine, theirs = getattr(outcome, kind), getattr(self.eager, kind)
            for path in {**theirs, **mine}:
                actual, expected = mine.get(path, _ABSENT), theirs.get(path, _ABSENT)
                if (text := self._difference(kind, path, actual, expected, is_strict)) is not None:
                    yield f"{path}: {text}"
        for name in self._unlike_generators(outcome):
            yield f"{name}: it is left in another state than eager leaves it in"

    def _unlike_generators(self, outcome: Outcome) -> list[str]:
        mine = outcome.generators
        return [name for name, state in self.eager.generators.items() if not (name in mine and mine[name].equal(state))]

    def _difference(self, kind: str, path: str, actual: Any, expected: Any, is_strict: bool) -> str | None:
        if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
            if (text := numerics.form_difference(actual, expected)) is not None:
                is_in_shape = not (is_strict or expected.is_nested) and actual.shape != expected.shape
                return None if is_in_shape and self._has_unstable_shape(kind, path) else text
            text = numerics.value_difference(actual, expected)
            return None if text is None or (not is_strict and self.is_rounding(kind, path, actual, expected)) else text
        if torch.is_tensor(actual) or torch.is_tensor(expected):
            return f"it is {_describe(actual)}, and eager's is {_describe(expected)}"
        if kind == "state" and (actual is _ABSENT or expected is _ABSENT) and not path.endswith("]"):
            return None  # libraries note things on their objects, and skip that while they are being traced
        if isinstance(expected, float | complex) and isinstance(actual, float | complex):  # perhaps from `item()`
            if cmath.isclose(actual, expected) or (cmath.isnan(actual) and cmath.isnan(expected)):
                return None
            if cmath.isclose(actual, expected, rel_tol=numerics.tolerance(self._coarsest)):
                return None
        elif type(actual) is type(expected) and actual == expected:
            return None
        return f"it is {actual!r}, and eager's is {expected!r}"

    def is_rounding(self, kind: str, path: str, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        """Whether a difference beyond the dtype's tolerance is still within eager's own rounding error."""

        def values_in(outcomes: list[Outcome]) -> list[torch.Tensor]:
            return [value for each in outcomes if torch.is_tensor(value := getattr(each, kind).get(path))]

        precise, is_exact = self.in_float64
        references = values_in(precise)
        if is_exact and numerics.is_within_noise(actual, expected, references):
            return True
        size = numerics.typical_size(expected) if numerics.tolerance(expected.dtype) else 0.0
        scale = max(size, self._typical_gradient if kind == "gradients" else 0.0)
        # Other references may have taken another branch or other random numbers, so they excuse only small errors.
        if not is_exact and size and numerics.errors(actual, expected)[0] > NEVER_ROUNDING * scale:
            return False
        if is_exact and all(numerics.typical_size(each) < scale * 1e-9 for each in references):
            size = scale  # it is zero in theory
        elif is_exact and expected.numel() >= _FEW:
            size = 0.0
        floor = numerics.tolerance(self._coarsest) * size
        for outcome in self.nudged():
            references += values_in([outcome])
            if numerics.is_within_noise(actual, expected, references, floor):
                return True
        return numerics.is_within_noise(actual, expected, references, floor) or self._has_unstable_shape(kind, path)

    def _has_unstable_shape(self, kind: str, path: str) -> bool:
        """Whether rounding decides how many elements the value has, as it may for `x[x * 1.1 > 0.5]`."""
        values = (getattr(each, kind).get(path) for each in (self.eager, *self.in_float64[0], *self.nudged()))
        return len({each.shape for each in values if has_memory(each)}) > 1

    @functools.cached_property
    def in_float64(self) -> tuple[list[Outcome], bool]:
        """Rerun eager in float64. Returns `[outcome]`, or `[]` if it is unusable, and whether it counts as exact."""
        try:
            with _DtypeWatcher() as watcher:
                outcome = self.run(widened)
        except Exception:  # the code names a dtype of its own, or calls a kernel that has no float64 form
            return [], False
        if self._unlike_generators(outcome):
            return [], False
        coarsest = numerics.tolerance(watcher.coarsest)
        is_rounded = watcher.coarsest is not torch.float64 and coarsest >= numerics.tolerance(self._coarsest)
        return [outcome], not (is_rounded or outcome.used_gpu_generator)

    @functools.cached_property
    def _coarsest(self) -> torch.dtype:
        """The least precise dtype that the call computes in. Under autocast, no input or output need have it."""
        with _DtypeWatcher() as watcher:
            self.run(None)
        return watcher.coarsest

    def nudged(self) -> Iterator[Outcome]:
        """Yield eager's outcomes for inputs perturbed by about one rounding step. Each run is made only once."""
        for seed in range(_NUDGED_RUNS):
            if seed not in self._nudged_runs:
                self._nudged_runs[seed] = self._run_nudged(seed)
            if (outcome := self._nudged_runs[seed]) is None:
                return
            yield outcome

    def _run_nudged(self, seed: int) -> Outcome | None:
        try:
            return self.run(functools.partial(_nudged, self._coarsest, seed))
        except Exception:  # the code checks its inputs, or there is no memory for the copies
            return None

    @functools.cached_property
    def _typical_gradient(self) -> float:
        """The largest of the median magnitudes of eager's gradients.

        This sets the scale for a gradient that is zero in theory, such as that of the bias of attention's keys.
        """
        gradients = filter(torch.is_tensor, self.eager.gradients.values())
        return max(map(numerics.typical_size, gradients), default=0.0)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(wide_dtype(tensor.dtype), copy=True)


def _nudged(dtype: torch.dtype, seed: int, tensor: torch.Tensor) -> torch.Tensor:
    if not has_memory(tensor):
        return tensor.clone()
    step = torch.finfo(dtype).eps * (_FINE_NUDGE_STEPS if dtype.itemsize >= 4 else 0.6)
    wide = widened(tensor)
    is_whole = wide.real == wide.real.round()  # as in a mask or a time step, which code may test for equality
    moved = wide * (1 + random_integers(-1, 2, wide, seed) * step)
    return torch.where(is_whole | ~moved.to(tensor.dtype).isfinite(), wide, moved).to(tensor.dtype)


class _DtypeWatcher(TorchFunctionMode):
    coarsest = torch.float64

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_copying = getattr(func, "__name__", "") in ("detach", "__get__", "__deepcopy__")  # our own, of the inputs
        if isinstance(result, torch.Tensor) and not is_copying:
            self.coarsest = max(self.coarsest, result.dtype, key=numerics.tolerance)
        return result


def _describe(value: Any) -> str:
    return "a tensor" if torch.is_tensor(value) else repr(value)
