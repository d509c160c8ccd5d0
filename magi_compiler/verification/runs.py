"""Running one copy of a call, eagerly or compiled, and recording all that it returns and changes."""

import contextlib
import random
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from magi_compiler._torch.state import generator_states
from magi_compiler.comparison.outcome import Convert, Outcome, gradients
from magi_compiler.config import CompileConfig
from magi_compiler.report import Report, explain
from magi_compiler.signatures import signature_of
from magi_compiler.switches import disabled
from magi_compiler.verification.contents import flatten
from magi_compiler.verification.copies import Copy, Reachable
from magi_compiler.verification.subject import Function, Subject


class Call:
    """The decorated function that `verify` was given, and everything that it can reach from this call's arguments."""

    def __init__(self, subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.subject = subject
        self.reach = Reachable(subject.function, (subject.instance, subject.module, args, kwargs))


@dataclass
class CompiledRun:
    """The results of running the call compiled, with its report, or the error that it raised."""

    outcome: Outcome
    report: Report
    error: str | None = None

    def why_not_compiled(self) -> str | None:
        report = self.report
        if self.error is None and (report.eager_calls or not report.variants):
            why = " ".join(report.notes or report.misses) or "See the switches, enable_if and compile_mode."
            return f"The call ran eagerly, or not through magi_compiler, so there was nothing to check. {why}"
        return None


def run_eagerly(call: Call, convert: Convert | None = None) -> Outcome:
    with call.reach.copied(convert) as copy, disabled():
        return _observe(copy, _bound(call.subject, copy))


def run_compiled(call: Call, config: CompileConfig) -> CompiledRun:
    with call.reach.copied() as copy:
        unchecked = config.model_copy(update={"check_pieces": False})  # or a faulty piece would run op by op
        target = call.subject.decorated(_bound(call.subject, copy), unchecked)
        try:
            outcome = _observe(copy, target)
        except Exception as error:  # eager did not raise, so whatever this is, it is a difference
            return CompiledRun(Outcome(), explain(target), f"{type(error).__name__}: {error}")
        return CompiledRun(outcome, explain(target))


def _bound(subject: Subject, copy: Copy) -> Function:
    instance = copy.roots[0]
    return subject.function if instance is None else types.MethodType(subject.function, instance)


def _observe(copy: Copy, function: Function) -> Outcome:
    instance, module, args, kwargs = copy.roots
    arguments = _by_name(function, args, kwargs)
    if module is not None:
        vars(module)["forward"], function = function, module

    def state() -> dict[str, Any]:
        owner = instance if module is None else module
        return flatten({"self": owner, **arguments, **_outer_variables(copy, arguments)})

    leaves = {path: copy.leaves.get(id(each), each) for path, each in _tensors(state()).items() if each.requires_grad}
    with _generators_restored():
        before = _generator_states()
        outputs = flatten({"output": function(*args, **kwargs)})
        after, generators = state(), _generator_states()
        after.update({f"{path}.grad": leaf.grad for path, leaf in leaves.items() if leaf.is_leaf})
        results = [*_tensors(outputs).values(), *_tensors(after).values()]
        of_leaves = gradients([each for each in results if each.grad_fn is not None], leaves)
    used_generators = any(not torch.equal(before[name], generators[name]) for name in before)
    return Outcome(outputs, after, of_leaves, generators, used_generators and len(generators) > 1)


def _outer_variables(copy: Copy, arguments: dict[str, Any]) -> dict[str, Any]:
    taken = {"self", *arguments}
    return {f"outer {name}" if name in taken else name: value for name, value in copy.named_values().items()}


def _by_name(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(signature_of(function).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # a hook may change the arguments on their way to `forward`
        return {"args": args, "kwargs": kwargs}


def _tensors(values: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {path: value for path, value in values.items() if isinstance(value, torch.Tensor)}


def _generator_states() -> dict[str, torch.Tensor]:
    states = generator_states(lambda index: True)
    return {f"the random generator of {generator.device}": each for generator, each in states.items()}


@contextlib.contextmanager
def _generators_restored() -> Iterator[None]:
    """Restore the random generators afterwards, so each run starts from the caller's state and leaves it intact."""
    pythons, numpys = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
