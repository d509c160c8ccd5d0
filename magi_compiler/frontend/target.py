"""A target: one decorated function, or one method of one instance. It decides how each call runs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import is_grad_enabled
from torch.autograd.profiler import record_function

from magi_compiler import dims, switches
from magi_compiler._torch import outer_compile, state, versions
from magi_compiler._torch.checkpoints import innermost_hooks
from magi_compiler._torch.dispatch_modes import no_dispatch_modes
from magi_compiler._torch.state import is_profiling
from magi_compiler.cache import layout
from magi_compiler.cache.break_cache import GraphBreak
from magi_compiler.cache.program_cache import ProgramCache
from magi_compiler.compiler import graph_breaks
from magi_compiler.compiler.background.jobs import Job
from magi_compiler.compiler.background.task import Outcome
from magi_compiler.compiler.call_kinds import kind_of_call, particulars, single_dims
from magi_compiler.compiler.driver import Deferral, Found, Refusal, handle_miss, key_of, remember_break
from magi_compiler.compiler.graph_breaks import BrokenGraph
from magi_compiler.compiler.miss import Miss
from magi_compiler.config import CompileConfig, CompileMode, CudaGraphMode, Live
from magi_compiler.diagnostics import dump, shape_log
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.errors import CaptureError, CompileError, warn
from magi_compiler.frontend import adapters, checkpoints, inlining, offloading
from magi_compiler.frontend.breaks import parts, rewrite
from magi_compiler.frontend.breaks.parts import Parts
from magi_compiler.frontend.breaks.running import UNCOMPILED, NotCompiled
from magi_compiler.frontend.decoration import Decoration
from magi_compiler.runtime.cuda import devices
from magi_compiler.runtime.dispatch import MISS, Dispatcher, always_miss, make_dispatcher
from magi_compiler.runtime.glue import LinkedGlue
from magi_compiler.runtime.link import Variant
from magi_compiler.runtime.signature import Signature
from magi_compiler.switches import are_untouched

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# A program may be linked several times, to distinct objects that look alike. Beyond this many, the oldest are dropped.
_BINDINGS_PER_PROGRAM = 4
# Dead variants make room for new ones, but only for this many more traces, in case each call brings a new object.
_SPARE_TRACES = 100
# Our settings for the stances of `torch.compiler.set_stance` that concern recompiling.
_STANCES = {"fail_on_recompile": {"assert_cache_hit": True}, "eager_on_recompile": {"compile_on_miss": False}}


class Target:
    """One decorated function, or one method of one instance. Every call of its wrapper arrives at `call`.

    It holds the variants that have been linked so far. A call that fits none goes to the driver, or runs eagerly.
    If it has graph breaks, each of its parts is a target too, with this one as its `whole`.
    """

    def __init__(self, decoration: Decoration, config: CompileConfig, whole: "Target | None" = None) -> None:
        self.decoration, self.config, self.whole = decoration, config, whole
        self.tag = decoration.options.tag
        self.stats: Stats = whole.stats if whole else Stats()
        self.variants: tuple[Variant, ...] = ()  # the newest first
        self.breaks: list[tuple[GraphBreak, str]] = whole.breaks if whole else []  # each with what it leaves to Python
        self.on_first_use: list[Callable[[], None]] = []  # called before anything is traced or loaded
        self._splits: dict[Any, NotCompiled] = {}  # how each kind of call that has a break runs
        self._signature: Signature | None = None
        self._dispatch: Dispatcher = always_miss
        self._dispatch_with_ranges: Dispatcher = always_miss
        self._torch_compiled: Function | None = None
        self._failures: set[Any] = set()  # the kinds of call that on_error has sent to eager
        self._warned: set[str] = whole._warned if whole else set()
        self._is_refusing = False  # it has reached `max_variants`, and has warned of it
        self._in_background = config.compile_on_miss == "background"
        self._background_programs = 0  # they count towards `max_variants` even if no later call fits them
        self._own_log_shapes = None if config.log_shapes == Live.log_shapes else config.log_shapes
        is_wrapped = config.contiguous_inputs or config.clone_outputs or self._own_log_shapes
        self._is_plain = decoration.options.enable_if is None and not is_wrapped
        self._is_usual = _is_usual_for_torch if decoration.options.stands_in else are_untouched
        if whole is None:
            decoration.targets[self] = None
            decoration.inlining.add(config)

    @property
    def cache(self) -> ProgramCache:
        return self.decoration.cache(self.config)

    @functools.cached_property
    def parts(self) -> Parts:
        # What passes between parts need not be an argument, so their guards cannot be pruned.
        config = self.config.model_copy(update={"guard_mode": "full"})
        return Parts(functools.partial(Target, self.decoration, config, self))

    def call(self, function: Function, args: Args, kwargs: Kwargs, always: bool = False) -> Any:
        if self._is_plain and self._is_usual() and not (Live.log_shapes or is_profiling()):
            if is_grad_enabled() and innermost_hooks(False):
                return self._run(function, args, kwargs)
            if (result := self._dispatch(function, args, kwargs)) is MISS:
                return self._miss(function, args, kwargs)
            self.stats.compiled_calls += 1  # as in `_count_compiled`, which would cost a further call
            self.decoration.stats.compiled_calls += 1
            return result
        return self._call_wrapped(function, args, kwargs, always)

    def call_as_part(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Return a part's result or `NotCompiled`. The call of the whole target handles switches and adapters."""
        if is_grad_enabled() and innermost_hooks(False):
            return self._run(function, args, kwargs)
        result = (self._dispatch_with_ranges if is_profiling() else self._dispatch)(function, args, kwargs)
        return result if result is not MISS else self._miss(function, args, kwargs)

    def _run(self, function: Function, args: Args, kwargs: Kwargs, is_on: bool = True) -> Any:
        """Run the call, compiled or not. In a checkpoint's recomputation, run it as it ran in the forward pass."""
        call = checkpoints.begin_call(self)
        if call.way is not None and (result := call.way(function, args, kwargs)) is not MISS:
            return result
        if not is_on:
            return self._call_eagerly(function, args, kwargs)
        result = (self._dispatch_with_ranges if is_profiling() else self._dispatch)(function, args, kwargs)
        if result is MISS:
            result = self._miss(function, args, kwargs)
        else:
            self._count_compiled()
        call.way = call.way or functools.partial(self._call_among, self.variants)
        return result

    def _call_among(self, variants: Sequence[Variant], function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Repeat a call on the first variant that fits. Guards ignore dispatch modes, which may wrap backward alone."""
        roots = self._signature_of(function).bind(*args, **kwargs)
        with no_dispatch_modes():
            run = next(filter(None, (self._ready(variant, roots) for variant in variants)), None)
        return MISS if run is None else run()

    def _call_wrapped(self, function: Function, args: Args, kwargs: Kwargs, always: bool) -> Any:
        if watched := (Live.log_shapes if self._own_log_shapes is None else self._own_log_shapes):
            self._log_shapes(function, args, kwargs, watched)
        with ExitStack() as stack:
            if is_profiling():
                stack.enter_context(record_function(self.tag))
            if self.config.contiguous_inputs:
                args, kwargs = stack.enter_context(adapters.contiguous(args, kwargs))
            result = self._run(function, args, kwargs, self._is_on(always))
            return adapters.cloned(result) if self.config.clone_outputs else result

    def _is_on(self, always: bool) -> bool:
        if always:
            return are_untouched() or not switches.is_forbidden()
        if self._stance() == "force_eager":
            return False
        enable_if = self.decoration.options.enable_if
        return (are_untouched() or switches.is_enabled()) and (enable_if is None or bool(enable_if()))

    def _stance(self) -> str:
        """The stance from `torch.compiler.set_stance`, which applies only to targets made by `compile`."""
        return outer_compile.stance() if self.decoration.options.stands_in else "default"

    def _handle_miss(self, miss: Miss, stats: Stats) -> Found:
        config = self.config.model_copy(update=changes) if (changes := _STANCES.get(self._stance())) else self.config
        with inlining.traced_by(config if self.decoration.options.stands_in else None):
            return handle_miss(miss, config, self.cache, stats)

    def _log_shapes(self, function: Function, args: Args, kwargs: Kwargs, watched: bool | list[str]) -> None:
        signature = self._signature_of(function)
        names, roots = signature.names[1:], signature.bind(*args, **kwargs)[1:]
        arguments = dict(zip(names, roots, strict=True))
        if inspect.Parameter.VAR_KEYWORD in signature.kinds:
            arguments.update(arguments.pop(names[-1]))
        elif watched is self._own_log_shapes:  # the global list is for all targets, whatever each of them takes
            shape_log.check_names(watched, names)
        self.decoration.shape_log.add(arguments, watched)

    def _signature_of(self, function: Function) -> Signature:
        """The function's signature, rebuilt if the function has been patched or given other defaults since."""
        if self._signature is None or not self._signature.is_current(function):
            with self.decoration.lock:
                before, self._signature, self._torch_compiled = self._signature, Signature(function), None
                self._publish(self.variants if before and before.entry is self._signature.entry else ())
        return self._signature

    def _publish(self, variants: tuple[Variant, ...]) -> None:
        """Set the variants, and replace the dispatchers whole so that calls need no lock."""
        assert self._signature is not None
        self.variants = variants
        self._dispatch = make_dispatcher(self._signature, tuple((each.check, each.run) for each in variants))
        with_ranges = tuple((each.check, each.run_with_ranges) for each in variants)
        self._dispatch_with_ranges = make_dispatcher(self._signature, with_ranges)

    def _ready(self, variant: Variant, roots: Sequence[Any]) -> Callable[[], Any] | None:
        """If the variant's guards pass, count the call and return it as a thunk. Otherwise return None."""
        if (weights := variant.check(*roots)) is None:
            return None
        self._count_compiled()
        return functools.partial(variant.run_with_ranges if is_profiling() else variant.run, *roots, weights)

    def _count_compiled(self) -> None:
        if self.whole is None:
            self.stats.compiled_calls += 1
            self.decoration.stats.compiled_calls += 1

    def _count_miss(self, reason: str) -> None:
        self.stats.count_miss(reason)
        self.decoration.stats.count_miss(reason)

    def _call_eagerly(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        checkpoints.note_way(self, self._call_eagerly)
        self.stats.eager_calls += 1
        self.decoration.stats.eager_calls += 1
        if self.config.offload_config.model_cpu_offload:
            return offloading.refuse_eager(self.tag, function, args, kwargs)
        return UNCOMPILED if self.whole else function(*args, **kwargs)

    def _miss(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        while self.on_first_use:
            with suppress(IndexError):  # another thread may have been quicker
                self.on_first_use.pop()()
        if self.config.compile_mode is CompileMode.TORCH_COMPILE:
            self._signature_of(function)
            self._torch_compiled = self._torch_compiled or torch.compile(function)
            return self._torch_compiled(*args, **kwargs)
        if self._splits and (how := self._known_split(function, args, kwargs)) is not None:
            return self._call_split(how, function, args, kwargs)
        try:
            run = self._prepare(function, args, kwargs)
        except (CaptureError, CompileError) as error:
            failure = error
        else:
            return self._call_eagerly(function, args, kwargs) if run is None else run()
        return self._after_failure(failure, function, args, kwargs)

    def _known_split(self, function: Function, args: Args, kwargs: Kwargs) -> NotCompiled | None:
        key = _split_key(function, args, kwargs)
        return self._splits.get(key) or self._splits.get((key, particulars(args, kwargs)))

    @state.never_traced
    def _call_split(self, how: NotCompiled, function: Function, args: Args, kwargs: Kwargs) -> Any:
        checkpoints.note_way(self, functools.partial(self._call_split, how))
        if self.whole:
            return how
        eager_calls = self.stats.eager_calls
        result = self.parts.run(how, function, args, kwargs)
        if how is not UNCOMPILED and self.stats.eager_calls == eager_calls:
            self._count_compiled()
        return result

    def _after_failure(
        self, failure: CaptureError | CompileError, function: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        """Raise a failed compile's error or run eagerly, as `on_error` says. Tracing has left no side effects."""
        if self.config.on_error == "raise" and not getattr(failure, "eager_may_fail_too", False):
            raise failure
        result = self._call_eagerly(function, args, kwargs)  # an exception of the user's own comes through as itself
        if self.config.on_error == "raise":
            raise failure
        self._failures.add(kind_of_call(args, kwargs))
        self.warn_once(f"runs eagerly, as on_error is 'eager': {str(failure).rstrip('.')}", "on_error")
        return result

    @state.never_traced
    def _prepare(self, function: Function, args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
        """Load or compile a variant for this call, and return the call as a thunk. None means run eagerly."""
        if self.config.compile_mode is CompileMode.NONE:
            return None
        if self._has_failed(args, kwargs):
            self._count_miss("an earlier compile failed")
            return None
        versions.warn_if_untested()
        with versions.explaining_missing_names():
            if state.is_fake_tracing():  # someone else's trace, into which the target is inlined
                return (lambda: UNCOMPILED) if self.whole else functools.partial(function, *args, **kwargs)
            if (interceptor := state.interceptor()) is not None:
                self.warn_once(f"runs eagerly under {interceptor}, which must see each op")
                return None
            if self.whole and not parts.can_reach_tensors(function, args, kwargs):
                self._splits[_split_key(function, args, kwargs)] = UNCOMPILED
                return lambda: UNCOMPILED
            if self._is_left_to_a_worker(function, args, kwargs):
                return None
            with self.decoration.lock:
                signature = self._signature_of(function)
                roots = signature.bind(*args, **kwargs)
                # Another thread may have made one meanwhile.
                known = next(filter(None, (self._ready(variant, roots) for variant in self.variants)), None)
                try:
                    return known or self._add_variant(signature, roots, args, kwargs)
                finally:
                    if self.whole and function.__closure__:
                        self._signature_of(rewrite.hollow(function))  # type: ignore[arg-type]

    def _has_failed(self, args: Args, kwargs: Kwargs) -> bool:
        is_hopeless = len(self._failures) >= self.config.max_variants
        return is_hopeless or bool(self._failures and kind_of_call(args, kwargs) in self._failures)

    def _is_left_to_a_worker(self, function: Function, args: Args, kwargs: Kwargs) -> bool:
        """Whether a background compile for this call is running or has failed. If so, a miss is counted."""
        is_left = self._in_background and self.decoration.backlog.is_eager(_job_key(function, args, kwargs))
        if is_left:
            self._count_miss("its background compile is under way or has failed")
        return is_left

    def _add_variant(
        self, signature: Signature, roots: Sequence[Any], args: Args, kwargs: Kwargs
    ) -> Callable[[], Any] | None:
        living = tuple(variant for variant in self.variants if variant.is_alive)
        if living != self.variants and self.stats.traces < self.config.max_variants + _SPARE_TRACES:
            self._publish(living)
            self._is_refusing = False
        if self._is_left_to_a_worker(signature.function, args, kwargs):  # another thread may have started one
            return None
        programs = max(len({id(variant.program) for variant in self.variants}), self._background_programs)
        if (is_full := programs >= self.config.max_variants) and self._is_refusing:
            self._count_miss("the target has max_variants")
            return None
        miss, stats = self._describe_miss(signature, roots, args, kwargs, is_full), Stats()
        try:
            try:
                found = self._handle_miss(miss, stats)
            except BrokenGraph as error:
                if not miss.accepts_breaks:
                    raise
                stats.misses.clear()
                if error.eager_may_fail_too and not self.whole:
                    return functools.partial(self._try_eagerly, miss, error.found)
                remember_break(miss, self.config, self.cache, found := error.found)
            if isinstance(found, Deferral):
                return self._defer(miss, found, stats)
            if self._in_background:
                self.decoration.backlog.note_served(_job_key(signature.function, args, kwargs))
            if isinstance(found, GraphBreak):
                return functools.partial(self._call_split, self._split(miss, found), signature.function, args, kwargs)
            if isinstance(found, Refusal):
                if found.warning:
                    self._is_refusing = True
                    self.warn_once(found.warning, "max_variants")
                return None
            stale = [each for each in self.variants if each.program is found.program][_BINDINGS_PER_PROGRAM - 1 :]
            self._publish((found, *(each for each in self.variants if each not in stale)))
            self._note_linked(found.glue, stats)
        finally:
            if stats.misses:
                self._count_miss(stats.misses[-1])
            self._absorb(stats)
        if (run := self._ready(found, roots)) is None:
            raise CaptureError(f"What {self.tag} reads changed while it was being loaded. Call it again.")
        return run

    def _defer(self, miss: Miss, deferral: Deferral, stats: Stats) -> Callable[[], Any] | None:
        kind = _job_key(miss.signature.function, miss.args, miss.kwargs)
        job = self.decoration.backlog.start(kind, miss, deferral, self.config, self.cache, self._note_outcome)
        stats.background_compiles += job is not None
        return None if job is None else functools.partial(self._call_beside, job, miss)

    def _call_beside(self, job: Job, miss: Miss) -> Any:
        try:
            return self._call_eagerly(miss.signature.function, miss.args, miss.kwargs)
        except Exception:  # the trace would stop there too, and take that for a graph break
            job.backlog.cancel(job)
            raise

    def _note_outcome(self, outcome: Outcome) -> None:
        self._background_programs += outcome.is_traced
        if outcome.failure:
            what = f"could not be compiled in the background, so such calls stay eager. {outcome.failure}"
            remedy = "To compile them in this process instead, set compile_on_miss=True"
            self.warn_once(f"{what.rstrip('.')}. {remedy}")
        else:
            for message in outcome.warnings:
                warn(message)

    def _describe_miss(
        self, signature: Signature, roots: Sequence[Any], args: Args, kwargs: Kwargs, is_full: bool
    ) -> Miss:
        options, config = self.decoration.options, self.config
        accepts_breaks = not (config.fullgraph or config.offload_config.model_cpu_offload)
        specs = () if self.whole else options.dims_for(signature.function)
        miss = Miss(signature, roots, args, kwargs, specs, is_full, self.decoration.miss_log, accepts_breaks)
        miss = dataclasses.replace(miss, dynamic=options.dynamic)
        if self.whole is None:
            return dataclasses.replace(miss, label=self.decoration.label)
        outer = parts.outer_call.get()
        named = options.dims_for(outer.function) if outer else ()
        marks = dims.marks_for_call(outer.function, named, outer.args, outer.kwargs) if outer else []
        sizes = frozenset(mark.tensor.shape[mark.dim] for mark in marks) - {0, 1}
        name, expected = parts.name_of(signature.function), self.whole.parts.expected.pop(signature.code, None)
        if any(isinstance(each, Iterator) for each in (*args, *kwargs.values())):  # no guard can see inside one
            expected = graph_breaks.NO_TENSOR_WORK
        loops = tuple(found for found, _ in self.breaks if found.is_loop)
        sizes = sizes.union(*(found.loop_sizes for found in loops))
        return dataclasses.replace(miss, part=name, varying_sizes=sizes, expected_break=expected, loop_breaks=loops)

    def _try_eagerly(self, miss: Miss, found: GraphBreak) -> Any:
        """Run eagerly to tell a user's exception, which propagates, from a graph break, which is then recorded."""
        result = self._call_eagerly(miss.signature.function, miss.args, miss.kwargs)
        remember_break(miss, self.config, self.cache, found)
        self._split(miss, found)
        return result

    def _split(self, miss: Miss, found: GraphBreak) -> NotCompiled:
        function = miss.signature.function
        how, in_python = parts.split(function, found, miss.args)
        key = _split_key(function, miss.args, miss.kwargs)
        # Other calls of this kind may not have met the break, and so be stored whole. They must still be looked up.
        if len(self._splits) < self.config.max_variants and self.cache.has_programs(key_of(miss, self.config)):
            key = key, particulars(miss.args, miss.kwargs)
        self._splits[key] = how
        (self.whole or self).parts.expect(function, found)
        if found.cause and (found, in_python) not in self.breaks:
            self.breaks.append((found, in_python))
            if self.config.fullgraph is None and not found.is_loop:
                what = f"has a graph break{graph_breaks.where(found)}: {found.cause.rstrip('.')}. The code around it is"
                rest = "explain() says what runs in Python at each break, and fullgraph=False gives no warning"
                self.warn_once(f"{what} still compiled. {found.remedy} {rest}", "graph break")
        return how

    def _note_linked(self, linked: LinkedGlue, stats: Stats) -> None:
        glue, config = linked.glue, self.config
        stats.pieces, stats.unique_pieces = len(glue.calls), len(glue.pieces)
        stats.notes += glue.notes
        if config.dump_dir is not None:
            dump.write(config.dump_dir, layout.tag_folder(self.tag), glue, self.cache.artifact)
        settings = {
            # Libraries ask torch for CUDA graphs on any device.
            "cudagraph_mode": config.cudagraph_mode is not CudaGraphMode.NONE and not self.decoration.options.stands_in,
            "offload_config.model_cpu_offload": config.offload_config.model_cpu_offload,
        }
        for name in filter(settings.get, settings) if devices.find(glue.device) is None else ():
            self.warn_once(f"has {name} set, which has no effect on {glue.device} tensors")

    def _absorb(self, stats: Stats) -> None:
        self.stats.absorb(stats)
        self.decoration.stats.absorb(stats)

    def warn_once(self, what: str, key: str | None = None) -> None:
        """Add a note to the stats, and warn only once for all the instances of a decorated class."""
        message, key = f"{self.tag} {what}.", key or what
        if key not in self._warned:
            is_first = key not in self.decoration.warned
            self._warned.add(key)
            self.decoration.warned.add(key)
            self._absorb(Stats(notes=[message]))
            if is_first:
                warn(message)


def _is_usual_for_torch() -> bool:
    return are_untouched() and outer_compile.stance() != "force_eager"


def _split_key(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The key under which a split is remembered. A split function's code is kept alive, so its id is unique."""
    return id(getattr(function, "__code__", None)), kind_of_call(args, kwargs)


def _job_key(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The key of a background compile. Calls with equal keys share a worker, whichever instance makes them."""
    return _split_key(function, args, kwargs), single_dims(args, kwargs)
