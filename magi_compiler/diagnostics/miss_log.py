"""Logging why calls find no compiled code that fits, once for each reason."""

import logging
import re

from magi_compiler.tables import printable

log = logging.getLogger("magi_compiler")

_MOST_ALIKE = 3  # reasons that differ only in their numbers, such as one for each new length of a prompt
_MOST_KINDS = 200


class MissLog:
    """Logs each new reason why calls of one decorated function or class found no compiled code, up to a limit."""

    def __init__(self, tag: str) -> None:
        self._tag = printable(tag)
        self._logged: dict[str, set[str]] = {}  # by their text without its numbers

    def add(self, reason: str, outcome: str) -> None:
        """Log a warning if the reason is new. `outcome` says what becomes of the call, such as "is compiled"."""
        kind = re.sub(r"\b\d+\b", "", reason)
        if kind in self._logged or len(self._logged) < _MOST_KINDS:
            alike = self._logged.setdefault(kind, set())
            if reason not in alike and len(alike) < _MOST_ALIKE:
                alike.add(reason)
                log.warning("%s: no program fits a call, which %s. Why: %s", self._tag, outcome, reason)
