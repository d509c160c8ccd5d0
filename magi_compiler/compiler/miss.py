"""The inputs of one compile: the call that missed, and the context that all stages share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from magi_compiler.cache.break_cache import GraphBreak
from magi_compiler.cache.program_cache import ProgramCache
from magi_compiler.config import CompileConfig
from magi_compiler.diagnostics.miss_log import MissLog
from magi_compiler.diagnostics.progress import Progress
from magi_compiler.diagnostics.stats import Stats
from magi_compiler.dims import DimSpec
from magi_compiler.fingerprint.references import Dependencies
from magi_compiler.runtime.signature import Signature


@dataclass(frozen=True)
class Miss:
    """A call of a decorated function that fails the guards of all the code that has been compiled for it."""

    signature: Signature
    roots: Sequence[Any]  # the function, then one value for each of its parameters
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dims: Sequence[DimSpec]  # the dims that are to be dynamic
    is_full: bool  # the target has `max_variants` already
    log: MissLog
    accepts_breaks: bool = False
    is_warming_up: bool = False  # the target has been traced, and at most one call of it has run
    dynamic: bool | None = None  # as for `torch.compile`: True makes every dim dynamic, and False none
    part: str = ""  # the name of the function, if it is one that a target with graph breaks calls
    label: str = ""  # the name of the method, if it is compiled under the tag of a module's `forward`
    expected_break: GraphBreak | None = None  # for a part, what its trace is already known to meet
    varying_sizes: frozenset[int] = frozenset()  # for a part, the sizes of the dynamic dims of the target's own call
    loop_breaks: tuple[GraphBreak, ...] = ()  # for a part, the loops that its target has left to Python


@dataclass(frozen=True)
class CompileContext:
    """The state that all stages of one compile share: settings, cache, fingerprints, counters and progress."""

    config: CompileConfig
    cache: ProgramCache
    dependencies: Dependencies  # the fingerprints of custom ops, each taken once for the whole compile
    stats: Stats
    progress: Progress
    reason: str  # why the compile is needed
