"""`log_shapes`: one line for each new combination of a target's input shapes."""

import collections
import logging
import threading
from collections.abc import Mapping
from typing import Any

from magi_compiler.containers import tensors_in
from magi_compiler.errors import ConfigError, suggest

log = logging.getLogger("magi_compiler.shapes")
REMEMBERED = 4096  # combinations; the one that has not been seen for longest is then forgotten


class ShapeLog:
    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._seen: collections.OrderedDict[Any, None] = collections.OrderedDict()
        self._lock = threading.Lock()

    def add(self, arguments: Mapping[str, Any], watched: bool | list[str]) -> None:
        shapes = tuple(
            (path, tuple(tensor.shape))
            for path, tensor in tensors_in(dict(arguments))
            if not isinstance(watched, list) or any(f"{path}.".startswith(f"{name}.") for name in watched)
        )
        with self._lock:
            is_new = shapes not in self._seen
            self._seen[shapes] = None
            self._seen.move_to_end(shapes)
            if len(self._seen) > REMEMBERED:
                self._seen.popitem(last=False)
        if is_new and shapes:
            _be_heard()
            log.info("%s: %s", self._tag, ", ".join(f"{path} {shape}" for path, shape in shapes))


def check_names(watched: bool | list[str], known: list[str]) -> None:
    for name in watched if isinstance(watched, list) else ():
        if name.partition(".")[0] not in known:
            raise ConfigError(
                f"log_shapes names {name!r}, which is not an argument.{suggest(name, known)} The arguments are: "
                f"{', '.join(known) or 'none'}."
            )


def _be_heard() -> None:
    """Make this log visible even where logging has not been set up, since the user asked for it."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
