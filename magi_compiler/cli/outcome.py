"""The result of a `magi-compiler` command: its text, its data for `--json`, and whether it succeeded."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CommandResult:
    data: Any  # for --json
    text: str
    is_success: bool = True
