"""Handling a *miss*: a call for which the guards of every compiled version (*variant*) of a function fail.

The call may then be loaded from the cache, compiled, split at a graph break, handed to a worker, or run eagerly.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from magi_compiler import dims
from magi_compiler._torch import state, versions
from magi_compiler.cache import layout
from magi_compiler.cache.break_cache import GraphBreak
from magi_compiler.compiler import graph_breaks
from magi_compiler.compiler.background.jobs import Job
from magi_compiler.compiler.background.task import JobResult
from magi_compiler.compiler.call_kinds import kind_of_call, particulars, single_dims
from magi_compiler.compiler.driver import Deferral, Found, Refusal, handle_miss, key_of, remember_break
from magi_compiler.compiler.graph_breaks import BrokenGraph
from magi_compiler.compiler.miss import Miss
from magi_compiler.config import CompileMode
from magi_compiler.diagnostics import dump
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.errors import CaptureError, warn
from magi_compiler.frontend import inlining
from magi_compiler.frontend.breaks import parts, rewrite
from magi_compiler.frontend.breaks.parts import Thunk
from magi_compiler.frontend.breaks.running import UNCOMPILED, NotCompiled
from magi_compiler.frontend.target_state import Args, Function, Kwargs, TargetState
from magi_compiler.runtime.cuda import devices
from magi_compiler.runtime.glue import LinkedGlue
from magi_compiler.runtime.signature import Signature

# A program may be linked several times, to distinct objects that look alike. Beyond this many, the oldest are dropped.
_BINDINGS_PER_PROGRAM = 4
# Dead variants make room for new ones, but only for this many more traces, in case each call brings a new object.
_SPARE_TRACES = 100
# Our settings for the stances of `torch.compiler.set_stance` that concern recompiling.
_STANCES = {"fail_on_recompile": {"assert_cache_hit": True}, "eager_on_recompile": {"compile_on_miss": False}}


@state.never_traced
def prepare(target: TargetState, function: Function, args: Args, kwargs: Kwargs) -> Thunk | None:
    """Load or compile a variant for this call, and return the call as a thunk. None means run eagerly."""
    config = target.config
    if config.compile_mode is CompileMode.NONE:
        return None
    is_hopeless = len(target.failures) >= config.max_variants
    if is_hopeless or (target.failures and kind_of_call(args, kwargs) in target.failures):
        target.count_miss("an earlier compile failed")
        return None
    versions.warn_if_untested()
    with versions.explaining_missing_names():
        if state.is_fake_tracing():  # someone else's trace, into which the target is inlined
            return (lambda: UNCOMPILED) if target.whole else functools.partial(function, *args, **kwargs)
        if (interceptor := state.interceptor()) is not None:
            target.warn_once(f"runs eagerly under {interceptor}, which must see each op")
            return None
        if target.whole and not parts.can_reach_tensors(function, args, kwargs):
            target.splits[split_key(function, args, kwargs)] = UNCOMPILED
            return lambda: UNCOMPILED
        if _is_left_to_a_worker(target, function, args, kwargs):
            return None
        with target.decoration.lock:
            signature = target.signature_of(function)
            roots = signature.bind(*args, **kwargs)
            # Another thread may have made one meanwhile.
            known = target.first_ready(target.variants, roots)
            try:
                return known or _add_variant(target, signature, roots, args, kwargs)
            finally:
                if target.whole and function.__closure__:
                    target.signature_of(rewrite.hollow(function))  # type: ignore[arg-type]


def _is_left_to_a_worker(target: TargetState, function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether a background compile for this call is running or has failed. If so, a miss is counted."""
    is_deferring = target.config.compile_on_miss == "background"
    is_left = is_deferring and target.decoration.backlog.is_eager(_job_key(function, args, kwargs))
    if is_left:
        target.count_miss("its background compile is under way or has failed")
    return is_left


def _add_variant(
    target: TargetState, signature: Signature, roots: Sequence[Any], args: Args, kwargs: Kwargs
) -> Thunk | None:
    living = tuple(variant for variant in target.variants if variant.is_alive)
    if living != target.variants and target.stats.traces < target.config.max_variants + _SPARE_TRACES:
        target.publish(living)
        target.is_refusing = False
    if _is_left_to_a_worker(target, signature.function, args, kwargs):  # another thread may have started one
        return None
    programs = max(len({id(variant.program) for variant in target.variants}), target.background_programs)
    if (is_full := programs >= target.config.max_variants) and target.is_refusing:
        target.count_miss("the target has max_variants")
        return None
    miss, stats = _describe_miss(target, signature, roots, args, kwargs, is_full), Stats()
    try:
        try:
            found = _handle_miss(target, miss, stats)
        except BrokenGraph as error:
            if not miss.accepts_breaks:
                raise
            stats.misses.clear()
            if error.eager_may_fail_too and not target.whole:
                return functools.partial(_try_eagerly, target, miss, error.found)
            remember_break(miss, target.config, target.cache, found := error.found)
        if isinstance(found, Deferral):
            return _defer(target, miss, found, stats)
        if target.config.compile_on_miss == "background":
            target.decoration.backlog.note_served(_job_key(signature.function, args, kwargs))
        if isinstance(found, GraphBreak):
            return functools.partial(target.call_split, _split(target, miss, found), signature.function, args, kwargs)
        if isinstance(found, Refusal):
            if found.warning:
                target.is_refusing = True
                target.warn_once(found.warning, "max_variants")
            return None
        stale = [each for each in target.variants if each.program is found.program][_BINDINGS_PER_PROGRAM - 1 :]
        target.publish((found, *(each for each in target.variants if each not in stale)))
        _note_linked(target, found.glue, stats)
    finally:
        if stats.misses:
            target.count_miss(stats.misses[-1])
        target.absorb(stats)
    if (run := target.first_ready([found], roots)) is None:
        raise CaptureError(f"What {target.tag} reads changed while it was being loaded. Call it again.")
    return run


def _handle_miss(target: TargetState, miss: Miss, stats: Stats) -> Found:
    config = target.config.model_copy(update=changes) if (changes := _STANCES.get(target.stance())) else target.config
    with inlining.traced_by(config if target.decoration.options.is_drop_in else None):
        return handle_miss(miss, config, target.cache, stats)


def _defer(target: TargetState, miss: Miss, deferral: Deferral, stats: Stats) -> Thunk | None:
    kind = _job_key(miss.signature.function, miss.args, miss.kwargs)
    report = functools.partial(_note_outcome, target)
    job = target.decoration.backlog.start(kind, miss, deferral, target.config, target.cache, report)
    stats.background_compiles += job is not None
    return None if job is None else functools.partial(_call_beside, target, job, miss)


def _call_beside(target: TargetState, job: Job, miss: Miss) -> Any:
    try:
        return target.call_eagerly(miss.signature.function, miss.args, miss.kwargs)
    except Exception:  # the trace would stop there too, and take that for a graph break
        job.backlog.cancel(job)
        raise


def _note_outcome(target: TargetState, outcome: JobResult) -> None:
    target.background_programs += outcome.is_traced
    if outcome.failure:
        what = f"could not be compiled in the background, so such calls stay eager. {outcome.failure}"
        remedy = "To compile them in this process instead, set compile_on_miss=True"
        target.warn_once(f"{what.rstrip('.')}. {remedy}")
    else:
        for message in outcome.warnings:
            warn(message)


def _describe_miss(
    target: TargetState, signature: Signature, roots: Sequence[Any], args: Args, kwargs: Kwargs, is_full: bool
) -> Miss:
    options, config = target.decoration.options, target.config
    accepts_breaks = not (config.fullgraph or config.offload_config.model_cpu_offload)
    specs = () if target.whole else options.dims_for(signature.function)
    miss = Miss(signature, roots, args, kwargs, specs, is_full, target.decoration.miss_log, accepts_breaks)
    is_warming_up = target.decoration.stats.traces > 0 and target.decoration.stats.compiled_calls <= 1
    miss = dataclasses.replace(miss, dynamic=options.dynamic, is_warming_up=is_warming_up)
    if target.whole is None:
        return dataclasses.replace(miss, label=target.decoration.label)
    outer = parts.outer_call.get()
    named = options.dims_for(outer.function) if outer else ()
    marks = dims.marks_for_call(outer.function, named, outer.args, outer.kwargs) if outer else []
    sizes = frozenset(mark.tensor.shape[mark.dim] for mark in marks) - {0, 1}
    name, expected = parts.name_of(signature.function), target.whole.parts.expected.pop(signature.code, None)
    if any(isinstance(each, Iterator) for each in (*args, *kwargs.values())):  # no guard can see inside one
        expected = graph_breaks.NO_TENSOR_WORK
    loops = tuple(found for found, _ in target.breaks if found.is_loop)
    sizes = sizes.union(*(found.loop_sizes for found in loops))
    return dataclasses.replace(miss, part=name, varying_sizes=sizes, expected_break=expected, loop_breaks=loops)


def _try_eagerly(target: TargetState, miss: Miss, found: GraphBreak) -> Any:
    """Run eagerly after a trace has stopped. The user's own exception propagates; otherwise record a graph break."""
    result = target.call_eagerly(miss.signature.function, miss.args, miss.kwargs)
    remember_break(miss, target.config, target.cache, found)
    _split(target, miss, found)
    return result


def _split(target: TargetState, miss: Miss, found: GraphBreak) -> NotCompiled:
    function = miss.signature.function
    how, in_python = parts.split(function, found, miss.args)
    key = split_key(function, miss.args, miss.kwargs)
    # Other calls of this kind may not have met the break, and so be stored whole. They must still be looked up.
    if len(target.splits) < target.config.max_variants and target.cache.has_programs(key_of(miss, target.config)):
        key = key, particulars(miss.args, miss.kwargs)
    target.splits[key] = how
    (target.whole or target).parts.expect(function, found)
    if found.cause and (found, in_python) not in target.breaks:
        target.breaks.append((found, in_python))
        if target.config.fullgraph is None and not found.is_loop:
            what = f"has a graph break{graph_breaks.where(found)}: {found.cause.rstrip('.')}. The code around it is"
            rest = "explain() says what runs in Python at each break, and fullgraph=False gives no warning"
            target.warn_once(f"{what} still compiled. {found.remedy} {rest}", "graph break")
    return how


def _note_linked(target: TargetState, linked: LinkedGlue, stats: Stats) -> None:
    glue, config = linked.glue, target.config
    stats.pieces, stats.unique_pieces = len(glue.calls), len(glue.pieces)
    stats.notes += glue.notes
    if config.dump_dir is not None:
        dump.write(config.dump_dir, layout.tag_folder(target.tag), glue, target.cache.artifact)
    settings = {
        "cudagraph_mode": config.cudagraph_mode.is_forced,
        "offload_config.model_cpu_offload": config.offload_config.model_cpu_offload,
    }
    for name in filter(settings.get, settings) if devices.find(glue.device) is None else ():
        target.warn_once(f"has {name} set, which has no effect on {glue.device} tensors")


def split_key(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The key under which a graph break is remembered: the function's code, and a coarse signature of the call."""
    return id(getattr(function, "__code__", None)), kind_of_call(args, kwargs)


def _job_key(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The key of a background compile. Calls with equal keys share one worker process, even across instances."""
    return split_key(function, args, kwargs), single_dims(args, kwargs)
