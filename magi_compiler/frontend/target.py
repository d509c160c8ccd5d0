"""A target: one decorated function, or one method of one instance. It picks the variant for each call."""

import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from magi_compiler import backends, dims
from magi_compiler._torch import state
from magi_compiler.config import CompileConfig, CompileMode, ConfigPatch, config_for_target
from magi_compiler.dims import DimSpec
from magi_compiler.errors import CacheMissError, CaptureError, warn
from magi_compiler.frontend.progress import Progress
from magi_compiler.frontend.record import Record
from magi_compiler.frontend.search import Search
from magi_compiler.frontend.shelf import Shelf, program_ingredients
from magi_compiler.naming.references import Dependencies
from magi_compiler.runtime.dispatch import MISS, Dispatcher, always_miss, make_dispatcher
from magi_compiler.runtime.link import Variant
from magi_compiler.runtime.signature import Signature

log = logging.getLogger("magi_compiler")

# A program may be bound more than once, to objects that only look alike. More than this many is churn.
_BINDINGS_PER_PROGRAM = 4


@dataclass(frozen=True)
class Options:
    tag: str
    dims: tuple[DimSpec, ...] | None  # None: infer them
    enable_if: Callable[[], bool] | None
    config_patch: ConfigPatch | None

    def config(self) -> CompileConfig:
        config = config_for_target(self.config_patch)
        backends.check_name(config.backend)
        return config


class Family:
    """What the targets of one decoration share: the options, the programs and the totals."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.record = Record()
        self.lock = threading.RLock()
        self._shelves: dict[tuple[Any, ...], Shelf] = {}
        _families.add(self)

    def shelf(self, config: CompileConfig) -> Shelf:
        place = (config.cache_root_dir, config.disable_cache, config.trust_shared_cache)
        if place not in self._shelves:
            self._shelves[place] = Shelf(self.options.tag, config)
        return self._shelves[place]


_families: "weakref.WeakSet[Family]" = weakref.WeakSet()


def _release_locks() -> None:
    """In a forked child, the thread that held a lock does not exist."""
    for family in _families:
        family.lock = threading.RLock()


os.register_at_fork(after_in_child=_release_locks)


class Target:
    def __init__(self, family: Family, config: CompileConfig) -> None:
        self.family = family
        self.config = config
        self.record = Record()
        self._signature: Signature | None = None
        self._variants: tuple[Variant, ...] = ()
        self._dispatch: Dispatcher = always_miss
        self._enable_if = family.options.enable_if
        self._torch_compiled: Callable[..., Any] | None = None
        self._warned: set[str] = set()

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], always: bool = False
    ) -> Any:
        if self._enable_if is not None and not (always or self._enable_if()):
            return self._call_eagerly(function, args, kwargs)
        result = self._dispatch(function, args, kwargs)
        return result if result is not MISS else self._miss(function, args, kwargs)

    def _signature_of(self, function: Callable[..., Any]) -> Signature:
        """The function may have been patched, or given other defaults, since the last call."""
        if self._signature is None or not self._signature.is_current(function):
            with self.family.lock:
                before, self._signature, self._torch_compiled = self._signature, Signature(function), None
                self._publish(self._variants if before and before.entry is self._signature.entry else ())
        return self._signature

    def _publish(self, variants: tuple[Variant, ...]) -> None:
        """The dispatcher is replaced whole, so that a call needs no lock."""
        assert self._signature is not None
        self._variants = variants
        self._dispatch = make_dispatcher(self._signature, tuple((each.check, each.run) for each in variants))

    def _call_eagerly(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.record.eager_calls += 1
        self.family.record.eager_calls += 1
        return function(*args, **kwargs)

    def _miss(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.config.compile_mode is CompileMode.NONE:
            return self._call_eagerly(function, args, kwargs)
        if self.config.compile_mode is CompileMode.TORCH_COMPILE:
            self._signature_of(function)
            self._torch_compiled = self._torch_compiled or torch.compile(function)
            return self._torch_compiled(*args, **kwargs)
        if state.is_fake_tracing():  # someone else's trace, into which the target is inlined
            return function(*args, **kwargs)
        if (interceptor := state.interceptor()) is not None:
            self._warn_once(f"runs eagerly under {interceptor}, which must see each op")
            return self._call_eagerly(function, args, kwargs)
        try:
            run = self._obtain(function, args, kwargs)
        except CaptureError as error:
            if not error.eager_may_fail_too:
                raise
            failure = error
        else:
            return self._call_eagerly(function, args, kwargs) if run is None else run()
        self._call_eagerly(function, args, kwargs)  # an exception of the user's own comes through as itself
        raise failure

    @state.never_traced
    def _obtain(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], Any] | None:
        """This call, ready to run on a variant. None if it is to run eagerly."""
        record = Record()
        with self.family.lock:
            signature = self._signature_of(function)
            roots = signature.bind(*args, **kwargs)
            for known in self._variants:  # another thread may have made it meanwhile
                if (weights := known.check(*roots)) is not None:
                    return functools.partial(known.run, *roots, weights)
            try:
                if (variant := self._find_or_compile(signature, roots, args, kwargs, record)) is None:
                    return None
                self._keep(variant, record)
            finally:
                self.record.absorb(record)
                self.family.record.absorb(record)
        if (weights := variant.check(*roots)) is None:
            raise CaptureError(
                f"What {self.family.options.tag} reads changed while it was being loaded. Call it again."
            )
        return functools.partial(variant.run, *roots, weights)

    def _find_or_compile(
        self, signature: Signature, roots: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any], record: Record
    ) -> Variant | None:
        options, config = self.family.options, self.config
        is_full = len({id(variant.program) for variant in self._variants}) >= config.max_variants
        if is_full and "max_variants" in self._warned:
            return None
        specs = dims.infer(signature.function) if options.dims is None else options.dims
        marks = dims.marks_for_call(signature.function, specs, args, kwargs)
        started = time.perf_counter()
        search = Search(self.family.shelf(config), program_ingredients(config, specs), roots, Dependencies())
        variant = search.run(record)
        record.seconds["loading"] = time.perf_counter() - started
        if variant is not None:
            return variant
        if config.assert_cache_hit:
            raise CacheMissError(
                f"{options.tag} would have to compile, and assert_cache_hit is set. Against the nearest entry: "
                f"{search.reason}. Warm the cache with this call, or turn assert_cache_hit off."
            )
        if not config.compile_on_miss:
            log.log(
                logging.INFO if self.record.eager_calls else logging.WARNING,
                "%s runs eagerly, as compile_on_miss is off: %s",
                options.tag,
                search.reason,
            )
            return None
        if is_full:
            advice = "Keep that value fixed or pass it as a tensor, or raise max_variants"
            self._warn_once(
                f"has {config.max_variants} variants, and runs new cases eagerly. "
                f"What keeps changing: {search.reason}. {advice}",
                "max_variants",
            )
            return None
        log.info("%s: compiling, because %s", options.tag, search.reason)
        with Progress(options.tag, record.seconds) as progress:
            progress.stage("importing the compiler")
            from magi_compiler.frontend.pipeline import Request, compile_variant

            request = Request(
                signature,
                roots,
                marks,
                config,
                search.shelf,
                search.ingredients,
                search.dependencies,
                search.reason,
                record,
            )
            return compile_variant(request, progress)

    def _keep(self, variant: Variant, record: Record) -> None:
        program = variant.program
        stale = [each for each in self._variants if each.program is program][_BINDINGS_PER_PROGRAM - 1 :]
        self._publish((variant, *(each for each in self._variants if each not in stale)))
        record.pieces, record.unique_pieces = program.piece_calls, len(program.pieces)
        record.notes += program.notes

    def _warn_once(self, what: str, key: str | None = None) -> None:
        if (key or what) not in self._warned:
            self._warned.add(key or what)
            message = f"{self.family.options.tag} {what}."
            self.record.note(message)
            self.family.record.note(message)
            warn(message)
