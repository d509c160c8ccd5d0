"""The compile driver: loading or compiling code for a call that fails the guards of all code compiled so far.

A *program* is one compiled trace as plain data, and a *variant* is a program that is linked and ready to run.
"""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch

from magi_compiler import containers, dims
from magi_compiler._torch import state
from magi_compiler._torch.dispatch_modes import no_dispatch_modes
from magi_compiler.cache import break_cache, summary
from magi_compiler.cache.break_cache import GraphBreak
from magi_compiler.cache.ingredients import program_ingredients
from magi_compiler.cache.keys import Ingredients, for_any_cpu, with_extensions
from magi_compiler.cache.lookup import look_up
from magi_compiler.cache.program_cache import ProgramCache, UnloadablePiece
from magi_compiler.compiler import graph_breaks, other_threads
from magi_compiler.compiler.call_terms import in_terms_of_the_call
from magi_compiler.compiler.graph_breaks import BrokenGraph
from magi_compiler.compiler.miss import CompileContext, Miss
from magi_compiler.config import CompileConfig, CudaGraphMode, FSDPConfig, OffloadConfig
from magi_compiler.diagnostics.miss_log import MissLog
from magi_compiler.diagnostics.progress import Progress
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.errors import CacheMissError, CaptureError, NeedsEagerCall
from magi_compiler.fingerprint.references import Dependencies
from magi_compiler.guards.bind import Mismatch
from magi_compiler.integrations import diffusers
from magi_compiler.integrations.transformers import output_capturing
from magi_compiler.runtime import garbage
from magi_compiler.runtime.functions import PieceFunction
from magi_compiler.runtime.link import Linker, Variant
from magi_compiler.runtime.program import Program
from magi_compiler.runtime.signature import Signature

_DIAGNOSIS_SETTINGS = {"check_pieces": False, "disable_cache": True, "cudagraph_mode": CudaGraphMode.NONE}
log = logging.getLogger("magi_compiler")
_PART, _FIRST, _FAULTY = "part of the target", "first call", "a faulty piece"


@dataclass(frozen=True)
class Refusal:
    """The driver's answer when the call is to run eagerly, with nothing compiled."""

    warning: str = ""


@dataclass(frozen=True)
class Deferral:
    """The driver's answer when the call is to run eagerly while a background worker compiles it."""

    reason: str
    key: Ingredients


Found = Variant | Refusal | Deferral | GraphBreak


@other_threads.waiting_for_imports()
def handle_miss(miss: Miss, config: CompileConfig, cache: ProgramCache, stats: Stats) -> Found:
    """Load or compile code for a call, retrying if needed. Raises `BrokenGraph` at a new or forbidden graph break."""
    cache.forget_failures()
    diffusers.prepare_context_parallel_hooks(miss.signature.function, (*miss.args, *miss.kwargs.values()))
    while True:
        # A new program may take up a stored piece that does not load. The cache offers such a piece only once.
        with suppress(UnloadablePiece), ExitStack() as afterwards:
            try:
                found = load_or_compile(miss, config, cache, stats, afterwards)
            except BrokenGraph as error:
                if not _install_output_hooks(miss, config, cache, error.found):
                    if not miss.accepts_breaks:
                        raise
                    error.__context__ = None  # so that the trace's frames are garbage too
                    raise error.with_traceback(None) from None
                stats.misses.clear()
            except NeedsEagerCall:
                return Refusal()
            else:
                if found is not None:
                    return found


def _install_output_hooks(miss: Miss, config: CompileConfig, cache: ProgramCache, found: GraphBreak) -> bool:
    """Install transformers' output hooks if installing them lazily caused the graph break. Returns whether it did."""
    if not output_capturing.is_installing(found.stack):
        return False
    remember_break(miss, config, cache, found)  # first, because the set-up changes the kind of call
    return output_capturing.install((*miss.args, *miss.kwargs.values()))


def remember_break(miss: Miss, config: CompileConfig, cache: ProgramCache, found: GraphBreak) -> None:
    break_cache.add(cache, graph_breaks.key_of(miss, key_of(miss, config)), found)


def load_or_compile(
    miss: Miss, config: CompileConfig, cache: ProgramCache, stats: Stats, afterwards: ExitStack
) -> Found | None:
    """Run the stages in order: look up, trace, split, compile, guard, link and store. None means "try again"."""
    marks = dims.marks_for_call(miss.signature.function, miss.dims, miss.args, miss.kwargs) + _inherited_marks(miss)
    key, dependencies = key_of(miss, config), Dependencies()
    may_compile = config.compile_on_miss is True and not config.assert_cache_hit
    linker = cache.linker(config, dependencies, functools.partial(_compile_alone, config) if may_compile else None)

    start = other_threads.mark()
    if isinstance(found := look_up(cache, key, miss.roots, linker, stats), Variant):
        return found
    if (known := break_cache.find(cache, graph_breaks.key_of(miss, key))) is not None:
        arguments = (*miss.args, *miss.kwargs.values())
        is_avoided = output_capturing.is_installing(known.stack) and output_capturing.install(arguments)
        if is_avoided or miss.accepts_breaks:
            return None if is_avoided else known
    stats.misses.append(reason := _in_users_terms(found, miss))
    if (refusal := _refusal(miss, config, cache.tag, reason)) is not None:
        return refusal
    if miss.expected_break is not None:
        raise BrokenGraph(cache.tag, miss.expected_break)
    is_deferred = config.compile_on_miss == "background"
    if not is_deferred and other_threads.waited_since(start):
        stats.misses.pop()
        return None
    if not (reason.startswith(_FIRST) or miss.is_warming_up):  # as for a prompt, and then the first step of decoding
        miss.log.add(reason, "runs eagerly while a worker compiles it" if is_deferred else "waits for a compile")
    if is_deferred:
        log.info("%s: running eagerly and compiling in the background, because %s", cache.tag, reason)
        return Deferral(reason, key)

    with Progress(cache.tag, stats, reason, miss.part) as progress:
        progress.stage("importing the compiler")  # only now, so that a warm start imports neither Dynamo nor Inductor
        with garbage.uncollected():
            from magi_compiler.compiler import (
                artifacts,
                glue,
                guard_stage,
                lower,
                offloaded_weights,
                served_ops,
                session,
                tracing,
            )

        context = CompileContext(config, cache, dependencies, stats, progress, reason)
        with (
            session.compiling(context, miss.args, afterwards) as backend,
            other_threads.compiling(),
            tracing.traced(miss, marks, key, context) as trace,
        ):
            split = lower.split(trace.module, trace.inputs, backend, context)
            streamed = offloaded_weights.choose(trace, split, cache.tag)
            finish_served_ops = served_ops.start(split, backend, context)
            with artifacts.compiling(split.pieces, backend, context) as building:
                # The C++ compiler runs meanwhile. The guards include what the backend has assumed of sizes.
                script = glue.write(split, streamed.positions)
                used = building.dependencies | script.dependencies
                guarded = guard_stage.guard(miss, trace, split, streamed.devices, used, context)
                pieces = building.finish()
            obstacles = [*script.obstacles, *guarded.obstacles, *pieces.obstacles]
            whole = glue.assemble(split, script, pieces, miss.signature, reason, obstacles)._replace(
                served=finish_served_ops(), is_repeatable=glue.is_repeatable(split, script, trace.capture)
            )
            program = Program(guarded.guards, guarded.bytecode, whole, trace.capture.history, guarded.appends)

        progress.stage("storing")
        variant = _link_new(program, miss, linker, cache.tag)
        key = (
            for_any_cpu(key)
            if pieces.suit_any_cpu and whole.served is None
            else with_extensions(key, pieces.extensions)
        )
        cache.add_program(program, key, _describe(program, miss), config.cache_max_bytes)
        return variant


def _compile_alone(config: CompileConfig, function: Callable[..., Any], dynamic_sizes: frozenset[int]) -> PieceFunction:
    """Return a function that compiles and runs `function`, a few ops of a faulty subgraph, with no cache.

    The check against eager uses it to find the op at fault.
    """
    config = config.model_copy(
        update={**_DIAGNOSIS_SETTINGS, "offload_config": OffloadConfig(), "fsdp_config": FSDPConfig()}
    )
    signature = Signature(function)

    @state.never_traced
    def run(args: list[Any]) -> Any:
        roots = signature.bind(*args)
        miss = Miss(signature, roots, tuple(args), {}, (), False, MissLog(_FAULTY), varying_sizes=dynamic_sizes)
        with no_dispatch_modes():  # those that the check of pieces has entered
            variant = handle_miss(miss, config, ProgramCache(_FAULTY, config), Stats())
            assert isinstance(variant, Variant)
            weights = variant.check(*roots)
        return variant.run(*roots, weights)  # type: ignore[no-any-return]

    return run


def key_of(miss: Miss, config: CompileConfig) -> Ingredients:
    name = miss.part or miss.label
    dynamic = {} if miss.dynamic is None else {"dynamic dims": "all" if miss.dynamic else "never"}
    return {**program_ingredients(config, miss.dims), **dynamic, **({_PART: name} if name else {})}


def _inherited_marks(miss: Miss) -> list[dims.Mark]:
    """Mark the dynamic dims of a function that was split off at a graph break, or compiled with `dynamic=True`.

    In the first case, a dim is dynamic if it has the size of a dynamic dim of the outer call. In the second, all are.
    """
    tensors = containers.tensors_in((miss.args, miss.kwargs)) if miss.varying_sizes or miss.dynamic else ()
    return [
        dims.Mark(dims.DimSpec("", (dim,), named=False), tensor, dim)
        for tensor in tensors
        if not (tensor.is_nested or isinstance(tensor, torch.nn.Parameter))
        for dim, size in enumerate(tensor.shape)
        if miss.dynamic or size in miss.varying_sizes
    ]


def _in_users_terms(reason: str, miss: Miss) -> str:
    """Reword the reason for a compile with the caller's argument names.

    If the nearest cache entry belongs to another function, or records a graph break, the reason is "first call".
    """
    reason = _FIRST if _PART in reason or graph_breaks.KIND in reason else in_terms_of_the_call(reason, miss.signature)
    return f"{reason}, in {name}" if (name := miss.part or miss.label) else reason


def _describe(program: Program, miss: Miss) -> dict[str, Any]:
    served = summary.calls_served(program)
    return {
        "method": miss.part or miss.label,
        "mode": summary.mode_of(program.glue, program.guards),
        "arguments": {in_terms_of_the_call(name, miss.signature): text for name, text in served.items()},
        "reason": program.glue.outline.reason,
    }


def _refusal(miss: Miss, config: CompileConfig, tag: str, reason: str) -> Refusal | None:
    if config.assert_cache_hit:
        raise CacheMissError(
            f"{tag} would have to compile, and assert_cache_hit is set. Against the nearest entry: {reason}. "
            "Warm the cache with this call, or turn assert_cache_hit off."
        )
    if not config.compile_on_miss:
        miss.log.add(reason, "runs eagerly as compile_on_miss is off")
        return Refusal()
    if miss.is_full:
        return Refusal(
            f"has {config.max_variants} variants, and runs new cases eagerly. What keeps changing: {reason}. "
            "Keep that value fixed or pass it as a tensor, or raise max_variants"
        )
    return None


def _link_new(program: Program, miss: Miss, linker: Linker, tag: str) -> Variant:
    """Link a newly compiled program just as one from the cache is linked, which also checks its guards."""
    try:
        return linker.link(program, miss.roots)
    except Mismatch as mismatch:
        raise CaptureError(
            f"{tag} changed while it was being traced ({mismatch.reason}). Call it again; if another thread changes "
            "it, finish that first."
        ) from None
