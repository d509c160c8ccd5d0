"""What a command gives back."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    data: Any  # for --json
    text: str
    is_success: bool = True
