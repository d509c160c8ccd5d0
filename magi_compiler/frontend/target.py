"""A target: one decorated function, or one method of one instance. It decides how each call runs."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.profiler import record_function

from magi_compiler import dims, switches
from magi_compiler._torch import state, versions
from magi_compiler._torch.state import is_profiling
from magi_compiler.cache import layout
from magi_compiler.cache.program_cache import ProgramCache
from magi_compiler.compiler.driver import Refusal, handle_miss
from magi_compiler.compiler.miss import Miss
from magi_compiler.config import CompileConfig, CompileMode, CudaGraphMode, Live
from magi_compiler.diagnostics import dump, shape_log
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.errors import CaptureError, CompileError, warn
from magi_compiler.frontend import adapters, offloading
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

# A program may be bound more than once, to objects that only look alike. More than this many is churn.
_BINDINGS_PER_PROGRAM = 4


class Target:
    """One decorated function, or one method of one instance. Every call of its wrapper arrives at `call`.

    It holds the variants that have been linked so far. A call that fits none goes to the driver, or runs eagerly.
    """

    def __init__(self, decoration: Decoration, config: CompileConfig) -> None:
        self.decoration, self.config = decoration, config
        self.tag = decoration.options.tag
        self.stats = Stats()
        self.variants: tuple[Variant, ...] = ()  # the newest first
        self.graphs: list[LinkedGlue] = []  # what stands for them with fullgraph=False
        self._signature: Signature | None = None
        self._dispatch: Dispatcher = always_miss
        self._dispatch_with_ranges: Dispatcher = always_miss
        self._torch_compiled: Function | None = None
        self._failures: set[Any] = set()  # the kinds of call that on_error has sent to eager
        self._warned: set[str] = set()
        self._own_log_shapes = None if config.log_shapes == Live.log_shapes else config.log_shapes
        is_wrapped = config.contiguous_inputs or config.clone_outputs or self._own_log_shapes
        self._is_plain = decoration.options.enable_if is None and not is_wrapped
        decoration.targets[self] = None

    @property
    def cache(self) -> ProgramCache:
        return self.decoration.cache(self.config)

    @functools.cached_property
    def settings_key(self) -> str:
        return repr(self.config)

    def call(self, function: Function, args: Args, kwargs: Kwargs, always: bool = False) -> Any:
        if self._is_plain and are_untouched() and not (Live.log_shapes or is_profiling()):
            result = self._dispatch(function, args, kwargs)
            return result if result is not MISS else self._miss(function, args, kwargs)
        return self._call_wrapped(function, args, kwargs, always)

    def _call_wrapped(self, function: Function, args: Args, kwargs: Kwargs, always: bool) -> Any:
        if watched := (Live.log_shapes if self._own_log_shapes is None else self._own_log_shapes):
            self._log_shapes(function, args, kwargs, watched)
        with ExitStack() as stack:
            if is_profiling():
                stack.enter_context(record_function(self.tag))
            if self.config.contiguous_inputs:
                args, kwargs = stack.enter_context(adapters.contiguous(args, kwargs))
            if not self._is_on(always):
                result = self._call_eagerly(function, args, kwargs)
            elif (
                result := (self._dispatch_with_ranges if is_profiling() else self._dispatch)(function, args, kwargs)
            ) is MISS:
                result = self._miss(function, args, kwargs)
            return adapters.cloned(result) if self.config.clone_outputs else result

    def _is_on(self, always: bool) -> bool:
        if always:
            return are_untouched() or not switches.is_forbidden()
        enable_if = self.decoration.options.enable_if
        return (are_untouched() or switches.is_enabled()) and (enable_if is None or bool(enable_if()))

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
        """The function may have been patched, or given other defaults, since the last call."""
        if self._signature is None or not self._signature.is_current(function):
            with self.decoration.lock:
                before, self._signature, self._torch_compiled = self._signature, Signature(function), None
                self._publish(self.variants if before and before.entry is self._signature.entry else ())
        return self._signature

    def _publish(self, variants: tuple[Variant, ...]) -> None:
        """A dispatcher is replaced whole, so that a call needs no lock."""
        assert self._signature is not None
        self.variants = variants
        self._dispatch = make_dispatcher(self._signature, tuple((each.check, each.run) for each in variants))
        with_ranges = tuple((each.check, each.run_with_ranges) for each in variants)
        self._dispatch_with_ranges = make_dispatcher(self._signature, with_ranges)

    def _call_eagerly(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        self.stats.eager_calls += 1
        self.decoration.stats.eager_calls += 1
        if self.config.offload_config.model_cpu_offload:
            return offloading.refuse_eager(self.tag, function, args, kwargs)
        return function(*args, **kwargs)

    def _miss(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.config.compile_mode is CompileMode.TORCH_COMPILE:
            self._signature_of(function)
            self._torch_compiled = self._torch_compiled or torch.compile(function)
            return self._torch_compiled(*args, **kwargs)
        try:
            run = self._prepare(function, args, kwargs)
        except (CaptureError, CompileError) as error:
            failure = error
        else:
            return self._call_eagerly(function, args, kwargs) if run is None else run()
        return self._after_failure(failure, function, args, kwargs)

    def _after_failure(
        self, failure: CaptureError | CompileError, function: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        """Tracing has no side effects, so the original runs as if nothing had been tried."""
        if self.config.on_error == "raise" and not getattr(failure, "eager_may_fail_too", False):
            raise failure
        result = self._call_eagerly(function, args, kwargs)  # an exception of the user's own comes through as itself
        if self.config.on_error == "raise":
            raise failure
        self._failures.add(_kind_of_call(args, kwargs))
        self.warn_once(f"runs eagerly, as on_error is 'eager': {str(failure).rstrip('.')}", "on_error")
        return result

    @state.never_traced
    def _prepare(self, function: Function, args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
        """This call, ready to run compiled. None if it is to run eagerly."""
        if self.config.compile_mode is CompileMode.NONE or self._has_failed(args, kwargs):
            return None
        versions.warn_if_untested()
        with versions.explaining_missing_names():
            if state.is_fake_tracing():  # someone else's trace, into which the target is inlined
                return functools.partial(function, *args, **kwargs)
            if (interceptor := state.interceptor()) is not None:
                self.warn_once(f"runs eagerly under {interceptor}, which must see each op")
                return None
            if self.config.fullgraph is False:
                return self._prepare_with_breaks(function, args, kwargs)
            with self.decoration.lock:
                signature = self._signature_of(function)
                roots = signature.bind(*args, **kwargs)
                # Another thread may have made one meanwhile.
                known = next(filter(None, (_ready(variant, roots) for variant in self.variants)), None)
                return known or self._add_variant(signature, roots, args, kwargs)

    def _prepare_with_breaks(self, function: Function, args: Args, kwargs: Kwargs) -> Callable[[], Any]:
        from magi_compiler.compiler import graph_breaks

        known, key = self.decoration.with_breaks, (function, self.settings_key)
        if key not in known:
            known[key] = (graph_breaks.wrap(function, self.config), self.decoration.options.dims_for(function))
        wrapped, specs = known[key]
        marks = dims.marks_for_call(function, specs, args, kwargs)
        return functools.partial(graph_breaks.run, self, wrapped, marks, args, kwargs)

    def _has_failed(self, args: Args, kwargs: Kwargs) -> bool:
        is_hopeless = len(self._failures) >= self.config.max_variants
        return is_hopeless or bool(self._failures and _kind_of_call(args, kwargs) in self._failures)

    def _add_variant(
        self, signature: Signature, roots: Sequence[Any], args: Args, kwargs: Kwargs
    ) -> Callable[[], Any] | None:
        is_full = len({id(variant.program) for variant in self.variants}) >= self.config.max_variants
        if is_full and "max_variants" in self._warned:
            return None
        specs, stats = self.decoration.options.dims_for(signature.function), Stats()
        miss = Miss(signature, roots, args, kwargs, specs, is_full, self.decoration.stats.eager_calls)
        try:
            found = handle_miss(miss, self.config, self.cache, stats)
            if isinstance(found, Refusal):
                if found.warning:
                    self.warn_once(found.warning, "max_variants")
                return None
            stale = [each for each in self.variants if each.program is found.program][_BINDINGS_PER_PROGRAM - 1 :]
            self._publish((found, *(each for each in self.variants if each not in stale)))
            self.note_linked(found.glue, stats)
        finally:
            self.absorb(stats)
        if (run := _ready(found, roots)) is None:
            raise CaptureError(f"What {self.tag} reads changed while it was being loaded. Call it again.")
        return run

    def note_linked(self, linked: LinkedGlue, stats: Stats) -> None:
        glue, config = linked.glue, self.config
        stats.pieces, stats.unique_pieces = len(glue.calls), len(glue.pieces)
        stats.notes += glue.notes
        if config.dump_dir is not None:
            dump.write(config.dump_dir, layout.tag_folder(self.tag), glue, self.cache.artifact)
        settings = {
            "cudagraph_mode": config.cudagraph_mode is not CudaGraphMode.NONE,
            "offload_config.model_cpu_offload": config.offload_config.model_cpu_offload,
        }
        for name in filter(settings.get, settings) if devices.find(glue.device) is None else ():
            self.warn_once(f"has {name} set, which has no effect on {glue.device} tensors")

    def absorb(self, stats: Stats) -> None:
        self.stats.absorb(stats)
        self.decoration.stats.absorb(stats)

    def warn_once(self, what: str, key: str | None = None) -> None:
        """The instances of a class warn as one."""
        message, key = f"{self.tag} {what}.", key or what
        if key not in self._warned:
            is_first = key not in self.decoration.warned
            self._warned.add(key)
            self.decoration.warned.add(key)
            self.absorb(Stats(notes=[message]))
            if is_first:
                warn(message)


def _ready(variant: Variant, roots: Sequence[Any]) -> Callable[[], Any] | None:
    weights = variant.check(*roots)
    run = variant.run_with_ranges if is_profiling() else variant.run
    return None if weights is None else functools.partial(run, *roots, weights)


def _kind_of_call(args: Args, kwargs: Kwargs) -> Any:
    """Calls that are alike in this are taken to fail alike, which saves a trace on each."""

    def kind(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.device, value.dim()
        return value.training if isinstance(value, torch.nn.Module) else value if type(value) is bool else type(value)

    return torch.is_grad_enabled(), *kwargs, *map(kind, (*args, *kwargs.values()))
