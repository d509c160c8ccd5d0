"""Turning the compiler off and on while the program runs."""

import contextvars
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from magi_compiler.config import get_compile_config
from magi_compiler.config.base import OFF_WORDS, ON_WORDS
from magi_compiler.errors import CompileError, ConfigError

ENABLE = "MAGI_COMPILE_ENABLE"
DISABLE = ("MAGI_COMPILE_DISABLE", "TORCH_COMPILE_DISABLE")
_VALUES = {**dict.fromkeys((*ON_WORDS, "1v"), True), **dict.fromkeys((*OFF_WORDS, "0v"), False)}  # "v" is verbose

_is_suspended = contextvars.ContextVar("magi_compiler_disabled", default=False)
_announced: set[tuple[str, str]] = set()

# `os.environ` takes a microsecond to say that a name is absent, and each call asks it of three.
_variables = getattr(os.environ, "_data", os.environ)
_ENABLE, _OURS, _TORCHS = map(getattr(os.environ, "encodekey", str), (ENABLE, *DISABLE))


class _Chosen:
    value: bool | None = None


def are_untouched() -> bool:
    """A fast check that neither `set_enabled`, `disabled` nor a variable could have turned compilation off."""
    return not (
        _Chosen.value is False
        or _is_suspended.get()
        or _ENABLE in _variables
        or _OURS in _variables
        or _TORCHS in _variables
    )


def is_forbidden() -> bool:
    """Whether `MAGI_COMPILE_DISABLE` or `TORCH_COMPILE_DISABLE` is on. Then even `.compiled` runs eagerly."""
    return _resolve()[0]


def is_enabled() -> bool:
    """Whether a call of a decorated function, from this thread or task, would run compiled."""
    is_stopped, is_on = _resolve()
    return is_on and not is_stopped and not _is_suspended.get()


def _resolve() -> tuple[bool, bool]:
    """Whether a `*_DISABLE` variable is on, and whether `set_enabled` or `MAGI_COMPILE_ENABLE` allows compiling."""
    texts = {name: os.environ.get(name, "").strip().lower() for name in (*DISABLE, ENABLE)}
    for name, text in texts.items():
        if text and text not in _VALUES:
            raise ConfigError(
                f"{name} is {os.environ[name]!r}. Set it to 1, true, yes or on; to 0, false, no or off; or unset it."
            )
    is_stopped = any(_VALUES.get(texts[name]) for name in DISABLE)
    is_on = _VALUES.get(texts[ENABLE], True) if _Chosen.value is None else _Chosen.value
    for setting in texts.items():
        if setting[1].endswith("v") and setting not in _announced:
            _announced.add(setting)
            state = "enabled" if is_on and not is_stopped else "disabled"
            print(f"magi_compiler is {state} ({'='.join(setting)})", file=sys.stderr)
    return is_stopped, is_on


def set_enabled(enabled: bool | None) -> bool:
    """Turn compilation on or off in every thread, and return the previous state. None defers to the environment."""
    if not (enabled is None or isinstance(enabled, bool)):
        raise ConfigError(f"set_enabled was given {enabled!r}. Give True or False.")
    previous = _resolve()[1]
    # Undoing an earlier False must work on a server that has a warm cache and no compiler.
    if enabled and _Chosen.value is not False and (missing := _missing()) is not None:
        raise CompileError(f"This machine cannot compile. {missing}")
    _Chosen.value = enabled
    return previous


@contextmanager
def disabled() -> Iterator[None]:
    """Run targets eagerly inside the block, in this thread or task alone."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def can_compile() -> bool:
    """Whether this machine has the compiler and headers that Inductor needs. Cached CPU inference needs neither."""
    from magi_compiler.machine import missing_for_compile

    return missing_for_compile() is None


def _missing() -> str | None:
    from magi_compiler.machine import missing_for_compile

    return missing_for_compile() if get_compile_config().backend == "inductor" else None
