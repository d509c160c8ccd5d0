"""`verify`: running copies of a model compiled and eagerly, comparing them, and finding the stage that differs."""

import gc
from dataclasses import replace
from typing import Any

from magi_compiler.verification import stages
from magi_compiler.verification.judge import CallJudge
from magi_compiler.verification.result import Verification
from magi_compiler.verification.runs import Call, run_compiled
from magi_compiler.verification.subject import Subject, uncounted

__all__ = ["Verification", "verify"]


def verify(target: Any, /, *args: Any, **kwargs: Any) -> Verification:
    """Check that `target(*args, **kwargs)` gives eager's answer when it is compiled.

    The result is true if compiled code ran, and if the outputs, whatever the call writes, the gradients and the random
    generators agree. Otherwise it lists the differences, and names the first stage or piece that causes them.
    Everything runs on copies, under the caller's grad mode and autocast. An exception of the eager call is raised.

    Args:
        target: a decorated instance, function or method, or an instance of a decorated class. One that is not
            decorated is compiled with the global settings.
    """
    try:
        with uncounted():
            return _verify(Call(Subject.of(target), args, kwargs))
    finally:
        gc.collect()  # the copies are as large as the model, and `explain()` would list them while they live


def _verify(call: Call) -> Verification:
    name, judge = call.subject.name, CallJudge(call)
    run = run_compiled(call, call.subject.config)
    differences = judge.differences_in(run)
    if (why := run.why_not_compiled()) is not None:
        return Verification(name, stage="not compiled", cause=why, differences=differences)
    if not differences:
        return Verification(name, compared=judge.counts(), notes=run.report.notes)
    return replace(stages.find_fault(call, judge), differences=differences, notes=run.report.notes)
