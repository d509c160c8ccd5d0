"""The call site of linear layers that leave out some rows, such as those of padded tokens."""

from collections.abc import Sequence
from typing import Any

import torch

from magi_compiler.kernels.operations import Gemm
from magi_compiler.kernels.sites.base import Function
from magi_compiler.kernels.sites.linear import SiblingLinearSite, describe_extras, offered_for_all, with_probed_extras


class MaskedLinearSite(SiblingLinearSite):
    """`epilogue(x @ weight.T + bias) * gate + residual` for some weights, with zeros for the sums of the dead rows.

    Only a single layer may have a gate or a residual.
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
