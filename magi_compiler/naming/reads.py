"""What a function's code names, read from its bytecode without running it."""

import dis
import functools
import types
from dataclasses import dataclass

from magi_compiler.naming.digests import code_digest, nested_code

_FILLING_METHODS = {"append", "add", "setdefault", "update", "pop", "clear"}


@dataclass(frozen=True)
class Reads:
    digest: str
    globals: tuple[str, ...]
    words: frozenset[str]  # every name and string in the code: any of them may name an attribute
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]  # the module, its number of leading dots, the names taken
    rebound: frozenset[str]  # the globals and closure variables that it assigns to
    fills_containers: bool


@functools.lru_cache(maxsize=4096)
def reads_of(code: types.CodeType) -> Reads:
    """Covers the functions that are defined inside the code too."""
    codes = list(nested_code(code))
    steps = [step for inner in codes for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
    names = {name for inner in codes for name in inner.co_names}
    constants = [each for inner in codes for item in inner.co_consts for each in _flat(item)]
    return Reads(
        digest=code_digest(code),
        globals=tuple(sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})),
        words=frozenset(names.union(each for each in constants if isinstance(each, str))),
        imports=tuple(
            (step.argval, steps[index - 2].argval, steps[index - 1].argval or ())
            for index, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ),
        rebound=frozenset(step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")),
        fills_containers=bool(names & _FILLING_METHODS) or any(step.opname == "STORE_SUBSCR" for step in steps),
    )


def _flat(constant: object) -> tuple[object, ...]:
    return tuple(constant) if isinstance(constant, tuple | frozenset) else (constant,)
