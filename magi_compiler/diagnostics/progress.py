"""Showing that a long compile is under way, and timing its stages."""

import logging
import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TextIO

from magi_compiler.diagnostics.stats import Stats
from magi_compiler.tables import printable

log = logging.getLogger("magi_compiler")

QUIET_SECONDS = 3.0
LOG_SECONDS = 30.0
PAUSE_SECONDS = 1.0
_REDRAW_SECONDS = 0.25

# The line is drawn below the cursor, which then returns. So a line that the program has begun, such as streamed text
# or a progress bar, stays as it is. The first two moves scroll the screen if there is no line below.
_DOWN, _UP, _SAVE, _RESTORE, _ERASE_BELOW = "\x1bD", "\x1b[A", "\x1b7", "\x1b8", "\x1b[J"


@dataclass
class _Wait:
    """A run of back-to-back compiles, as around graph breaks, which the progress line shows as one."""

    started: float
    logged: float  # when the log was last told of it
    ended: float = float("inf")
    tags: set[str] = field(default_factory=set)


class Progress:
    """A context manager that logs why a compile started, and shows its current stage after `QUIET_SECONDS`.

    On a terminal the stage is one line that rewrites itself. Elsewhere it is logged every `LOG_SECONDS`.
    """

    _latest: _Wait | None = None

    def __init__(self, tag: str, stats: Stats, reason: str, part: str = "") -> None:
        self._tag, self._reason, self._part = printable(tag), reason, printable(part)
        self._record = stats
        self._stream = _terminal()
        self._started = self._stage_started = now = time.perf_counter()
        latest = Progress._latest
        self._wait = latest if latest and 0 <= now - latest.ended < PAUSE_SECONDS else _Wait(now, now)
        self._stage = self._text = ""
        self._is_drawn = False
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="magi-progress", daemon=True)

    def __enter__(self) -> "Progress":
        is_further_part = self._part and self._tag in self._wait.tags
        log.log(
            logging.DEBUG if is_further_part else logging.INFO, "%s: compiling, because %s", self._tag, self._reason
        )
        self._wait.tags.add(self._tag)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._close_stage()
        self._done.set()
        self._thread.join()
        Progress._latest, self._wait.ended = self._wait, time.perf_counter()
        if self._is_drawn:
            self._write(_ERASE_BELOW)
        if error[0] is None and (seconds := self._wait.ended - self._started) >= QUIET_SECONDS:
            log.log(logging.DEBUG if self._part else logging.INFO, "%s: ready after %.0f s", self._tag, seconds)

    def stage(self, name: str, detail: str = "") -> None:
        self._close_stage()
        self._stage, self._text = name, f"{name} {detail}".strip()
        self._show()

    def _close_stage(self) -> None:
        now = time.perf_counter()
        if self._stage:
            self._record.spend(self._stage, self._stage_started, self._text)
        self._stage_started = now

    def _watch(self) -> None:
        while not self._done.wait(_REDRAW_SECONDS):
            self._show()

    def _show(self) -> None:
        with self._lock:
            now = time.perf_counter()
            if (seconds := now - self._wait.started) < QUIET_SECONDS or not self._text:
                return
            line = f"{self._tag}: {self._text} ({seconds:.0f} s)" + (f", in {self._part}" if self._part else "")
            if self._stream is not None:
                line = f"magi_compile {line}"[: _columns(self._stream) - 1]
                self._write(f"{_ERASE_BELOW}{_DOWN}{_UP}{_SAVE}{_DOWN}\r{line}{_RESTORE}")
                self._is_drawn = True
            elif now - self._wait.logged >= LOG_SECONDS:
                self._wait.logged = now
                log.info("%s", line)

    def _write(self, text: str) -> None:
        assert self._stream is not None
        with suppress(OSError, ValueError):  # the terminal has gone
            self._stream.write(text)
            self._stream.flush()


def _terminal() -> TextIO | None:
    with suppress(AttributeError, ValueError):  # a program may have no stderr, or a stand-in, or have closed it
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return sys.stderr
    return None


def _columns(stream: TextIO) -> int:
    """The width of the stream's terminal. `shutil` alone would ask stdout, which may go to a file."""
    with suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or shutil.get_terminal_size().columns
    return shutil.get_terminal_size().columns
