"""The call sites of linear layers that skip the rows of padded tokens, or send each row to one of several experts."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from magi_compiler.kernels.operations import Gemm
from magi_compiler.kernels.sites.base import Function
from magi_compiler.kernels.sites.linear import (
    RowsSite,
    SiblingLinearSite,
    describe_extras,
    offered_for_all,
    with_probed_extras,
)


class MaskedLinearSite(SiblingLinearSite):
    """`epilogue(x @ weight.T + bias) * gate + residual` for each weight, skipping the rows flagged in `dead`.

    In those rows `x @ weight.T + bias` counts as 0. Only a single layer may have a gate or a residual.
    """

    schema = (
        "(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor dead, Tensor? gate, Tensor? residual, str epilogues)"
        " -> Tensor[]"
    )

    def candidates(self, *others: Any) -> tuple[str, int, dict[str, Function]]:
        weights, biases, _, gate, residual = others
        layers, columns, _ = super().candidates(weights, biases)
        gemms = list(map(Gemm.of_linear, weights, biases, self.options.split()))
        functions = {name: kernel.bind_masked(gemms) for name, kernel in offered_for_all(gemms, self.libraries)}
        return f"masked {layers}{describe_extras(gate, residual)}", columns, functions

    def for_trial(self, rows: int, *others: Any) -> Sequence[Any]:
        weights, biases, _, *extras = others
        dead = torch.arange(rows, device="cpu") % 64 >= 48  # as if a quarter of each text were padding
        return with_probed_extras(rows, [weights, biases, dead, *extras])


class GroupedLinearSite(RowsSite):
    """`x[ends[i - 1] : ends[i]] @ weights[i]` for each expert i, as one matrix. Rows after the last end are zero."""

    schema = "(Tensor x, Tensor weights, Tensor ends, str options) -> Tensor"

    @staticmethod
    def meta(*arguments: Any) -> Tensor:
        x, weights, *_ = arguments
        return x.new_empty(x.shape[0], weights.shape[2])  # type: ignore[no-any-return]

    def candidates(self, *others: Any) -> tuple[str, int, dict[str, Function]]:
        weights, _ = others
        gemm = Gemm.of_linear(weights[0].t(), None, "none")
        functions = {name: kernel.bind_grouped(gemm) for name, kernel in offered_for_all([gemm], self.libraries)}
        return f"experts {tuple(weights.shape)} by {weights.stride()}", gemm.n, functions

    def weights_read(self, name: str, *others: Any) -> Iterable[Tensor]:
        return others[:1]

    def for_trial(self, rows: int, *others: Any) -> Sequence[Any]:
        experts = len(others[0])
        return others[0], torch.arange(1, experts + 1, dtype=torch.int32, device="cpu") * rows // experts
