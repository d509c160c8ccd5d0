"""Comparing a compiled run with the eager one, and telling rounding from a fault."""

import cmath
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from magi_compiler.verification import numerics
from magi_compiler.verification.runs import Call, Outcome, Trial, run_eagerly

_KINDS = ("outputs", "state", "gradients")
_ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()
_FEW = 16  # with fewer elements, eager may be near the float64 result by luck
_NEVER_ROUNDING = 0.25  # an error of this share of a typical element


class Judge:
    """Holds eager's outcome. Values outside their dtype's tolerance are judged against eager's own error.

    That error is eager's distance from a run in float64. Where no such run can be had, it is how far eager's result
    moves when its inputs move by one rounding step. These further runs are made only when they are needed.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._eager = run_eagerly(call)

    def counts(self) -> dict[str, int]:
        labels = ("outputs", "arguments, weights and buffers", "gradients")
        groups = (getattr(self._eager, kind).values() for kind in _KINDS)
        return {label: sum(map(torch.is_tensor, group)) for label, group in zip(labels, groups, strict=True)}

    def differences(self, trial: Trial) -> list[str]:
        if trial.error is not None:
            return [f"The compiled call raised {trial.error}"]
        return list(self._differences(trial.outcome))

    @functools.cached_property
    def is_repeatable(self) -> bool:
        return not any(self._differences(run_eagerly(self._call), is_strict=True))

    def _differences(self, outcome: Outcome, is_strict: bool = False) -> Iterator[str]:
        for kind in _KINDS:
            mine, theirs = getattr(outcome, kind), getattr(self._eager, kind)
            for path in {**theirs, **mine}:
                actual, expected = mine.get(path, _ABSENT), theirs.get(path, _ABSENT)
                if (text := self._difference(kind, path, actual, expected, is_strict)) is not None:
                    yield f"{path}: {text}"
        for name, state in self._eager.generators.items():
            if not torch.equal(outcome.generators[name], state):
                yield f"{name}: it is left in another state than eager leaves it in"

    def _difference(self, kind: str, path: str, actual: Any, expected: Any, is_strict: bool) -> str | None:
        if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
            if (text := numerics.form_difference(actual, expected)) is not None:
                return text
            text = numerics.value_difference(actual, expected)
            if text is None or is_strict or not self.is_repeatable:  # else chance would pass for eager's own error
                return text
            return None if self._is_rounding(kind, path, actual, expected) else text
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

    def _is_rounding(self, kind: str, path: str, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        def values_in(outcomes: list[Outcome]) -> list[torch.Tensor]:
            return [value for each in outcomes if torch.is_tensor(value := getattr(each, kind).get(path))]

        precise, is_exact = self._in_float64
        if is_exact and numerics.is_within_noise(actual, expected, values_in(precise)):
            return True
        if is_exact and expected.numel() >= _FEW:
            return False
        # These references may have taken another branch or other random numbers, so they excuse only small errors.
        size = numerics.typical_size(expected) if numerics.tolerance(expected.dtype) else 0.0
        limit = _NEVER_ROUNDING * max(size, self._typical_gradient if kind == "gradients" else 0.0)
        if numerics.errors(actual, expected)[0] > limit:
            return False
        floor = numerics.tolerance(self._coarsest) * size
        return numerics.is_within_noise(actual, expected, values_in([*precise, *self._nudged]), floor)

    @functools.cached_property
    def _in_float64(self) -> tuple[list[Outcome], bool]:
        """The run, if there is one, and whether it is the same computation with none of the rounding."""
        try:
            with _DtypeWatcher() as watcher:
                outcome = run_eagerly(self._call, lambda x: x.to(_wide(x.dtype), copy=True))
        except Exception:  # the code names a dtype of its own, or calls a kernel that has no float64 form
            return [], False
        states = outcome.generators
        if not all(torch.equal(states[name], state) for name, state in self._eager.generators.items()):
            return [], False
        is_on_gpu = len(states) > 1  # where a generator may advance alike and yet give other numbers
        is_rounded = numerics.tolerance(watcher.coarsest) >= numerics.tolerance(self._coarsest)
        return [outcome], not (is_rounded or (outcome.drew and is_on_gpu))

    @functools.cached_property
    def _coarsest(self) -> torch.dtype:
        """The least precise dtype that the call computes in. Under autocast, no input or output need have it."""
        with _DtypeWatcher() as watcher:
            run_eagerly(self._call)
        return watcher.coarsest

    @functools.cached_property
    def _nudged(self) -> list[Outcome]:
        outcomes = []
        for seed in range(2):
            try:
                outcomes.append(run_eagerly(self._call, _nudge(self._coarsest, seed)))
            except Exception:  # the code checks its inputs, or a tensor has a layout that cannot be nudged
                break
        return outcomes

    @functools.cached_property
    def _typical_gradient(self) -> float:
        """A gradient that is zero in theory, as for the bias of attention's keys, has no size of its own."""
        gradients = filter(torch.is_tensor, self._eager.gradients.values())
        return max(map(numerics.typical_size, gradients), default=0.0)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def _nudge(dtype: torch.dtype, seed: int) -> Callable[[torch.Tensor], torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def nudge(tensor: torch.Tensor) -> torch.Tensor:
        steps = torch.randint(-1, 2, tensor.shape, generator=generator, device="cpu").to(tensor.device)
        wide = tensor.to(_wide(tensor.dtype))
        is_whole = wide.real == wide.real.round()  # as in a mask or a time step, which code may test for equality
        moved = wide * (1 + steps.double() * torch.finfo(dtype).eps * 0.6)
        return torch.where(is_whole, wide, moved).to(tensor.dtype)

    return nudge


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
