"""`log_shapes`: logging one line for each new combination of a decorated function's input shapes."""

import functools
import itertools
import logging
from collections.abc import Mapping
from typing import Any

from magi_compiler.containers import tensors_by_path
from magi_compiler.errors import ConfigError, suggest

log = logging.getLogger("magi_compiler.shapes")
REMEMBERED = 4096  # combinations; the one that has not been seen for longest is then forgotten


class ShapeLog:
    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._calls_with = functools.lru_cache(REMEMBERED)(lambda shapes: itertools.count())

    def add(self, arguments: Mapping[str, Any], watched: bool | list[str]) -> None:
        shapes = tuple(
            (path, tuple(tensor.shape))
            for path, tensor in tensors_by_path(dict(arguments))
            if not isinstance(watched, list) or any(f"{path}.".startswith(f"{name}.") for name in watched)
        )
        if shapes and next(self._calls_with(shapes)) == 0:
            _make_visible()
            log.info("%s: %s", self._tag, ", ".join(f"{path} {shape}" for path, shape in shapes))


def check_names(watched: bool | list[str], known: list[str]) -> None:
    for name in watched if isinstance(watched, list) else ():
        if name.partition(".")[0] not in known:
            raise ConfigError(
                f"log_shapes names {name!r}, which is not an argument.{suggest(name, known)} The arguments are: "
                f"{', '.join(known) or 'none'}."
            )


def _make_visible() -> None:
    """Make this log visible even where logging has not been set up, since the user asked for it."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
