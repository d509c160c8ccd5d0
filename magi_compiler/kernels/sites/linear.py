"""The call sites of linear layers whose weights are not frozen. Only the number of rows varies at each."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import Tuner
from magi_compiler.kernels.operations import Gemm
from magi_compiler.kernels.registry import REFERENCE, Libraries
from magi_compiler.kernels.sites.base import Function, Site, class_of, probe_matrix

_DECODING_ROWS = 4  # with fewer, reading the weights takes longer than the arithmetic on any CPU
_MEASURED_ROWS = 4096  # beyond this, every kernel works through x in blocks that are no larger
_MEASURED_OUTPUTS = 2**24  # autotuning a language model's head must not take several outputs' memory


class RowsSite(Site):
    """A site whose first operand is a matrix, and which makes one choice for each class of its row counts."""

    operation: ClassVar[type] = Gemm

    def __init__(self, options: str, libraries: Libraries, tuner: Tuner) -> None:
        super().__init__(options, libraries, tuner)
        self.chosen: list[Function | None] = [None] * 64  # by the bit length of the row count

    def function_for(self, x: Tensor, *others: Any) -> Function:  # type: ignore[override]
        return self.chosen[x.size(0).bit_length()] or self._choose(x, others)

    def _choose(self, x: Tensor, others: Sequence[Any]) -> Function:
        layers, columns, functions = self.candidates(*others)
        most = min(_MEASURED_ROWS, class_of(max(_MEASURED_OUTPUTS // columns, 256)))
        name = REFERENCE
        if rows := min(len(x), most):
            low = class_of(rows)
            span = f"{low} or more" if low == most else f"{low} to {2 * low - 1}"
            name = self.autotune(
                f"{layers}, {x.dtype}, {self.options}, {span} rows",
                functions,
                lambda: (probe_matrix(rows, x.size(1), "rows", x), *self.for_trial(rows, *others)),
                lambda name: self.weights_read(name, *others),
                is_decoding=rows < _DECODING_ROWS,
            )
            self.settle(name, *others)
        self.chosen[len(x).bit_length()] = functions[name]
        return functions[name]

    @abc.abstractmethod
    def candidates(self, *others: Any) -> tuple[str, int, dict[str, Function]]:
        """What autotuning needs for these weights: a description, the output's width, and each kernel's function."""

    @abc.abstractmethod
    def weights_read(self, name: str, *others: Any) -> Iterable[Tensor]:
        """The weights, or copies of them, that the named kernel reads. They are evicted before each timing."""

    def for_trial(self, rows: int, *others: Any) -> Sequence[Any]:
        """The operands other than the input matrix, made for autotuning on this many rows."""
        return others

    def settle(self, winner: str, *others: Any) -> None:
        """Free whatever only the kernels that were not chosen needed."""


class LinearSite(RowsSite):
    """`epilogue(x @ weight.T + bias) * gate + residual`, where the last two are absent or like the result."""

    schema = "(Tensor x, Tensor weight, Tensor? bias, Tensor? gate, Tensor? residual, str epilogue) -> Tensor"

    @staticmethod
    def meta(*arguments: Any) -> Tensor:
        x, weight, *_ = arguments
        return x.new_empty(x.shape[0], weight.shape[0])  # type: ignore[no-any-return]

    def candidates(self, *others: Any) -> tuple[str, int, dict[str, Function]]:
        weight, bias, gate, residual = others
        gemm = Gemm.of_linear(weight, bias, self.options)
        functions = {name: kernel.bind_gated(gemm) for name, kernel in registry.offered(gemm, self.libraries).items()}
        return f"linear {tuple(weight.shape)} by {weight.stride()}{describe_extras(gate, residual)}", gemm.n, functions

    def weights_read(self, name: str, *others: Any) -> Iterable[Tensor]:
        return others[:1]

    def for_trial(self, rows: int, *others: Any) -> Sequence[Any]:
        return with_probed_extras(rows, others)


class SiblingLinearSite(RowsSite):
    """Several linear layers that share an input. The options are their epilogues, separated by spaces."""

    schema = "(Tensor x, Tensor[] weights, Tensor?[] biases, str epilogues) -> Tensor[]"

    @staticmethod
    def meta(*arguments: Any) -> list[Tensor]:
        x, weights, *_ = arguments
        return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]

    def candidates(self, *others: Any) -> tuple[str, int, dict[str, Function]]:
        weights, biases = others
        gemms = list(map(Gemm.of_linear, weights, biases, self.options.split()))
        functions = {name: kernel.bind_siblings(gemms) for name, kernel in offered_for_all(gemms, self.libraries)}
        layers = " and ".join(f"{tuple(weight.shape)} by {weight.stride()}" for weight in weights)
        return f"linear {layers}", sum(gemm.n for gemm in gemms), functions

    def weights_read(self, name: str, *others: Any) -> Iterable[Tensor]:
        return others[0]  # type: ignore[no-any-return]


def describe_extras(gate: Tensor | None, residual: Tensor | None) -> str:
    return ("" if gate is None else " with a gate") + ("" if residual is None else " with a residual")


def with_probed_extras(rows: int, operands: Sequence[Any]) -> list[Any]:
    """The operands with random matrices of this many rows in place of the last two, the gate and the residual."""
    extras = [each if each is None else probe_matrix(rows, each.size(1), "rows", each) for each in operands[-2:]]
    return [*operands[:-2], *extras]


def offered_for_all(gemms: Sequence[Gemm], libraries: Libraries) -> list[tuple[str, Any]]:
    first, *rest = (registry.offered(gemm, libraries) for gemm in gemms)
    return [(name, kernel) for name, kernel in first.items() if all(name in each for each in rest)]
