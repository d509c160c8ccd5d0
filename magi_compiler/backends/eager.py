"""The backend that runs a piece op by op, as eager would."""

from typing import TYPE_CHECKING

from magi_compiler.backends.protocol import Backend
from magi_compiler.naming.references import Script
from magi_compiler.runtime import loaders
from magi_compiler.runtime.program import Artifact

if TYPE_CHECKING:
    from magi_compiler.graph.piece import Piece


class EagerBackend(Backend):
    takes_list = True

    def compile(self, piece: "Piece") -> Script:
        return piece.script()

    def save(self, compiled: Script) -> Artifact:
        return Artifact({"source": compiled.source, "names": compiled.names}, live=compiled.live)

    def load(self, saved: Artifact) -> loaders.PieceFunction:
        return loaders.load_script(saved)
