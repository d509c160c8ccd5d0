"""The measurements of one architecture.

Each takes a case, which gives "name", "gradients", "dtype" and "batch_only", and returns its own columns of the row.
"""

import copy
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from architectures import flops, outputs, subjects
from architectures.subjects import SIZES, Subject
from magi_compiler import MagiWarning, explain, magi_compile

Row = dict[str, Any]
_BYSTANDERS = ("transformers/bert", "transformers/llama", "transformers/vit")
_NUDGED_MODELS = 8


class _OpCounter(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops += 1
        return op(*args, **(kwargs or {}))


def builds(case: Row) -> Row:
    try:
        subject = _subject(case)
        outputs.run(subject.model, subject.inputs(0))
    except Exception as error:
        return {"builds": False, "reason": _describe(error)}
    with torch.no_grad(), _OpCounter() as counter:
        subject.model(**subject.inputs(0))
    return {"builds": True, "ops": counter.ops}


def cold(case: Row) -> Row:
    """With an empty cache."""
    subject = _subject(case)
    eager = copy.deepcopy(subject.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", MagiWarning)
        row = _compare(subject, eager, magi_compile)
        report = explain(subject.model)
        if row["matches"]:
            row["compiled_share"] = flops.compiled_share(subject.model, eager, subject.inputs(0))
    return row | {
        "traces": report.traces,
        "eager_calls": report.eager_calls,
        "piece_checks": report.piece_checks,
        "breaks": [str(each) for each in getattr(report, "breaks", ())],
        "reasons": report.reasons,
        "stage_seconds": {stage: round(seconds, 1) for stage, seconds in report.seconds.items()},
        "notes": report.notes,
        "warnings": [str(each.message) for each in caught],
    }


def restart(case: Row) -> Row:
    """With the cache that `cold` left, and other weights."""
    subject = _subject(case, seed=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = _compare(subject, copy.deepcopy(subject.model), magi_compile)
    report = explain(subject.model)
    if not found["matches"]:
        return found | {"reason": f"after a restart, {found['reason']}", "restarts": False}
    if report.traces or report.piece_compiles or not report.cache_hits:
        return {"restarts": False, "reason": "; ".join(report.reasons[:3]) or "no program was loaded"}
    return {"restarts": True}


def peer(case: Row) -> Row:
    """Whether `torch.compile` can capture the model at all."""
    subject = _subject(case)
    found = _compare(subject, copy.deepcopy(subject.model), lambda model: model.compile(backend="eager"))
    return {"torch_compile_matches": found["matches"]}


def use_other_models() -> None:
    """Building and calling a model leaves traces in its library's registries, which must not cause a miss."""
    for name in _BYSTANDERS:
        subjects.build(name)


def _subject(case: Row, seed: int = 0) -> Subject:
    subject = subjects.build(case["name"], seed, case["gradients"], getattr(torch, case["dtype"]))
    subject.batch_only = case["batch_only"]
    return subject


def _compare(subject: Subject, eager: nn.Module, compile_in_place: Callable[[nn.Module], Any]) -> Row:
    unused = copy.deepcopy(eager)
    row: Row = {"matches": True}
    compile_in_place(subject.model)
    for size in SIZES:
        expected = outputs.run(eager, subject.inputs(size))
        try:
            actual = outputs.run(subject.model, subject.inputs(size))
        except Exception as error:
            return {"matches": False, "reason": _describe(error), "traceback": traceback.format_exc()[-6000:]}
        if difference := outputs.difference(actual, expected):
            others = [_run_up_to(size, outputs.nudged(unused, seed), subject) for seed in range(_NUDGED_MODELS)]
            if outputs.difference(outputs.without_noise(actual, expected, others), expected):
                return {"matches": False, "reason": f"at size {size}, {difference}"}
            row["within_noise"] = f"at size {size}, {difference}"
    return row


def _run_up_to(size: int, model: nn.Module, subject: Subject) -> dict[str, torch.Tensor]:
    """The results at this size, after calls at the earlier ones, which may change the model's buffers."""
    return [outputs.run(model, subject.inputs(each)) for each in SIZES if each <= size][-1]


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:1000]
