"""Deciding whether a subgraph (*piece*) runs compiled, once it has matched eager, or op by op, if it has not."""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from magi_compiler.errors import warn_of_fault
from magi_compiler.kernels.autotune import ON_GPU, Tuner
from magi_compiler.runtime.check.layouts import Orders, reordered
from magi_compiler.runtime.check.records import Compile, Finding, Use
from magi_compiler.runtime.functions import PieceFunction, load_script
from magi_compiler.runtime.program import Baseline


class Verdicts:
    """The results of comparing one compiled subgraph with eager, for each power of two of each dynamic size.

    They are stored with the autotuning results, since they also depend on which kernels were chosen.
    """

    def __init__(self, name: str, baseline: Baseline, tuner: Tuner) -> None:
        self.baseline, self._tuner = baseline, tuner
        self._question = f"{ON_GPU if baseline.is_on_gpu else ''}verdicts on {name} {baseline.subject}"
        self.checks, self.seconds = 0, 0.0  # in this process
        self.is_refused = False
        self.notes: list[str] = []
        self.gates: weakref.WeakSet[Any] = weakref.WeakSet()  # those that let calls through to the piece
        self._allowed: dict[str, Orders] = {}  # by class

    def allows(self, sizes: Sequence[int], use: Use) -> bool:
        """Whether the compiled code has passed for these dynamic sizes, and its outputs need no change of layout."""
        return not self.is_refused and self._allowed.get(_class_of(sizes, use)) == ()

    def call(self, use: Use, compiled: PieceFunction, args: list[Any]) -> Sequence[Any]:
        """Run the subgraph, compiled or op by op. At a new class of sizes, compare the two first."""
        size_class = _class_of(args[: self.baseline.symbols], use)
        if not (self.is_refused or size_class in self._allowed or self._recall(size_class, use) or _is_capturing()):
            from magi_compiler.runtime.check.compare import check

            started = self._clock()
            finding = check(self.baseline, use, args)
            self.checks, self.seconds = self.checks + 1, self.seconds + self._clock() - started
            if finding.unchecked:  # if the call's own values were at fault it raises, and the next is checked again
                outputs = self._op_by_op(args) if finding.eager_raises else compiled(args)
                self._record(size_class, use, finding)
                return outputs
            self._record(size_class, use, finding)
        if self.is_refused:
            return self._op_by_op(args)
        orders = self._allowed.get(size_class)
        return reordered(compiled, orders, args) if orders else compiled(args)

    def _clock(self) -> float:
        """Read a clock that excludes this thread's autotuning, which is not a cost of the check."""
        return time.perf_counter() - self._tuner.seconds.get(threading.get_ident(), 0.0)

    @functools.cached_property
    def _op_by_op(self) -> PieceFunction:
        return load_script(self.baseline.script, {}, takes_list=True)

    def _stored(self) -> dict[str, Any]:
        """Read the stored results of this subgraph's checks, by class of sizes.

        A string says why the class could not be checked. A list means that it passed, and names the outputs to copy
        into eager's layout. The key "refused" has the description of a miscompile and the script that reproduces it.
        """
        found = self._tuner.read(self._question)
        return found if isinstance(found, dict) else {}

    def _recall(self, size_class: str, use: Use) -> bool:
        match self._stored():
            case {"refused": [str(fault), str(reproducer)]}:
                self._apply(size_class, use, Finding(fault, reproducer=reproducer))
            case stored if isinstance(unchecked := stored.get(size_class), str):
                self._apply(size_class, use, Finding(unchecked=unchecked))
            case stored if isinstance(orders := stored.get(size_class), list):
                self._apply(size_class, use, Finding(orders=orders))
            case _:
                return False
        return True

    def _record(self, size_class: str, use: Use, finding: Finding) -> None:
        if finding.is_lasting:
            verdict = finding.unchecked or list(finding.orders)
            new = {"refused": [finding.fault, finding.reproducer]} if finding.fault else {size_class: verdict}
            self._tuner.write(self._question, {**self._stored(), **new})
        self._apply(size_class, use, finding)

    def _apply(self, size_class: str, use: Use, finding: Finding) -> None:
        if not finding.fault:
            self._allowed[size_class] = tuple(finding.orders)
            if finding.unchecked:
                self.notes.append(f"{use.name} is unchecked, because {finding.unchecked}.")
        elif not self.is_refused:
            from magi_compiler.runtime.check import reproducer

            self.is_refused = True
            for gate in list(self.gates):
                gate.close()
            where = reproducer.save(finding.reproducer, use.folder)
            self.notes.append(f"{use.name} runs op by op, because {finding.fault}. {where}".rstrip())
            warn_of_fault(self.notes[-1])


class Checks(NamedTuple):
    """The callbacks with which a program compares its compiled subgraphs with eager."""

    verdicts_on: Callable[[str], Verdicts | None]  # by the piece's entry name
    compile: Compile | None


def _class_of(sizes: Sequence[int], use: Use) -> str:
    return f"{[size.bit_length() for size in sizes]} {use.visible}"


def _is_capturing() -> bool:
    """Whether a CUDA graph is being captured. A check must then wait for a later call, as it synchronises."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
