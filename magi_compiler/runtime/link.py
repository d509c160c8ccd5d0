"""`link`: the one way from a program, fresh or stored, to something that can be called."""

import builtins
import marshal
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from magi_compiler._torch.kernels import STAND_IN_MODULES
from magi_compiler.naming import references
from magi_compiler.naming.references import Reference
from magi_compiler.runtime import guards
from magi_compiler.runtime.dispatch import make_checker
from magi_compiler.runtime.instructions import Checker
from magi_compiler.runtime.loaders import PieceFunction, instantiate
from magi_compiler.runtime.program import Program


@dataclass(frozen=True, eq=False)
class Variant:
    """A linked program. `run` takes the roots, and then the weights that `check` gathered."""

    program: Program
    check: Checker
    run: Callable[..., Any]


class Scope:
    """Gives attribute access to a function's globals, as its module would if it had one."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def link(
    program: Program, roots: Sequence[Any], dependencies: Mapping[str, str], load_piece: Callable[[str], PieceFunction]
) -> Variant:
    """Raises `guards.Mismatch`, before any piece is loaded, if the program does not fit these roots."""
    binding = guards.bind(program, roots, dependencies)
    glue = instantiate(program.glue, {f"piece{index}": load_piece(name) for index, name in enumerate(program.pieces)})

    def resolve(reference: Reference) -> Any:
        kind, payload = reference
        if kind == "glue":
            return glue
        if kind == "builtins":
            return vars(builtins)
        if kind in ("slot", "scope"):
            return binding.objects[payload] if kind == "slot" else Scope(binding.objects[payload])
        if kind == "name" and payload in STAND_IN_MODULES:
            return STAND_IN_MODULES[payload]
        return references.resolve(reference, program.live)

    code = marshal.loads(program.entry)
    constants = list(code.co_consts)
    for index, reference in program.entry_constants:
        constants[index] = resolve(reference)
    names = {"__builtins__": builtins, **{name: resolve(each) for name, each in program.entry_globals.items()}}
    entry = types.FunctionType(code.replace(co_consts=tuple(constants)), names)
    return Variant(program, make_checker(binding.instructions, len(roots), program.weights), entry)
