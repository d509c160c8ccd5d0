"""The call sites of linear layers on a GPU."""

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import Projections
from magi_compiler.kernels.registry import REFERENCE
from magi_compiler.kernels.sites.base import Function, Site, probe_matrix
from magi_compiler.kernels.sites.linear import describe_extras, with_probed_extras

_MEASURED_ROWS = 4096  # more rank the kernels the same
_OPERANDS = "(Tensor x, Tensor? norm, Tensor[] weights, Tensor?[] biases, Tensor? gate, Tensor? residual, str options)"


def options_for(epilogues: Sequence[str], is_product: bool, epsilon: float | None) -> str:
    """A site's options string, with the fields of `Projections` that the operands do not show."""
    return json.dumps([epilogues, is_product, epsilon])


class ProjectionSite(Site):
    """`Projections` with a single result. It makes one choice for each power of two that the rows round up to."""

    schema = f"{_OPERANDS} -> Tensor"
    operation = Projections

    @staticmethod
    def meta(*arguments: Any) -> Any:
        return SiblingProjectionsSite.meta(*arguments)[0]

    def function_for(self, x: Tensor, *others: Any) -> Function:  # type: ignore[override]
        exponent = max(x.size(0) - 1, 0).bit_length()
        return self.by_geometry.get((exponent,)) or self._choose(exponent, x, others)

    def _choose(self, exponent: int, x: Tensor, others: Sequence[Any]) -> Function:
        # The tensor cores' smallest tile serves all these row counts alike.
        rows = min(2**exponent, _MEASURED_ROWS) if exponent not in (1, 2, 3) else 16
        operation = self._operation(rows, x, *others)
        kernels = registry.offered(operation, self.libraries)
        functions: dict[str, Function] = {name: kernel.bind(operation) for name, kernel in kernels.items()}
        biases = " with biases" if any(operation.has_biases) else ""
        name = self.autotune_on_gpu(
            f"linear from {operation.k} to {operation.widths}{biases}{describe_extras(*others[-2:])}, {x.dtype}, "
            f"{self.options}, {rows} rows",
            kernels,
            functions,
            lambda: (probe_matrix(rows, operation.k, "rows", x), *with_probed_extras(rows, others)),
        )
        return functions[REFERENCE] if name is None else self.remember((exponent,), functions[name])  # type: ignore[no-any-return]

    def _operation(self, rows: int, x: Tensor, *others: Any) -> Projections:
        (norm, weights, biases, gate, residual), (epilogues, is_product, epsilon) = others, json.loads(self.options)
        fixed = [each for each in (norm, *weights, *biases) if each is not None]
        return Projections(
            x.dtype,
            rows,
            x.size(1),
            tuple(map(len, weights)),
            tuple(epilogues),
            tuple(each is not None for each in biases),
            is_product,
            has_gate=gate is not None,
            has_residual=residual is not None,
            epsilon=epsilon,
            is_plain=all(each.is_contiguous() and not each.is_neg() for each in fixed),
        )


class SiblingProjectionsSite(ProjectionSite):
    """`Projections` with a result for each layer."""

    schema = f"{_OPERANDS} -> Tensor[]"

    @staticmethod
    def meta(*arguments: Any) -> Any:
        x, _, weights, *_ = arguments
        return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]
