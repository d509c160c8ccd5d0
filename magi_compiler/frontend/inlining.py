"""Deciding whether a decorated function (a *target*) is inlined when an outer `torch.compile` traces into it.

Traced as part of the outer graph, the target's own settings and cache play no part. So a target whose settings say when
or how it may be compiled breaks that graph and runs as itself. Any other is inlined, and says so.
"""

import contextvars
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from magi_compiler._torch import outer_compile
from magi_compiler.config import CompileConfig
from magi_compiler.errors import warn
from magi_compiler.runtime.signature import ENTRY_FILE

log = logging.getLogger("magi_compiler")

_outer_config: contextvars.ContextVar[CompileConfig | None] = contextvars.ContextVar("magi_outer", default=None)
_TORCH, _OURS = "torch.compile", "magi_compiler.compile"


@contextmanager
def traced_by(config: CompileConfig | None) -> Iterator[None]:
    """Record that a target is being traced in the block. `config` is None unless the target came from `compile`."""
    token = _outer_config.set(config)
    try:
        yield
    finally:
        _outer_config.reset(token)


def _binding_settings(config: CompileConfig) -> set[str]:
    """The names of the settings in use that guarantee behaviour, rather than only affect speed."""
    chosen = {
        "assert_cache_hit": config.assert_cache_hit,
        "compile_on_miss": config.compile_on_miss is not True,
        "model_cpu_offload": config.offload_config.model_cpu_offload,
    }
    return {name for name, is_set in chosen.items() if is_set}


@outer_compile.called_at_trace_time
def outer_compiler() -> str:
    """The name of the compile function that is tracing. Empty if none is, or for `magi_compile`, which inlines."""
    if (trace := outer_compile.current_trace()) is None:
        return ""
    if trace.file != ENTRY_FILE:
        return _TORCH
    return "" if _outer_config.get() is None else _OURS


class Inlining:
    """Decides whether an outer trace may inline one decorated function or class, and keeps notes for `explain`."""

    def __init__(self, tag: str, is_drop_in: bool) -> None:
        self.is_bound = False  # a plain attribute, so that torch can guard it
        self.notes: list[str] = []
        self._tag, self._is_drop_in = tag, is_drop_in
        self._settings: set[str] = set()

    def add(self, config: CompileConfig) -> None:
        self._settings |= _binding_settings(config)
        self.is_bound = bool(self._settings)

    def is_refused(self) -> bool:
        """Whether the target must break the outer graph instead of being inlined. Dynamo traces this method.

        A stored program of ours must not depend on `is_bound`, or a cache that was warmed without `assert_cache_hit`
        would miss under it.
        """
        return self.decide(self.is_bound if outer_compiler() == _TORCH else None)

    @outer_compile.called_at_trace_time
    def decide(self, guarded: object = None) -> bool:
        """Return True to refuse inlining. Dynamo runs this for real while tracing, and guards `guarded`."""
        outer, trace = outer_compiler(), outer_compile.current_trace()
        if not outer or trace is None:
            return False
        if (config := _outer_config.get()) is not None and outer == _OURS:
            lost, can_break = self._settings - _binding_settings(config), not config.fullgraph
        else:
            lost, can_break = self._settings, not trace.is_one_graph
        if lost and can_break:
            return True
        if lost:
            names = " and ".join(sorted(lost))
            self._say(warn, f"{outer}(fullgraph=True), so its {names} cannot apply. Remove that call or that keyword")
        elif not self._is_drop_in:  # it has no settings of its own to lose
            self._say(
                log.warning,
                f"{outer}, so its own settings and cache play no part. To use them, remove that call, or decorate the "
                "outer code with magi_compile",
            )
        return False

    def _say(self, say: Callable[[str], None], ending: str) -> None:
        if (note := f"{self._tag} was traced as part of an outer {ending}.") not in self.notes:
            self.notes.append(note)
            say(note)


@outer_compile.breaks_the_graph
def call_outside_the_graph(wrapper: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrapper(*args, **kwargs)
