"""The `Backend` for Inductor. Loading stored code must not import Inductor, so the compiler is imported on use."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING

from magi_compiler.backends.inductor.load.piece import load_piece
from magi_compiler.backends.protocol import Backend, CompileRequest
from magi_compiler.runtime.functions import PieceFunction
from magi_compiler.runtime.program import Artifact

if TYPE_CHECKING:
    from torch.fx import Node

    from magi_compiler.backends.inductor.compile import InductorCompiler, Pending
    from magi_compiler.recompute.min_cut import SaveOption


class InductorBackend(Backend):
    """Compiles through an `InductorCompiler`, and loads what that stored."""

    takes_list = True

    @cached_property
    def compiler(self) -> "InductorCompiler":
        from magi_compiler.backends.inductor.compile import InductorCompiler

        return InductorCompiler(self.config)

    def session(self) -> AbstractContextManager[None]:
        return self.compiler.session()

    def supports(self, node: "Node") -> bool:
        return self.compiler.supports(node)

    def recomputations(self, piece: CompileRequest) -> "list[SaveOption]":
        return self.compiler.recomputations(piece)

    def compile(self, piece: CompileRequest) -> "Pending":
        return self.compiler.compile(piece)

    def custom_ops_in(self, compiled: "Pending") -> set[str]:
        return compiled.custom_ops

    def extensions_in(self, compiled: "Pending") -> frozenset[str]:
        return compiled.extensions

    def is_portable(self, compiled: "Pending") -> bool:
        return compiled.is_portable

    def save(self, compiled: "Pending") -> Artifact:
        return compiled.finish()

    def load(self, saved: Artifact) -> PieceFunction:
        return load_piece(saved, self.config, self.tuner)
