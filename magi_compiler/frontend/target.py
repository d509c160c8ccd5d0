"""`Target`, the object behind one decorated function or method, which decides how each call of it runs."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import is_grad_enabled
from torch.autograd.profiler import record_function

from magi_compiler import switches, waits
from magi_compiler._torch import outer_compile
from magi_compiler._torch.checkpoints import innermost_hooks
from magi_compiler._torch.dispatch_modes import no_dispatch_modes
from magi_compiler._torch.state import interceptor, is_profiling
from magi_compiler.compiler.call_kinds import kind_of_call, particulars
from magi_compiler.config import CompileConfig, CompileMode, Live
from magi_compiler.diagnostics import shape_log
from magi_compiler.errors import CaptureError, CompileError
from magi_compiler.frontend import adapters, checkpoints, misses
from magi_compiler.frontend.breaks.running import UNCOMPILED, NotCompiled
from magi_compiler.frontend.decoration import Decoration
from magi_compiler.frontend.target_state import Args, Function, Kwargs, TargetState
from magi_compiler.runtime.dispatch import MISS
from magi_compiler.runtime.failures import attempt, can_repeat_eagerly
from magi_compiler.runtime.link import Variant
from magi_compiler.switches import are_untouched
from magi_compiler.waits import pending


class UntilForward:
    """The base of watchers: wrappers in a module's `__dict__` that leave it when its decorated `forward` first runs."""


class Target(TargetState):
    """One decorated function, or one method of one instance. Every call of its wrapper arrives at `call`.

    A call runs the first compiled version (variant) whose guards pass. If none does, `misses.py` compiles one, or the
    call runs eagerly.
    """

    def __init__(self, decoration: Decoration, config: CompileConfig, whole: TargetState | None = None) -> None:
        super().__init__(decoration, config, whole)
        self._own_log_shapes = None if config.log_shapes == Live.log_shapes else config.log_shapes
        is_wrapped = config.contiguous_inputs or config.clone_outputs or self._own_log_shapes
        self._is_plain = decoration.options.enable_if is None and not is_wrapped
        self._is_usual = _is_usual_for_torch if decoration.options.is_drop_in else are_untouched
        if whole is None:
            decoration.targets[self] = None
            decoration.inlining.add(config)

    def call(self, function: Function, args: Args, kwargs: Kwargs, always: bool = False) -> Any:
        if self._is_plain and self._is_usual() and not (Live.log_shapes or is_profiling()):
            if is_grad_enabled() and innermost_hooks(False):
                waits.settle()
                return self._run(function, args, kwargs)
            try:  # as in `attempt`, which would cost a further call
                result = (self.dispatch if pending() is None else self.dispatch_ahead)(function, args, kwargs)
            except Exception as error:
                if not can_repeat_eagerly(error):
                    raise
                result = MISS
            if result is MISS:
                return self._miss(function, args, kwargs)
            self.stats.compiled_calls += 1  # as in `count_compiled`, which would cost a further call
            self.decoration.stats.compiled_calls += 1
            return result
        return self._call_wrapped(function, args, kwargs, always)

    def call_as_part(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Run a function compiled, for a caller that has a graph break. Returns `NotCompiled` if it cannot."""
        if is_grad_enabled() and innermost_hooks(False):
            return self._run(function, args, kwargs)
        result = attempt(self.dispatch_with_ranges if is_profiling() else self.dispatch, function, args, kwargs)
        return result if result is not MISS else self._miss(function, args, kwargs)

    def _run(self, function: Function, args: Args, kwargs: Kwargs, is_on: bool = True) -> Any:
        """Run the call, compiled or not. In a checkpoint's recomputation, run it as it ran in the forward pass."""
        call = checkpoints.begin_call(self)
        if call.way is not None and (result := call.way(function, args, kwargs)) is not MISS:
            return result
        if not is_on:
            self._stop_watching(args)
            return self.call_eagerly(function, args, kwargs)
        result = attempt(self.dispatch_with_ranges if is_profiling() else self.dispatch, function, args, kwargs)
        if result is MISS:
            result = self._miss(function, args, kwargs)
        else:
            self.count_compiled()
        call.way = call.way or functools.partial(self._call_among, self.variants)
        return result

    def _call_among(self, variants: Sequence[Variant], function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Repeat a call for a checkpoint's recomputation, on the first compiled version whose guards pass.

        Guards ignore a dispatch mode that wraps backward alone, and the module hooks that `FlopCounterMode` adds.
        """
        roots = self.signature_of(function).bind(*args, **kwargs)
        if interceptor() is not None:
            variants = [dataclasses.replace(each, check=each.hookless_check()) for each in variants]
        with no_dispatch_modes():
            run = self.first_ready(variants, roots)
        return MISS if run is None else run()

    def _call_wrapped(self, function: Function, args: Args, kwargs: Kwargs, always: bool) -> Any:
        waits.settle()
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
        if self.stance() == "force_eager":
            return False
        enable_if = self.decoration.options.enable_if
        return (are_untouched() or switches.is_enabled()) and (enable_if is None or bool(enable_if()))

    def _log_shapes(self, function: Function, args: Args, kwargs: Kwargs, watched: bool | list[str]) -> None:
        signature = self.signature_of(function)
        names, roots = signature.names[1:], signature.bind(*args, **kwargs)[1:]
        arguments = dict(zip(names, roots, strict=True))
        if inspect.Parameter.VAR_KEYWORD in signature.kinds:
            arguments.update(arguments.pop(names[-1]))
        elif watched is self._own_log_shapes:  # the global list is for all targets, whatever each of them takes
            shape_log.check_names(watched, names)
        self.decoration.shape_log.add(arguments, watched)

    def _miss(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        waits.settle()
        self._stop_watching(args)
        if self.config.compile_mode is CompileMode.TORCH_COMPILE:
            self.signature_of(function)
            self._torch_compiled = self._torch_compiled or torch.compile(function)
            return self._torch_compiled(*args, **kwargs)
        if self.splits and (how := self._known_split(function, args, kwargs)) is not None:
            return self.call_split(how, function, args, kwargs)
        try:
            run = misses.prepare(self, function, args, kwargs)
        except (CaptureError, CompileError) as error:
            failure = error
        else:
            if run is None:
                return self.call_eagerly(function, args, kwargs)
            return self._repeat_eagerly(function, args, kwargs) if (result := run()) is MISS else result
        return self._after_failure(failure, function, args, kwargs)

    def _repeat_eagerly(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Repeat a call eagerly after an op has raised an error in its compiled code. Usually eager raises it too."""
        if self.whole:
            return UNCOMPILED
        result = function(*args, **kwargs)
        self.warn_once("made a call again eagerly, as its compiled code raised an error that the original does not")
        return result

    def _known_split(self, function: Function, args: Args, kwargs: Kwargs) -> NotCompiled | None:
        key = misses.split_key(function, args, kwargs)
        return self.splits.get(key) or self.splits.get((key, particulars(args, kwargs)))

    def _after_failure(
        self, failure: CaptureError | CompileError, function: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        """Raise a failed compile's error or run eagerly, as `on_error` says. Tracing has left no side effects."""
        if self.config.on_error == "raise" and not getattr(failure, "eager_may_fail_too", False):
            raise failure
        result = self.call_eagerly(function, args, kwargs)  # an exception of the user's own comes through as itself
        if self.config.on_error == "raise":
            raise failure
        self.failures.add(kind_of_call(args, kwargs))
        self.warn_once(f"runs eagerly, as on_error is 'eager': {str(failure).rstrip('.')}", "on_error")
        return result

    def _stop_watching(self, args: Args) -> None:
        """Remove the watchers of the module whose `forward` this is. A replica's would call the original's methods."""
        if args and self.whole is None and self.decoration.name.endswith(".forward"):
            members = getattr(args[0], "__dict__", {})
            for name in [name for name, member in list(members.items()) if issubclass(type(member), UntilForward)]:
                members.pop(name, None)


def _is_usual_for_torch() -> bool:
    return are_untouched() and outer_compile.stance() != "force_eager"
