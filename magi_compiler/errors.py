"""Every error and warning that the package raises."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

_INTERNAL_PACKAGES = ("magi_compiler", "torch", "contextlib")


class MagiError(Exception):
    """The base of every error that the package raises."""


class TargetError(MagiError, TypeError):
    """`magi_compile` was given something that it cannot decorate."""


class DimsError(MagiError, ValueError):
    """`dynamic_arg_dims` does not fit the signature or the arguments."""


class ConfigError(MagiError, ValueError):
    """A setting is unknown or has a bad value."""


class OpError(MagiError, ValueError):
    """A custom op is badly declared, or its kernel broke the declaration."""


class CaptureError(MagiError, RuntimeError):
    """The target could not be captured as one graph."""

    eager_may_fail_too = False  # True if the trace may only have hit an exception that the target itself raises


class CompileError(MagiError, RuntimeError):
    """A backend could not compile a piece."""


class Uncompilable(CompileError):
    """Raised by a backend to decline a subgraph, which then runs op by op. The message follows "because"."""


class BackendFault(Uncompilable):
    """Raised when a backend fails on a subgraph through a bug of its own. It runs op by op, with a warning."""


class BudgetError(CompileError):
    """The tensors saved for backward cannot be made to fit `memory_budget_bytes`."""

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest


class BackwardError(MagiError, RuntimeError):
    """A compiled backward cannot do what autograd asks of it."""


class OffloadError(MagiError, RuntimeError):
    """`model_cpu_offload` cannot serve this call."""


class CacheMissError(MagiError, RuntimeError):
    """`assert_cache_hit` is set and the cache has no program for this call."""


class CacheError(MagiError, ValueError):
    """A cache command cannot do what it was asked."""


class BundleError(CacheError):
    """A cache bundle cannot be written or read."""


class Malformed(Exception):
    """Raised when cached data has the wrong structure. It counts as a cache miss, and never reaches the user."""


class NeedsEagerCall(BaseException):
    """Raised to abandon a trace when the model must run eagerly once before it can be compiled.

    It is a `BaseException` so that Dynamo's handlers let it pass. It never reaches the user.
    """


class MagiWarning(UserWarning):
    """The category of this package's warnings, such as for an ignored setting or a slow fallback."""


def warn(message: str) -> None:
    """Issue a `MagiWarning`, attributed to the user's line that called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and _is_internal(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MagiWarning, stacklevel=level)


def warn_of_fault(note: str) -> None:
    warn(f"{note} Results are right, but slower. Please report this.")


def _is_internal(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_filename.startswith("<magi_compiler")
    return is_generated or str(frame.f_globals.get("__name__")).partition(".")[0] in _INTERNAL_PACKAGES


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")


def suggest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The text " Did you mean 'x'?" for the known name nearest to `name`. Empty if none is close."""
    near = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {near[0]!r}?" if near else ""
