"""Comparing the compiled runs of a whole call with its eager runs."""

import functools
from typing import Any

import torch

from magi_compiler.comparison.judge import KINDS, Judge
from magi_compiler.verification.runs import Call, CompiledRun, run_eagerly


class CallJudge(Judge):
    """Compares a compiled call with eager, allowing for eager runs that differ from each other."""

    def __init__(self, call: Call) -> None:
        super().__init__(functools.partial(run_eagerly, call))

    def counts(self) -> dict[str, int]:
        labels = ("outputs", "arguments, weights and buffers", "gradients")
        groups = (getattr(self.eager, kind).values() for kind in KINDS)
        return {label: sum(map(torch.is_tensor, group)) for label, group in zip(labels, groups, strict=True)}

    def differences_in(self, run: CompiledRun) -> list[str]:
        if run.error is not None:
            return [f"The compiled call raised {run.error}"]
        return list(self.differences(run.outcome))

    @functools.cached_property
    def is_repeatable(self) -> bool:
        return not any(self.differences(self.run(None), is_strict=True))

    def is_rounding(self, *arguments: Any) -> bool:
        return self.is_repeatable and super().is_rounding(*arguments)  # or randomness would pass for rounding
