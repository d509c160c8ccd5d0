"""What the pipeline asks of a backend."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from magi_compiler.runtime.program import Artifact

if TYPE_CHECKING:
    from magi_compiler.graph.piece import Piece


@dataclass
class Pending:
    """An artifact whose assumptions are known, while its binaries may still be building."""

    artifact: Artifact
    finish: Callable[[], None] = lambda: None


class Backend(Protocol):
    def while_tracing(self) -> AbstractContextManager[None]:
        """Held around the trace, for work that can go on beside it."""

    def compile(self, piece: "Piece", dependencies: Mapping[str, str]) -> Pending: ...
