"""Finding the first op at which a compiled subgraph differs from eager, by bisecting on prefixes of its ops."""

import bisect
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from magi_compiler.errors import MagiWarning
from magi_compiler.runtime.check.records import Compile
from magi_compiler.runtime.functions import PieceFunction, load_script
from magi_compiler.runtime.program import Baseline
from magi_compiler.runtime.script import (
    CallFunction,
    CallMethod,
    Free,
    Group,
    Instruction,
    Return,
    Script,
    defined_by,
    used_by,
)

Compare = Callable[[Baseline, PieceFunction], str | None]
RAISES = "it raises"  # how a difference begins if the compiled code raises an error


def first_wrong_op(
    baseline: Baseline, args: Sequence[Any], difference: str, compile: Compile | None, compare: Compare
) -> str:
    """Find the first wrong op in a miscompiled subgraph. Returns a phrase to append to "differs from eager".

    If the fault vanishes when the subgraph is compiled again, the phrase names the op that produces the wrong output.
    """
    script = baseline.script
    ops = [each for each in script.instructions if not isinstance(each, Free | Return)]

    def is_wrong(count: int) -> bool:
        assert compile is not None
        start = baseline._replace(script=_beginning(script, ops, count))
        function = load_script(with_sizes_from_operands(start, args), {})
        found = compare(start, compile(function, frozenset(args[: baseline.symbols])))
        return found is not None and found.startswith(RAISES) == difference.startswith(RAISES)

    with suppress(Exception), warnings.catch_warnings():  # a backend that miscompiles may also raise anything
        warnings.simplefilter("ignore", MagiWarning)  # they would be about programs that the user does not run
        if compile is not None and is_wrong(len(ops)):
            at = bisect.bisect_left(range(1, len(ops)), True, key=is_wrong)
            return f", first at {_name_of(ops[at], script)}, which is op {at + 1} of {len(ops)}"
    returned = script.instructions[-1].args[0]
    if isinstance(returned, Group) and (output := re.match(r"(?:the \w+ of )?output (\d+)", difference)):
        value = returned.items[int(output[1])]
        for producer in (each for each in ops if getattr(each, "result", None) == value):
            return f", at or before {_name_of(producer, script)}"
    return f", at one of {', '.join(dict.fromkeys(_name_of(each, script) for each in ops))}"


def _beginning(script: Script, ops: Sequence[Instruction], count: int) -> Script:
    """Cut a script down to its first `count` ops. The new script returns the values that the later ops would use."""
    rest = [*ops[count:], script.instructions[-1]]
    needed = {value for each in rest for value in used_by(each)}
    results = [value for each in ops[:count] for value in defined_by(each) if value in needed]
    return script._replace(instructions=[*ops[:count], Return([Group("tuple", results)])])


def with_sizes_from_operands(baseline: Baseline, args: Sequence[Any]) -> Script:
    """Rewrite a script to read each dynamic size from an operand's shape, so that a new trace keeps it dynamic."""
    dims = {
        size: (at, dim)
        for at, each in enumerate(args)
        if type(each) is torch.Tensor and not each.is_nested
        for dim, size in enumerate(each.shape)
    }
    known = [(symbol, *dims[size]) for symbol, size in enumerate(args[: baseline.symbols]) if size in dims]
    reads = [CallMethod(symbol, "size", [at, str(dim)], {}) for symbol, at, dim in known]
    return baseline.script._replace(instructions=[*reads, *baseline.script.instructions])


def _name_of(op: Instruction, script: Script) -> str:
    if isinstance(op, CallFunction):
        return re.split(r"[:.]", str(script.names[op.function].payload).removesuffix(".default"))[-1]
    return op.method if isinstance(op, CallMethod) else "getitem"
