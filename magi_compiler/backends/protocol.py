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
    def session(self) -> AbstractContextManager[None]:
        """Held from the start of the trace until the last piece is finished."""

    def compile(self, piece: "Piece", dependencies: Mapping[str, str]) -> Pending: ...
