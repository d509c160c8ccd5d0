"""The default backend. Loading a piece must not import Inductor, so the rest is imported on use."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from magi_compiler.backends.inductor.load import cpu_call
from magi_compiler.backends.protocol import Backend, CompileRequest
from magi_compiler.runtime.functions import PieceFunction
from magi_compiler.runtime.program import Artifact

if TYPE_CHECKING:
    from torch.fx import Node

    from magi_compiler.backends.inductor.compile import InductorCompiler, Pending
    from magi_compiler.recompute.min_cut import SaveOption


class InductorBackend(Backend):
    """Compiles through an `InductorCompiler`, and loads each piece according to the form in which it was stored."""

    takes_list = True

    @cached_property
    def _compiler(self) -> "InductorCompiler":
        from magi_compiler.backends.inductor.compile import InductorCompiler

        return InductorCompiler(self.config)

    def session(self) -> AbstractContextManager[None]:
        return self._compiler.session()

    def supports(self, node: "Node") -> bool:
        return self._compiler.supports(node)

    def recomputations(self, piece: CompileRequest) -> "list[SaveOption]":
        return self._compiler.recomputations(piece)

    def compile(self, piece: CompileRequest) -> "Pending":
        return self._compiler.compile(piece)

    def compile_attention(self) -> "Pending | None":
        """Build the attention kernel for use inside custom ops (`ServedOps`). None if there is no C++ compiler."""
        return self._compiler.compile_attention()

    def start_matrix_kernels(self, dtypes: Collection[torch.dtype]) -> None:
        """Start building the library that a piece with a matrix product of these dtypes will ask for."""
        self._compiler.start_matrix_kernels(dtypes)

    def custom_ops_in(self, compiled: "Pending") -> set[str]:
        return compiled.custom_ops

    def extensions_in(self, compiled: "Pending") -> frozenset[str]:
        return compiled.extensions

    def is_portable(self, compiled: "Pending") -> bool:
        return compiled.is_portable

    def save(self, compiled: "Pending") -> Artifact:
        return compiled.finish()

    def load(self, saved: Artifact) -> PieceFunction:
        if saved.code["form"] == "call":
            return cpu_call.load_call(saved, self.tuner)
        if saved.code["form"] == "gpu call":
            from magi_compiler.backends.inductor.load.gpu_call import load_gpu_call

            cpu_call.load_libraries(saved)
            return load_gpu_call(saved, saved.code["call"], self.tuner)
        if saved.code["form"] == "training":
            from magi_compiler.backends.inductor.load.training_pair import load_training

            return load_training(saved, self.tuner)
        if saved.code["form"] == "attention":
            from magi_compiler.kernels.sites.attention_in_op import served

            libraries = cpu_call.kernel_libraries(saved)
            return lambda args: (served(args[0], libraries, self.tuner),)
        from magi_compiler.backends.inductor.load.torch_loader import load_bundle

        return load_bundle(saved, self.tuner)
