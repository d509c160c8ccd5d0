"""The backend that compiles nothing. It stores a subgraph as a script, and runs that op by op."""

from magi_compiler.backends.protocol import Backend, CompileRequest
from magi_compiler.runtime.functions import PieceFunction, load_script
from magi_compiler.runtime.program import Artifact
from magi_compiler.runtime.script import Script


class EagerBackend(Backend):
    takes_list = True

    def compile(self, piece: CompileRequest) -> Script:
        return piece.piece.draft.script

    def extensions_in(self, compiled: Script) -> list[str]:
        return []

    def save(self, compiled: Script) -> Artifact:
        return Artifact({"script": compiled.to_json()}, live=list(compiled.live))

    def load(self, saved: Artifact) -> PieceFunction:
        return load_script(Script.from_json(saved.code["script"], saved.live), {}, takes_list=True)
