"""Which exceptions the traced code would catch at the instruction that is being traced, read from its bytecode."""

import contextlib
import dis
import sys
import types
from collections.abc import Iterator
from typing import Any

from magi_compiler._torch.break_sites import is_users

Classes = tuple[type, ...]
_ANY: Classes = (BaseException,)
_MATCHES = ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH")  # the second is Python 3.10's
_RAISES = ("RERAISE", "RAISE_VARARGS")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE")


def caught(output: Any) -> Classes:
    """The classes that an open `try` or `with` catches, in the current frame or in one of its callers."""
    return tuple(dict.fromkeys(kind for frame in output._current_tx for kind in _caught_in(frame)))


def _caught_in(frame: Any) -> Iterator[type]:
    """The exception classes that one frame catches. A library's handler that only raises again does not count."""
    if sys.version_info < (3, 11):
        pending = [(each.target, _ANY) for each in frame.block_stack if each.inst.opname == "SETUP_FINALLY"]
    else:
        pending = [(each, _ANY) for each in _handler_of(frame.current_instruction)]
    if is_users(frame.f_code):
        yield from (kind for each in frame.stack if "ctx" in vars(each) for kind in _suppressed_by(each.ctx, frame))
    visited = set()
    while pending:
        instruction, classes = pending.pop()
        if (id(instruction), classes) not in visited:
            visited.add((id(instruction), classes))
            if instruction.opname in _RETURNS:
                yield from classes
            elif instruction.opname in _MATCHES and is_users(frame.f_code):
                yield from _named_before(instruction, frame)
            pending += _successors(instruction, classes, frame)


def _handler_of(instruction: Any) -> list[Any]:
    return [instruction.exn_tab_entry.target] if instruction.exn_tab_entry else []


def _successors(instruction: Any, classes: Classes, frame: Any) -> list[tuple[Any, Classes]]:
    """The instructions that may run next, each with the classes that an exception may have if it gets there."""
    name, position = instruction.opname, frame.indexof[instruction]
    if name in _RAISES:
        return [(each, classes) for each in _handler_of(instruction)]
    if name in _RETURNS:
        return []
    if name in _ALWAYS_JUMPS:
        return [(instruction.target, classes)]
    if name in (*_MATCHES, "WITH_EXCEPT_START"):
        jump = next(each for each in frame.instructions[position:] if each.target is not None)
        following = frame.instructions[frame.indexof[jump] + 1]
        if name == "WITH_EXCEPT_START":  # it jumps if the error is suppressed, which `_suppressed_by` covers
            return [(following, classes)]
        return [(following, _named_before(instruction, frame)), (jump.target, classes)]
    return [(each, classes) for each in (*frame.instructions[position + 1 : position + 2], instruction.target) if each]


def _named_before(match: Any, frame: Any) -> Classes:
    """The classes of an `except` clause. Anything but globals, their attributes and tuples gives `BaseException`."""
    end = start = frame.indexof[match]
    while frame.instructions[start - 1].opname in ("LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE"):
        start -= 1
    values: list[Any] = []
    try:
        for step in frame.instructions[start:end]:
            if step.opname == "LOAD_GLOBAL":
                values.append({**frame.f_builtins, **frame.f_globals}[step.argval])
            elif step.opname == "LOAD_ATTR":
                values.append(getattr(values.pop(), step.argval))
            else:
                values.append(tuple(values.pop() for _ in range(step.arg)))
        named = values[-1] if isinstance(values[-1], tuple) else (values[-1],)
    except (LookupError, AttributeError):
        return _ANY
    return named if all(isinstance(each, type) for each in named) else _ANY


def _suppressed_by(context: Any, frame: Any) -> Classes:
    """The classes that a context manager's `__exit__` may swallow. Those that Dynamo builds in swallow none."""
    if (manager := vars(context).get("cm_obj")) is None:
        return ()
    effects = frame.output.side_effects
    if isinstance(manager, contextlib._GeneratorContextManager) and effects.has_pending_mutation_of_attr(
        context, "gen"
    ):
        return tuple(_caught_in(effects.load_attr(context, "gen").inline_tracer))
    code = getattr(type(manager).__exit__, "__code__", None)
    return () if code is not None and _returns_nothing(code) else _ANY


def _returns_nothing(code: types.CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    results = [step for step in steps if step.opname == "RETURN_CONST"]
    results += [before for before, step in zip(steps, steps[1:], strict=False) if step.opname == "RETURN_VALUE"]
    return all(step.opname in ("LOAD_CONST", "RETURN_CONST") and not step.argval for step in results)
