"""What a function's code names, read from its bytecode without running it."""

import dis
import functools
import types

from magi_compiler.fingerprint.digests import code_digest, nested_code

_FILLING_METHODS = {"append", "add", "setdefault", "update", "pop", "clear"}


class Reads:
    """The names that a code object and its nested functions use. Disassembly is slow, so it is done on demand."""

    def __init__(self, code: types.CodeType) -> None:
        self._codes = list(nested_code(code))
        self._opcodes = {opcode for inner in self._codes for opcode in inner.co_code[::2]}
        self.digest = code_digest(code)
        self.names = sorted({name for inner in self._codes for name in inner.co_names})  # of globals and attributes
        constants = (each for inner in self._codes for item in inner.co_consts for each in _flat(item))
        # Any name or string in the code may name an attribute.
        self.words = frozenset([*self.names, *(each for each in constants if isinstance(each, str))])
        self.fills_containers = self._has("STORE_SUBSCR") or not _FILLING_METHODS.isdisjoint(self.names)

    def _has(self, *operations: str) -> bool:
        return any(dis.opmap[name] in self._opcodes for name in operations)

    @functools.cached_property
    def _steps(self) -> list[dis.Instruction]:
        return [step for inner in self._codes for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]

    def _operands(self, *operations: str) -> list[str]:
        steps = self._steps if self._has(*operations) else []
        return sorted({step.argval for step in steps if step.opname in operations})

    @functools.cached_property
    def globals(self) -> list[str]:
        return self._operands("LOAD_GLOBAL", "LOAD_NAME")

    @functools.cached_property
    def rebound(self) -> list[str]:
        """The globals and closure variables that the code assigns to."""
        has_closure = bool(self._codes[0].co_freevars)
        return self._operands("STORE_GLOBAL", *["STORE_DEREF"] * has_closure)

    @functools.cached_property
    def imports(self) -> list[tuple[str, int, tuple[str, ...]]]:
        """For each `import`, the module, its number of leading dots, and the names that are taken from it."""
        steps = self._steps if self._has("IMPORT_NAME") else []
        return [
            (step.argval, steps[index - 2].argval, steps[index - 1].argval or ())
            for index, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ]


reads_of = functools.lru_cache(maxsize=4096)(Reads)


def _flat(constant: object) -> tuple[object, ...]:
    return tuple(constant) if isinstance(constant, tuple | frozenset) else (constant,)
