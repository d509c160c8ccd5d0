"""The state of one decorated function: its compiled versions (*variants*), its graph breaks and its counters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from magi_compiler._torch import outer_compile, state
from magi_compiler._torch.state import is_profiling
from magi_compiler.cache.break_cache import GraphBreak
from magi_compiler.cache.program_cache import ProgramCache
from magi_compiler.config import CompileConfig
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.errors import warn
from magi_compiler.frontend import checkpoints, offloading
from magi_compiler.frontend.breaks.parts import Parts
from magi_compiler.frontend.breaks.running import UNCOMPILED, NotCompiled
from magi_compiler.frontend.decoration import Decoration
from magi_compiler.runtime.dispatch import Dispatcher, always_miss, make_dispatcher
from magi_compiler.runtime.failures import attempt
from magi_compiler.runtime.link import Variant
from magi_compiler.runtime.signature import Signature

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class TargetState:
    """The base class of `Target`, holding the state that both running a call and compiling one read and change.

    A target with graph breaks is compiled in parts. Each part is a target too, with this one as its `whole`.
    """

    def __init__(self, decoration: Decoration, config: CompileConfig, whole: "TargetState | None" = None) -> None:
        self.decoration, self.config, self.whole = decoration, config, whole
        self.tag = decoration.options.tag
        self.stats: Stats = whole.stats if whole else Stats()
        self.variants: tuple[Variant, ...] = ()  # the newest first
        self.dispatch: Dispatcher = always_miss
        self.dispatch_with_ranges: Dispatcher = always_miss
        self.dispatch_ahead: Dispatcher = always_miss
        self.breaks: list[tuple[GraphBreak, str]] = whole.breaks if whole else []  # each with what it leaves to Python
        self.splits: dict[Any, NotCompiled] = {}  # how each kind of call that has a break runs
        self.failures: set[Any] = set()  # the kinds of call that on_error has sent to eager
        self.is_refusing = False  # it has reached `max_variants`, and has warned of it
        self.background_programs = 0  # they count towards `max_variants` even if no later call fits them
        self.signature: Signature | None = None
        self._torch_compiled: Function | None = None
        self._warned: set[str] = whole._warned if whole else set()

    @property
    def cache(self) -> ProgramCache:
        return self.decoration.cache(self.config)

    @functools.cached_property
    def parts(self) -> Parts:
        # What passes between parts need not be an argument, so their guards cannot be pruned.
        config = self.config.model_copy(update={"guard_mode": "full"})
        kind: Any = type(self)  # `Target`, which imports this file
        return Parts(functools.partial(kind, self.decoration, config, self))

    def stance(self) -> str:
        """The stance from `torch.compiler.set_stance`, which `compile` obeys and `magi_compile` does not."""
        return outer_compile.stance() if self.decoration.options.is_drop_in else "default"

    def signature_of(self, function: Function) -> Signature:
        """The function's signature, rebuilt if the function has been patched or given other defaults since."""
        if self.signature is None or not self.signature.is_current(function):
            with self.decoration.lock:
                before, self.signature, self._torch_compiled = self.signature, Signature(function), None
                self.publish(self.variants if before and before.entry is self.signature.entry else ())
        return self.signature

    def publish(self, variants: tuple[Variant, ...]) -> None:
        """Set the variants, and replace the dispatchers whole so that calls need no lock."""
        assert self.signature is not None
        self.variants = variants
        self.dispatch = make_dispatcher(self.signature, tuple((each.check, each.run) for each in variants))
        with_ranges = tuple((each.check, each.run_with_ranges) for each in variants)
        self.dispatch_with_ranges = make_dispatcher(self.signature, with_ranges)
        self.dispatch_ahead = make_dispatcher(self.signature, tuple((each.check, each.run_ahead) for each in variants))

    def first_ready(self, variants: Sequence[Variant], roots: Sequence[Any]) -> Callable[[], Any] | None:
        """Count the call and return it as a thunk, on the first variant whose guards pass. None if none does.

        The thunk returns `MISS` if an op has raised an error, and the call is to be repeated eagerly.
        """
        for variant in variants:
            if (weights := variant.check(*roots)) is not None:
                self.count_compiled()
                run = variant.run_with_ranges if is_profiling() else variant.run
                return functools.partial(attempt, run, *roots, weights)
        return None

    def count_compiled(self) -> None:
        if self.whole is None:
            self.stats.compiled_calls += 1
            self.decoration.stats.compiled_calls += 1

    def count_miss(self, reason: str) -> None:
        self.stats.count_miss(reason)
        self.decoration.stats.count_miss(reason)

    def call_eagerly(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        checkpoints.note_way(self, self.call_eagerly)
        self.stats.eager_calls += 1
        self.decoration.stats.eager_calls += 1
        if self.config.offload_config.model_cpu_offload:
            return offloading.refuse_eager(self.tag, function, args, kwargs)
        return UNCOMPILED if self.whole else function(*args, **kwargs)

    @state.never_traced
    def call_split(self, how: NotCompiled, function: Function, args: Args, kwargs: Kwargs) -> Any:
        checkpoints.note_way(self, functools.partial(self.call_split, how))
        if self.whole:
            return how
        eager_calls = self.stats.eager_calls
        result = self.parts.run(how, function, args, kwargs)
        if how is not UNCOMPILED and self.stats.eager_calls == eager_calls:
            self.count_compiled()
        return result

    def absorb(self, stats: Stats) -> None:
        self.stats.absorb(stats)
        self.decoration.stats.absorb(stats)

    def warn_once(self, what: str, key: str | None = None) -> None:
        """Add a note to the stats, and warn only once for all the instances of a decorated class."""
        message, key = f"{self.tag} {what}.", key or what
        if key not in self._warned:
            is_first = key not in self.decoration.warned
            self._warned.add(key)
            self.decoration.warned.add(key)
            self.absorb(Stats(notes=[message]))
            if is_first:
                warn(message)
