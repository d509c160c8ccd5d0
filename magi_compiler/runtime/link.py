"""Linking: turning a program (one trace as plain data, see `program.py`) into a callable, which is a *variant*.

A call's *roots* are the function and its arguments. Every value that a guard checks is reached from them.
"""

import builtins
import functools
import marshal
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from magi_compiler import waits
from magi_compiler._torch.attributes import GLOBAL_HOOKS
from magi_compiler._torch.generated import SUBSTITUTE_MODULES
from magi_compiler._torch.state import without_torch_function
from magi_compiler.config import CompileConfig
from magi_compiler.errors import CompileError
from magi_compiler.fingerprint import references
from magi_compiler.fingerprint.references import Reference
from magi_compiler.guards import bind, inputs_only
from magi_compiler.guards.checker import Checker, Instruction, Op
from magi_compiler.guards.scope import Scope
from magi_compiler.guards.steps.context import BindContext
from magi_compiler.runtime.appends import Appends
from magi_compiler.runtime.check.verdicts import Checks
from magi_compiler.runtime.dispatch import make_checker
from magi_compiler.runtime.functions import PieceFunction
from magi_compiler.runtime.glue import LinkedGlue
from magi_compiler.runtime.program import Glue, Program


@dataclass(frozen=True, eq=False)
class Variant:
    """A traced program, bound to a live model and ready to run.

    `check` takes the function and its arguments, and returns the weights, or None if a guard fails. `run` takes the
    same arguments followed by those weights.
    """

    program: Program
    glue: LinkedGlue
    check: Checker
    run: Callable[..., Any]
    run_with_ranges: Callable[..., Any]  # `run`, with a profiler range around each subgraph
    run_ahead: Callable[..., Any]  # `run`, for a call that must first do a deferred wait for the GPU (`waits.py`)
    referents: list[weakref.ref[Any]]
    hookless_check: Callable[[], Checker]  # makes a `check` that ignores global module hooks

    @property
    def is_alive(self) -> bool:
        """Whether all the objects that the guards refer to weakly still exist. If not, no call can match again."""
        return all(each() is not None for each in self.referents)


@dataclass(frozen=True)
class Linker:
    """Makes stored programs callable: it binds their guards to one call's objects, and loads their compiled code."""

    config: CompileConfig
    dependencies: Mapping[str, str]
    load_piece: Callable[[str], PieceFunction]
    checks: Checks | None

    def link_glue(self, glue: Glue, appends: bool = False) -> LinkedGlue:
        """Load a graph's compiled subgraphs. All are tried before raising, so one recompile can replace them."""
        loaded, failures = {}, []
        for name in glue.entries:
            try:
                loaded[name] = self.load_piece(name)
            except CompileError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return LinkedGlue(glue, loaded.__getitem__, self.config, self.checks, appends)

    def link(self, program: Program, roots: Sequence[Any]) -> Variant:
        """Bind a program to one call's function and arguments, and load its compiled code.

        Raises `bind.Mismatch`, before anything is loaded, if the guards reject the call.
        """
        binding = bind.bind(program.guards, roots, self.dependencies)
        instructions, weights = binding.instructions, program.guards.weights
        if self.config.guard_mode == "unsafe_inputs_only":
            instructions, weights = inputs_only.prune(instructions, binding.values, len(roots), weights)
        glue = self.link_glue(program.glue, bool(program.appends))
        run, run_with_ranges = (
            _with_bytecode(program, binding.objects, function) for function in (glue.run, glue.run_with_ranges)
        )
        check = make_checker(instructions, len(roots), weights)
        hookless = functools.partial(make_checker, _without_hook_checks(binding), len(roots), program.guards.weights)
        run_ahead = waits.settling_first(run)
        if _has_no_effect_before_the_glue(program):
            waiting = glue.run if glue.auto_graphs else waits.settling_first(glue.run)
            run_ahead = _with_bytecode(program, binding.objects, waiting)
        runs = (run, run_with_ranges, run_ahead)
        return Variant(program, glue, check, *runs, binding.referents, functools.cache(hookless))


def _has_no_effect_before_the_glue(program: Program) -> bool:
    return program.glue.is_repeatable and any(kind == "glue" for kind, _ in program.bytecode.globals.values())


def _without_hook_checks(binding: BindContext) -> list[Instruction]:
    tables = {id(getattr(torch.nn.modules.module, name)) for name in GLOBAL_HOOKS}
    dropped = [(Op.LENGTH, register, 0) for register, value in enumerate(binding.values) if id(value) in tables]
    return [each for each in binding.instructions if each[0] is not Op.LENGTH or each not in dropped]


def _with_bytecode(program: Program, objects: dict[int, Any], glue: Callable[..., Any]) -> Callable[..., Any]:
    if not program.appends:
        return _bytecode_function(program, objects, glue)
    appends = Appends(program.appends)
    return appends.around_bytecode(_bytecode_function(program, objects, appends.around_glue(glue)))


def _bytecode_function(program: Program, objects: dict[int, Any], glue: Callable[..., Any]) -> Callable[..., Any]:
    def resolve(reference: Reference) -> Any:
        kind, payload = reference
        if kind == "glue":
            return without_torch_function(glue) if payload else glue
        if kind == "builtins":
            return vars(builtins)
        if kind in ("slot", "scope"):
            return objects[payload] if kind == "slot" else Scope(objects[payload])
        if kind == "method":
            return getattr(resolve(Reference(*payload[0])), payload[1])
        if kind == "name" and payload in SUBSTITUTE_MODULES:
            return SUBSTITUTE_MODULES[payload]
        return references.resolve(reference, program.guards.live)

    code = marshal.loads(program.bytecode.code)
    constants = list(code.co_consts)
    for index, reference in program.bytecode.constants:
        constants[index] = resolve(reference)
    names = {"__builtins__": builtins, **{name: resolve(each) for name, each in program.bytecode.globals.items()}}
    return types.FunctionType(code.replace(co_consts=tuple(constants)), names)
