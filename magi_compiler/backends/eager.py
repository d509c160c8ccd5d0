"""The backend that runs a piece op by op, as eager would."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from magi_compiler.backends.protocol import Pending
from magi_compiler.config import CompileConfig
from magi_compiler.graph.piece import Piece
from magi_compiler.runtime.program import Artifact


def uncompiled(piece: Piece, notes: list[str]) -> Pending:
    script = piece.script()
    return Pending(Artifact("script", {"source": script.source, "names": script.names}, notes=notes, live=script.live))


class EagerBackend:
    def __init__(self, config: CompileConfig) -> None:
        pass

    def session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def compile(self, piece: Piece, dependencies: Mapping[str, str]) -> Pending:
        return uncompiled(piece, [])
