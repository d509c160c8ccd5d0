"""The options and state of one use of `magi_compile` or `compile`, which all instances of a decorated class share."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from magi_compiler import backends
from magi_compiler.cache.program_cache import ProgramCache
from magi_compiler.compiler.background.jobs import Backlog
from magi_compiler.config import CompileConfig, ConfigPatch, config_for_target
from magi_compiler.diagnostics import totals
from magi_compiler.diagnostics.miss_log import MissLog
from magi_compiler.diagnostics.shape_log import ShapeLog
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.dims import DimSpec, infer
from magi_compiler.frontend.inlining import Inlining


@dataclass(frozen=True)
class Options:
    tag: str
    dims: tuple[DimSpec, ...] | None  # None: infer them
    enable_if: Callable[[], bool] | None
    config_patch: ConfigPatch | None
    dynamic: bool | None = None  # the keyword of `compile`
    is_drop_in: bool = False  # it came from `compile`, and follows the conventions of `torch.compile`

    def config(self) -> CompileConfig:
        config = config_for_target(self.config_patch)
        backends.find(config.backend)
        return config

    def dims_for(self, function: Callable[..., Any]) -> tuple[DimSpec, ...]:
        if self.dynamic is False:
            return ()
        return infer(function) if self.dims is None else self.dims


class Decoration:
    """One use of `magi_compile`. A decorated class has a target for each instance, and they all share this.

    It holds the options that were given, the caches of programs, and the counts that `explain` shows for the class.
    """

    def __init__(self, options: Options, name: str) -> None:
        self.options, self.name = options, name
        self.label = ""  # names a method other than `forward` that is compiled under the same tag
        self.stats, self.miss_log = Stats(), MissLog(options.tag)
        totals.count(self, self.stats)
        self.warned: set[str] = set()
        self.lock = threading.RLock()
        self.shape_log = ShapeLog(options.tag)
        self.targets: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.caches: dict[tuple[Any, ...], ProgramCache] = {}
        self.backlog = Backlog()
        self.inlining = Inlining(options.tag, options.is_drop_in)
        _decorations[self] = None

    def cache(self, config: CompileConfig) -> ProgramCache:
        place = (config.cache_root_dir, config.disable_cache, config.trust_shared_cache)
        if place not in self.caches:
            self.caches[place] = ProgramCache(self.options.tag, config)
        return self.caches[place]


_decorations: "weakref.WeakKeyDictionary[Decoration, None]" = weakref.WeakKeyDictionary()


_shared: dict[str, list[Decoration]] = {}  # by name


def decoration_for(options: Options, name: str) -> Decoration:
    """Make a `Decoration`. Equal calls of `compile` share one permanently, as they would share torch's cache.

    Libraries call `compile` for each block of a model, or anew at each step.
    """
    if not options.is_drop_in:
        return Decoration(options, name)
    known = _shared.setdefault(name, [])
    if (found := next((each for each in known if each.options == options), None)) is None:
        known.append(found := Decoration(options, name))
    return found


def live_decorations() -> list[Decoration]:
    """The `Decoration` of each use of `magi_compile` or `compile` that is still alive, oldest first."""
    return [decoration for reference in _decorations.keyrefs() if (decoration := reference()) is not None]


def qualified_name(owner: Any, *members: str) -> str:
    named = owner if hasattr(owner, "__qualname__") else type(owner)
    return ".".join([str(named.__module__), named.__qualname__, *members]).replace("__mp_main__", "__main__")


def _release_locks() -> None:
    """Replace the locks in a forked child, where a thread that held one no longer exists."""
    for decoration in live_decorations():
        decoration.lock = threading.RLock()


os.register_at_fork(after_in_child=_release_locks)
