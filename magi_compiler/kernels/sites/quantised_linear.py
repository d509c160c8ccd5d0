"""The call sites of linear layers on quantised weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import QuantisedGemm
from magi_compiler.kernels.sites.base import Function
from magi_compiler.kernels.sites.linear import RowsSite, SiblingLinearSite, describe_extras, with_probed_extras

_ARGUMENTS = (
    "(Tensor x, Tensor[] data, Tensor[] scales, Tensor?[] zeros, Tensor?[] biases, Tensor? gate, Tensor? residual, "
    "str options)"
)


class QuantisedLinearSite(RowsSite):
    """A `QuantisedGemm` of one layer. The options are its scheme, dtype and epilogues, as in "int8, float32, silu"."""

    schema = f"{_ARGUMENTS} -> Tensor"
    operation = QuantisedGemm

    @staticmethod
    def meta(*arguments: Any) -> Any:
        return SiblingLinearSite.meta(*arguments)[0]

    def candidates(self, *others: Any) -> tuple[str, int, dict[str, Function]]:
        scheme, dtype, epilogues = self.options.split(", ")
        *lists, gate, residual = others
        gemm = QuantisedGemm.of(scheme, getattr(torch, dtype), epilogues.split(), *lists)
        functions = {name: kernel.bind(gemm) for name, kernel in registry.offered(gemm, self.libraries).items()}
        layers = " and ".join(f"{each.n, each.k} in {each.groups} groups" for each in gemm.layers)
        columns = sum(each.n for each in gemm.layers)
        return f"quantised linear {layers}{describe_extras(gate, residual)}", columns, functions

    def weights_read(self, name: str, *others: Any) -> Iterable[Tensor]:
        return [*others[0], *others[1]]

    def for_trial(self, rows: int, *others: Any) -> Sequence[Any]:
        return with_probed_extras(rows, others)


class QuantisedSiblingsSite(QuantisedLinearSite):
    """A `QuantisedGemm` of several layers, whose epilogues are separated by spaces."""

    schema = f"{_ARGUMENTS} -> Tensor[]"
    meta = staticmethod(SiblingLinearSite.meta)
