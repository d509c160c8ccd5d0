"""Reading from bytecode whether a function can tell in which order its keyword arguments came."""

import dis
import inspect
import types
from collections.abc import Iterable, Iterator

from magi_compiler._torch.frames import extra_keywords
from magi_compiler.code_names import nested_code

_KEY_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF")


def ignores_order_of(code: types.CodeType, names: Iterable[str]) -> bool:
    """Whether the function behaves the same for any order of these keywords, apart from passing them on."""
    return len(extra_keywords(code, names)) < 2 or not sees_keyword_order([code])


def sees_keyword_order(traced: Iterable[types.CodeType]) -> bool:
    """Whether any function does more with its `**kwargs` than use single keys or pass them on."""
    for code in set(traced):
        if code.co_flags & inspect.CO_VARKEYWORDS:
            name = code.co_varnames[
                code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
            ]
            closures = [each for each in nested_code(code) if each is not code and name in each.co_freevars]
            if not all(_ignores_order(use, name) for each in (code, *closures) for use in _uses(each, name)):
                return True
            if any(use[1].opname == "DICT_MERGE" for each in closures for use in _uses(each, name)):
                return True  # where a closure passes them on is not followed
    return False


def _uses(code: types.CodeType, name: str) -> Iterator[list[dis.Instruction]]:
    """Yield each instruction that loads the variable, with the two instructions that follow it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    is_cell = name in (*code.co_cellvars, *code.co_freevars)
    return (steps[index:][:3] for index, step in enumerate(steps) if _loads(step, name, is_cell))


def _loads(step: dis.Instruction, name: str, is_cell: bool) -> bool:
    """Whether the instruction loads the variable. From Python 3.13, one instruction may load two."""
    is_load = step.opname.startswith("LOAD") and "DEREF" in step.opname if is_cell else "LOAD_FAST" in step.opname
    return is_load and name in (step.argval if isinstance(step.argval, tuple) else [step.argval])


def _ignores_order(steps: list[dis.Instruction], name: str) -> bool:
    load, use, last = steps[0], steps[1], steps[-1]
    if isinstance(load.argval, tuple) and load.argval[0] == name:
        return load.argval[1] != name and _subscripts(use)
    if use.opname in _KEY_LOADS:
        return _subscripts(last)
    if use.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return use.argval in ("get", "pop", "setdefault")
    return use.opname in ("DICT_MERGE", "CONTAINS_OP", "TO_BOOL") or use.opname.endswith(("_IF_FALSE", "_IF_TRUE"))


def _subscripts(step: dis.Instruction) -> bool:
    return step.opname in ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR") or step.argrepr == "[]"
