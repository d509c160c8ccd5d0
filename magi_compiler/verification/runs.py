"""Running one copy of a call, eagerly or compiled, and recording all that it returns and changes."""

import contextlib
import random
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from magi_compiler.config import CompileConfig
from magi_compiler.report import Report, explain
from magi_compiler.signatures import signature_of
from magi_compiler.switches import disabled
from magi_compiler.verification.contents import flatten
from magi_compiler.verification.copies import Copy, Reach
from magi_compiler.verification.subject import Function, Subject

Convert = Callable[[torch.Tensor], torch.Tensor]


class Call:
    """A target with its arguments."""

    def __init__(self, subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.subject = subject
        self.reach = Reach(subject.function, (subject.instance, subject.module, args, kwargs))


@dataclass
class Outcome:
    """Each dict holds tensors and plain values by their paths."""

    outputs: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # arguments, weights, buffers and variables, after the call
    gradients: dict[str, Any] = field(default_factory=dict)
    generators: dict[str, Any] = field(default_factory=dict)
    drew: bool = False  # whether it took random numbers


@dataclass
class Trial:
    """A compiled run."""

    outcome: Outcome
    report: Report
    error: str | None = None

    def why_not_compiled(self) -> str | None:
        report = self.report
        if self.error is not None:
            return None
        if report.eager_calls or not report.variants:
            why = " ".join(report.notes or report.misses) or "See the switches, enable_if and compile_mode."
            return f"The call ran eagerly, or not through magi_compiler, so there was nothing to check. {why}"
        return None


def run_eagerly(call: Call, convert: Convert | None = None) -> Outcome:
    with call.reach.copied(convert) as copy, disabled():
        return _observe(call.subject, copy, _bound(call.subject, copy))


def run_compiled(call: Call, config: CompileConfig) -> Trial:
    with call.reach.copied() as copy:
        target = call.subject.decorated(_bound(call.subject, copy), config)
        try:
            outcome = _observe(call.subject, copy, target)
        except Exception as error:  # eager did not raise, so whatever this is, it is a difference
            return Trial(Outcome(), explain(target), f"{type(error).__name__}: {error}")
        return Trial(outcome, explain(target))


def _bound(subject: Subject, copy: Copy) -> Function:
    instance = copy.roots[0]
    return subject.function if instance is None else types.MethodType(subject.function, instance)


def _observe(subject: Subject, copy: Copy, function: Function) -> Outcome:
    instance, module, args, kwargs = copy.roots
    arguments = _by_name(function, args, kwargs)
    if module is not None:
        vars(module)["forward"], function = function, module

    def state() -> dict[str, Any]:
        return flatten({"self": instance if module is None else module, **arguments, **_apart(copy, arguments)})

    leaves = {path: copy.leaves.get(id(each), each) for path, each in _tensors(state()).items() if each.requires_grad}
    with _generators_restored():
        before = _generator_states()
        outputs = flatten({"output": function(*args, **kwargs)})
        after, generators = state(), _generator_states()
        after.update({f"{path}.grad": leaf.grad for path, leaf in leaves.items() if leaf.is_leaf})
        gradients = _gradients([*_tensors(outputs).values(), *_tensors(after).values()], leaves)
    drew = any(not torch.equal(before[name], generators[name]) for name in before)
    return Outcome(outputs, after, gradients, generators, drew)


def _apart(copy: Copy, arguments: dict[str, Any]) -> dict[str, Any]:
    taken = {"self", *arguments}
    return {f"outer {name}" if name in taken else name: value for name, value in copy.named_values().items()}


def _by_name(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(signature_of(function).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # a hook may change the arguments on their way to `forward`
        return {"args": args, "kwargs": kwargs}


def _tensors(values: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {path: value for path, value in values.items() if isinstance(value, torch.Tensor)}


def _gradients(results: list[torch.Tensor], leaves: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Backward from every result at once, with fixed random weights: a plain sum would hide a softmax's gradient."""
    results = [each for each in results if each.grad_fn is not None]
    if not results or not torch.is_grad_enabled():
        return {}
    with contextlib.ExitStack() as stack:
        # The graph may reach a leaf that was not copied, such as a library's global.
        for leaf in {*leaves.values(), *_leaves_behind(results)}:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        for device in {each.device.type for each in results} & {"cpu", "cuda"}:
            stack.enter_context(torch.autocast(device, enabled=False))  # as in a training loop
        torch.autograd.backward(results, [_weights_for(each, seed) for seed, each in enumerate(results)])
        return {f"the gradient of {path}": leaf.grad for path, leaf in leaves.items()}


def _weights_for(result: torch.Tensor, seed: int) -> torch.Tensor:
    if type(result) is not torch.Tensor or result.is_nested or result.layout is not torch.strided:
        return torch.ones_like(result)
    generator = torch.Generator().manual_seed(seed)
    eighths = torch.randint(1, 17, result.shape, generator=generator, device="cpu")  # exact in every dtype
    return eighths.to(result) / 8


def _leaves_behind(results: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    pending: list[Any] = [each.grad_fn for each in results]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if isinstance(getattr(node, "variable", None), torch.Tensor):
                yield node.variable


def _generator_states() -> dict[str, torch.Tensor]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    states = {"cpu": torch.get_rng_state(), **{f"cuda:{index}": each for index, each in enumerate(on_gpus)}}
    return {f"the random generator of {device}": each for device, each in states.items()}


@contextlib.contextmanager
def _generators_restored() -> Iterator[None]:
    """So every run starts from the caller's random state, and the caller keeps it."""
    pythons, numpys = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
