"""Listing the globals, attributes and imports that a function uses, from its bytecode and without running it."""

import collections
import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

_CACHE_METHODS = {"append", "add", "setdefault", "update", "pop", "clear"}
_MUTATING_METHODS = {
    *_CACHE_METHODS,
    *("appendleft", "extend", "insert", "sort", "reverse", "popleft", "popitem", "remove", "discard"),
}


class CodeNames:
    """The names in a code object and in the functions nested in it. Disassembly is slow, so it is done on demand."""

    def __init__(self, code: types.CodeType) -> None:
        self._codes = list(nested_code(code))
        self._opcodes = {opcode for inner in self._codes for opcode in inner.co_code[::2]}
        self.names = sorted({name for inner in self._codes for name in inner.co_names})  # of globals and attributes
        constants = (each for inner in self._codes for item in inner.co_consts for each in _flat(item))
        # Any name or string in the code may name an attribute.
        self.words = frozenset([*self.names, *(each for each in constants if isinstance(each, str))])
        self.may_fill_a_cache = self._has("STORE_SUBSCR") or not _CACHE_METHODS.isdisjoint(self.names)

    def _has(self, *operations: str) -> bool:
        return any(dis.opmap[name] in self._opcodes for name in operations)

    @functools.cached_property
    def _instructions(self) -> list[dis.Instruction]:
        return [each for inner in self._codes for each in dis.get_instructions(inner) if each.opname != "EXTENDED_ARG"]

    def _operands(self, *operations: str) -> list[str]:
        instructions = self._instructions if self._has(*operations) else []
        return sorted({each.argval for each in instructions if each.opname in operations})

    @functools.cached_property
    def globals(self) -> list[str]:
        return self._operands("LOAD_GLOBAL", "LOAD_NAME")

    @functools.cached_property
    def rebound(self) -> list[str]:
        """The globals and closure variables that the code assigns to."""
        if self._codes[0].co_freevars:
            return self._operands("STORE_GLOBAL", "STORE_DEREF")
        return self._operands("STORE_GLOBAL")

    @functools.cached_property
    def imports(self) -> list[tuple[str, int, tuple[str, ...]]]:
        """List the `import` statements, each as the module, its number of leading dots, and the names taken from it."""
        instructions = self._instructions if self._has("IMPORT_NAME") else []
        return [
            (each.argval, instructions[index - 2].argval, instructions[index - 1].argval or ())
            for index, each in enumerate(instructions)
            if each.opname == "IMPORT_NAME"
        ]

    @functools.cached_property
    def mentioned(self) -> set[str]:
        """The names of all globals, attributes and closure variables used, plus the plain string constants."""
        others = (each for inner in self._codes for each in (*inner.co_freevars, *inner.co_consts))
        return {*self.names, *(each for each in others if isinstance(each, str))}

    @functools.cached_property
    def assigned(self) -> set[str]:
        """The globals, attributes and closure variables that the code assigns to or deletes."""
        writes = (each for each in self._instructions if each.opname.startswith(("STORE_", "DELETE_")))
        return {name for each in writes if not each.opname.startswith("STORE_FAST") for name in _names_of(each)}

    @functools.cached_property
    def mutated(self) -> set[str]:
        """The names on the path to each container that the code mutates, such as `a` and `b` in `a.b[i] = x`."""
        return {name for inner in self._codes for name in _mutated_by(inner)}


names_in = functools.lru_cache(maxsize=4096)(CodeNames)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for item in code.co_consts:
        if isinstance(item, types.CodeType):
            yield from nested_code(item)


def cell_values(fn: types.FunctionType) -> Iterator[Any]:
    """The values in a function's closure, with None for a variable that is not assigned yet."""
    for cell in fn.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield None


@functools.cache
def dotted_names(code: types.CodeType) -> list[list[str]]:
    """List the attribute chains on globals, such as `torch.nn.functional`, that the code itself loads.

    Nested functions are not searched.
    """
    found: list[list[str]] = []
    is_open = False
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_GLOBAL":
            found.append([each.argval])
        elif is_open and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1].append(each.argval)
        is_open = each.opname == "LOAD_GLOBAL" or (is_open and each.opname in ("LOAD_ATTR", "EXTENDED_ARG"))
    return found


def _flat(constant: object) -> tuple[object, ...]:
    return tuple(constant) if isinstance(constant, tuple | frozenset) else (constant,)


def _names_of(instruction: dis.Instruction) -> tuple[str, ...]:
    """The variables or the attribute that an instruction names. From Python 3.13, it may name two."""
    if instruction.opcode not in (*dis.hasname, *dis.haslocal, *dis.hasfree):
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _mutated_by(code: types.CodeType) -> Iterator[str]:
    # The names in `a.b[i]` that lead to the container are those that begin where the whole expression does.
    beginning_at = collections.defaultdict[Any, set[str]](set)
    aliases = collections.defaultdict[str, set[str]](set)  # for a local, the names of what was assigned to it
    lines, line, previous = dict(dis.findlinestarts(code)), None, None
    for each in dis.get_instructions(code):
        line = lines.get(each.offset, line)
        start = line, getattr(getattr(each, "positions", None), "col_offset", None)  # Python 3.10 has no columns
        for name in _names_of(each):
            if each.opname.startswith("STORE_FAST"):
                aliases[name] |= beginning_at[previous]
            beginning_at[start] |= {name, *aliases[name]}
        is_mutating = each.opcode in dis.hasname and each.argval in _MUTATING_METHODS
        if is_mutating or each.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            yield from beginning_at[start]
        previous = start
