"""Reading from bytecode whether a function can tell in which order its keyword arguments came."""

import dis
import inspect
import types
from collections.abc import Iterable


def sees_keyword_order(traced: Iterable[types.CodeType]) -> bool:
    """Whether any function does more with its `**kwargs` than look up single keys or pass them on."""
    for code in set(traced):
        if code.co_flags & inspect.CO_VARKEYWORDS:
            name = code.co_varnames[
                code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
            ]
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            uses = (index for index, step in enumerate(steps) if _loads(step, name))
            if name in code.co_cellvars or not all(_ignores_order(steps[index:][:3], name) for index in uses):
                return True
    return False


def _loads(step: dis.Instruction, name: str) -> bool:
    """From Python 3.13, one instruction may load two variables."""
    return "LOAD_FAST" in step.opname and name in (step.argval if isinstance(step.argval, tuple) else [step.argval])


def _ignores_order(steps: list[dis.Instruction], name: str) -> bool:
    """`steps` are the load of the variable and the instructions that follow it."""
    load, use, last = steps[0], steps[1], steps[-1]
    if isinstance(load.argval, tuple) and load.argval[0] == name:
        return False
    if use.opname == "LOAD_CONST":
        return last.opname == "BINARY_SUBSCR" or last.argrepr == "[]"
    if use.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return use.argval in ("get", "pop", "setdefault")
    return use.opname in ("DICT_MERGE", "CONTAINS_OP", "TO_BOOL") or use.opname.endswith(("_IF_FALSE", "_IF_TRUE"))
