"""`fullgraph=False`: plain `torch.compile`, with our split and compile stages as its backend."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch.fx import GraphModule

from magi_compiler import tensors
from magi_compiler._torch import dynamic_dims, dynamo, state, watch
from magi_compiler.cache.program_cache import ProgramCache, UnloadablePiece
from magi_compiler.compiler import artifacts, glue, lower, session
from magi_compiler.compiler.miss import CompileContext
from magi_compiler.config import CompileConfig
from magi_compiler.diagnostics.progress import Progress
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.dims import Mark
from magi_compiler.errors import CompileError, MagiError
from magi_compiler.fingerprint.references import Dependencies
from magi_compiler.ops import registry
from magi_compiler.runtime.glue import LinkedGlue

_REASON = "fullgraph=False traces each graph at every start"


class Caller(Protocol):
    """What this module needs of the target whose call is being compiled."""

    config: CompileConfig
    graphs: list[LinkedGlue]

    @property
    def cache(self) -> ProgramCache: ...

    def note_linked(self, linked: LinkedGlue, stats: Stats) -> None: ...

    def absorb(self, stats: Stats) -> None: ...

    def warn_once(self, what: str, key: str | None = None) -> None: ...


_caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("magi_compiler_caller")


def wrap(function: Callable[..., Any], config: CompileConfig) -> Callable[..., Any]:
    """Dynamo reuses a trace only for the same backend object, so targets with equal settings share the result."""
    registry.check_names(config)
    return dynamo.compile_with_breaks(function, functools.partial(_backend), config.max_variants)


def run(caller: Caller, wrapped: Any, marks: Sequence[Mark], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = _caller.set(caller)
    try:
        with dynamic_dims.marked((mark.tensor, mark.dim, True) for mark in marks), watch.watching():
            return wrapped(*args, **kwargs)
    except dynamo.BackendFailed as error:
        raise error.inner_exception if isinstance(error.inner_exception, MagiError) else error from None
    finally:
        _caller.reset(token)


def _backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What came before a break has already run, so on a failure only this graph can run eagerly."""
    caller, stats = _caller.get(), Stats(traces=1, reasons=[_REASON])
    try:
        with dynamo.compiling(), Progress(caller.cache.tag, stats) as progress:
            context = CompileContext(caller.config, caller.cache, Dependencies(), stats, progress, _REASON)
            linked, written = _compile(module, inputs, context)
            caller.graphs.append(linked)
            caller.note_linked(linked, stats)
        return _guarded(linked, module, inputs, written)
    except CompileError as error:
        if caller.config.on_error == "raise":
            raise
        caller.warn_once(f"runs a graph eagerly, as on_error is 'eager': {str(error).rstrip('.')}", "on_error")
        module.recompile()
        return module.forward
    finally:
        caller.absorb(stats)


def _compile(module: GraphModule, inputs: Sequence[Any], context: CompileContext) -> tuple[LinkedGlue, list[int]]:
    """Also returns the positions of the inputs that are written to."""
    with (backend := session.backend_for(context)).session():
        split = lower.split(module, inputs, backend, context)
        linker = context.cache.linker(context.config, context.dependencies)
        while True:
            with artifacts.compiling(split.pieces, backend, context) as building:
                found = glue.assemble(split, glue.write(split), building.finish(), context.reason)
            context.cache.evict(context.config.cache_max_bytes)
            with suppress(UnloadablePiece):  # the cache offers such a piece only once
                return linker.link_glue(found), split.graph.written_inputs()


def _guarded(linked: LinkedGlue, module: GraphModule, inputs: Sequence[Any], written: list[int]) -> Callable[..., Any]:
    """Dynamo leaves it to AOTAutograd to check which inputs share memory that is written to."""
    expected = _overlaps(inputs, written)
    module.recompile()

    def call(*args: Any) -> Any:
        if written and _overlaps(args, written) != expected:
            return module.forward(*args)
        return (linked.run_with_ranges if state.is_profiling() else linked.run)(*args)

    return call


def _overlaps(values: Sequence[Any], written: list[int]) -> set[tuple[int, int]]:
    nothing = torch.empty(0, device="cpu")
    return tensors.overlaps([each if tensors.has_memory(each) else nothing for each in values], written)
