"""Showing that a long compile is under way, and timing its stages."""

import logging
import shutil
import sys
import threading
import time
from contextlib import suppress
from typing import TextIO

from magi_compiler.diagnostics.stats import Stats
from magi_compiler.tables import printable

log = logging.getLogger("magi_compiler")

QUIET_SECONDS = 3.0
_REDRAW_SECONDS = 0.25


class Progress:
    """After `QUIET_SECONDS`, one line that rewrites itself on a terminal, or else a log line for each step."""

    def __init__(self, tag: str, stats: Stats) -> None:
        self._tag = printable(tag)
        self._record = stats
        self._stream: TextIO | None = sys.stderr if sys.stderr is not None and sys.stderr.isatty() else None
        self._started = self._stage_started = time.perf_counter()
        self._stage = self._text = self._shown = ""
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="magi-progress", daemon=True)

    def __enter__(self) -> "Progress":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._close_stage()
        self._done.set()
        self._thread.join()
        if self._shown and self._stream is not None:
            self._write("")
        elif self._shown and error[0] is None:
            log.info("%s: ready after %.0f s", self._tag, time.perf_counter() - self._started)

    def stage(self, name: str, detail: str = "") -> None:
        self._close_stage()
        self._stage, self._text = name, f"{name} {detail}".strip()
        if time.perf_counter() - self._started >= QUIET_SECONDS:
            self._show()

    def _close_stage(self) -> None:
        now = time.perf_counter()
        if self._stage:
            self._record.spend(self._stage, self._stage_started, self._text)
        self._stage_started = now

    def _watch(self) -> None:
        delay = QUIET_SECONDS
        while not self._done.wait(delay):
            self._show()
            delay = _REDRAW_SECONDS

    def _show(self) -> None:
        with self._lock:
            if self._stream is not None:
                self._write(f"magi_compile {self._tag}: {self._text} ({time.perf_counter() - self._started:.0f} s)")
            elif self._text != self._shown:
                log.info("%s: %s", self._tag, self._text)
            self._shown = self._text

    def _write(self, line: str) -> None:
        assert self._stream is not None
        with suppress(OSError, ValueError):  # the terminal has gone
            self._stream.write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
            self._stream.flush()
