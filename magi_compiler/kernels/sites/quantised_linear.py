"""The call sites of linear layers on quantised weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import QuantisedGemm
from magi_compiler.kernels.sites.base import Function
from magi_compiler.kernels.sites.linear import RowsSite


class QuantisedLinearSite(RowsSite):
    """`kernels.quantised.linear`, whose options are its scheme and its dtype, as in "int8, float32"."""

    schema = "(Tensor x, Tensor data, Tensor scales, Tensor? zeros, Tensor? bias, str options) -> Tensor"
    operation = QuantisedGemm

    @staticmethod
    def meta(*arguments: Any) -> Tensor:
        x, data, *_ = arguments
        return x.new_empty(x.shape[0], data.shape[0])  # type: ignore[no-any-return]

    def candidates(self, *others: Any) -> tuple[str, int, dict[str, Function]]:
        scheme, dtype = self.options.split(", ")
        gemm = QuantisedGemm.of(scheme, getattr(torch, dtype), *others)
        functions = {name: kernel.bind(gemm) for name, kernel in registry.offered(gemm, self.libraries).items()}
        return f"quantised linear {gemm.n, gemm.k} in {gemm.groups} groups", gemm.n, functions

    def weights_read(self, name: str, *others: Any) -> Iterable[Tensor]:
        return others[:2]
