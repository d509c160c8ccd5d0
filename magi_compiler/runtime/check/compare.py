"""Comparing a compiled piece with its baseline, the same graph run op by op, on the operands of one call."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from magi_compiler import tensors
from magi_compiler._torch.memory import storage_id
from magi_compiler.comparison import numerics
from magi_compiler.comparison.judge import NEVER_ROUNDING, Judge, widened
from magi_compiler.comparison.outcome import Convert, Outcome
from magi_compiler.errors import first_line
from magi_compiler.runtime import aliasing
from magi_compiler.runtime.check import blame, memory, reproducer
from magi_compiler.runtime.check.layouts import Orders, reordered
from magi_compiler.runtime.check.records import Finding, Use
from magi_compiler.runtime.check.surrogates import Surrogates, Uncheckable
from magi_compiler.runtime.check.trial import LAYOUT, Trial, orders_in
from magi_compiler.runtime.functions import PieceFunction, load_script
from magi_compiler.runtime.program import Baseline


class _EagerError(Exception):
    """Raised when the op-by-op run fails on the call's real operands, so that eager would raise too."""


def check(baseline: Baseline, use: Use, args: Sequence[Any]) -> Finding:
    """Compare a compiled piece with its op-by-op baseline. No operand is changed, and no error is raised."""

    def judge_of(part: Baseline, visible: Sequence[int] = ()) -> _PieceJudge:
        return _judge_of(part, Trial(args, baseline.written, visible, baseline.needs_grad))

    try:
        finding = _compare(judge_of(baseline, use.visible), aliasing.unshared(use.compiled, use.owners))
    except Uncheckable as why:
        return Finding(unchecked=str(why))
    except Exception as error:
        if memory.is_out_of_memory(error):
            return Finding(unchecked="there is too little memory to run it op by op", is_lasting=False)
        cause = first_line(error.__cause__ or error)
        return Finding(unchecked=f"its trial failed ({cause})", eager_raises=isinstance(error, _EagerError))
    if not finding.fault:
        return finding
    culprit = blame.first_wrong_op(
        baseline, args, finding.fault, use.compile, lambda part, compiled: _difference(judge_of(part), compiled)
    )
    fault = f"its compiled code differs from eager{culprit} ({finding.fault})"
    return Finding(fault, reproducer=reproducer.write(baseline, args, fault))


class _EagerRuns:
    """Runs a subgraph op by op for `_PieceJudge`. A method of the judge would keep its tensors alive in a cycle."""

    def __init__(self, baseline: Baseline, trial: Trial) -> None:
        self._baseline, self._function = baseline, load_script(baseline.script, {}, takes_list=True)
        self.trial, self.first = trial, Surrogates(fill=0)
        self._has_run = False

    def __call__(self, convert: Convert | None) -> Outcome:
        memory.require_room(self._baseline, self.trial.args, is_converted=convert is not None)
        if self._has_run:
            return self.again(0, convert)
        self._has_run = True
        try:
            outcome = self.trial.run(self._function, self.first)
        except Exception as error:
            # If an op was replaced, its made-up values may be the cause.
            is_real = not (self.first.replaced or self.first.generator_states)
            if isinstance(error, Uncheckable) or memory.is_out_of_memory(error) or not is_real:
                raise
            raise _EagerError from error
        if not self.first.found_blank:
            return outcome
        del outcome  # its surrogates have read uninitialised memory
        return self.again(0)

    def again(self, fill: int, convert: Convert | None = None) -> Outcome:
        return self.trial.run(self._function, Surrogates(fill, convert is widened, self.first.found_blank), convert)


class _PieceJudge(Judge):
    """Compares a compiled piece with runs of its op-by-op baseline."""

    def __init__(self, baseline: Baseline, trial: Trial) -> None:
        self.runs = _EagerRuns(baseline, trial)
        self.doubt = ""  # why the comparison was incomplete, or empty
        super().__init__(self.runs)

    def is_rounding(self, kind: str, path: str, actual: Tensor, expected: Tensor) -> bool:
        """Whether a difference is only rounding. If eager's own error is unknown, any but a gross one passes."""
        if super().is_rounding(kind, path, actual, expected):
            return True
        if self.in_float64[1] or next(self.nudged(), None) is not None:
            return False
        self.doubt = "it differs a little from eager, whose own rounding could not be measured"
        return numerics.errors(actual, expected)[0] <= NEVER_ROUNDING * numerics.typical_size(expected)

    def where_defined(self, outcome: Outcome) -> Outcome:
        """Return the outcome with eager's values in place of undefined elements, such as uninitialised memory.

        An element is undefined if it changes when eager runs with new allocations filled with 1 instead of 0.
        """
        again = self.runs.again(fill=1)

        def merged(kind: str) -> dict[str, Any]:
            values, first, second = (getattr(each, kind) for each in (outcome, self.eager, again))
            return {path: _defined(each, first.get(path), second.get(path)) for path, each in values.items()}

        return dataclasses.replace(
            outcome, outputs=merged("outputs"), state=merged("state"), gradients=merged("gradients")
        )


def _defined(actual: Any, first: Any, second: Any) -> Any:
    values = (actual, first, second)
    if not all(tensors.has_memory(each) and not numerics.form_difference(each, actual) for each in values):
        return actual
    is_defined = (first == second) | (first.isnan() & second.isnan())
    return actual.detach().where(is_defined, first.detach()).requires_grad_(actual.requires_grad)


def _judge_of(baseline: Baseline, trial: Trial) -> _PieceJudge:
    try:
        return _PieceJudge(baseline, trial)
    except Exception as error:
        if not trial.with_gradients or memory.is_out_of_memory(error):
            raise
        cause = first_line(error.__cause__ or error)
    # An op may have no derivative, which is no error until backward is called.
    judge = _PieceJudge(baseline, trial._replace(with_gradients=False))
    judge.doubt = f"only its forward could be compared, as its backward fails op by op ({cause})"
    return judge


def _compare(judge: _PieceJudge, compiled: PieceFunction) -> Finding:
    """Run the compiled piece and judge it. If only its strides differ, try again with a copy into eager's layout."""
    difference = _difference(judge, compiled)
    orders: Orders = ()
    if difference is not None and difference.startswith(LAYOUT):
        orders = orders_in(judge.eager, judge.runs.trial.visible)
        difference = _difference(judge, functools.partial(reordered, compiled, orders))
    if difference is not None:
        return Finding(difference)
    return Finding(orders=orders) if orders else Finding(unchecked=judge.doubt)


def _difference(judge: _PieceJudge, compiled: PieceFunction) -> str | None:
    """Describe the first way in which the compiled piece differs from eager, or return None."""
    try:
        outcome = judge.runs.trial.run(compiled, surrogates := Surrogates(blank=judge.runs.first.found_blank))
    except Exception as error:
        if isinstance(error, Uncheckable) or memory.is_out_of_memory(error):
            raise
        return f"{blame.RAISES} {first_line(error)}"
    if (shared := next(_gradients_shared_only_in(outcome, judge.eager), None)) is not None:
        return shared
    if next(judge.differences(outcome), None) is None:
        return None
    if inlined := judge.runs.first.replaced - surrogates.replaced:
        raise Uncheckable(f"the backend has compiled the code of {min(inlined)}, which must not run twice")
    return next(judge.differences(judge.where_defined(outcome)), None)


def _gradients_shared_only_in(outcome: Outcome, eager: Outcome) -> Iterator[str]:
    """Describe each pair of gradients that share memory in `outcome` but not in `eager`."""
    allowed = set(_overlapping(eager.gradients))
    for pair in _overlapping(outcome.gradients):
        if pair not in allowed:
            yield f"{pair[0]} shares memory with {pair[1]}"


def _overlapping(gradients: dict[str, Any]) -> Iterator[tuple[str, str]]:
    by_storage: dict[int | None, list[str]] = {}
    for name, gradient in gradients.items():
        if tensors.has_memory(gradient):
            by_storage.setdefault(storage_id(gradient), []).append(name)
    for names in by_storage.values():
        for one, other in itertools.combinations(names, 2):
            (start, size), (other_start, other_size) = (tensors.memory_span(gradients[name]) for name in (one, other))
            if max(start, other_start) < min(start + size, other_start + other_size):
                yield one, other
