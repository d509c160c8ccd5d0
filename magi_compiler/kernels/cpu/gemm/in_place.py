"""Our own GEMM, which reads the weights' own memory on each call instead of keeping a packed copy."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from magi_compiler.kernels.cpu.common.aten import AtenGemm
from magi_compiler.kernels.native import NativeFunction, dtype_name, empty_matrix
from magi_compiler.kernels.operations import EPILOGUE_NUMBERS, Gemm
from magi_compiler.kernels.registry import GemmKernel, IntoFunction, register

_REFERENCE = AtenGemm(None)


class Product(NamedTuple):
    """The positions of one product's tensors among the operands, or -1 if absent. See `Parameters` in problem.h."""

    weight: int
    bias: int
    gate: int = -1
    residual: int = -1
    out: int = -1
    out_column: int = 0
    activation: int = 0


def parameters_of(products: Sequence[Product], x: int = 0, are_weights_transposed: bool = False) -> list[int]:
    return [x, are_weights_transposed, len(products), *itertools.chain(*products)]


def _siblings(gemms: Sequence[Gemm], out: int) -> list[Product]:
    """The products of operands that begin with x, the weights and the biases, and have the results from `out` on."""
    return [
        Product(1 + i, 1 + len(gemms) + i, out=out + i, activation=EPILOGUE_NUMBERS[gemm.epilogue])
        for i, gemm in enumerate(gemms)
    ]


def _outputs_for(gemms: Sequence[Gemm]) -> Callable[..., list[Tensor]]:
    return lambda x, *_: [empty_matrix(x, each.n) for each in gemms]


@register
class InPlaceGemm(GemmKernel):
    name = "in-place"
    source = Path(__file__).with_suffix(".cpp")

    def takes(self, gemm: Gemm) -> bool:
        return self.library.address(dtype_name(gemm.dtype)) is not None and gemm.out == "rows"

    def bind(self, gemm: Gemm) -> Callable[..., Tensor]:
        product = Product(1, 2, out=3, activation=EPILOGUE_NUMBERS[gemm.epilogue])
        return self._function(gemm, [product], lambda x, *_: empty_matrix(x, gemm.n), _REFERENCE.bind(gemm))

    def bind_gated(self, gemm: Gemm) -> Callable[..., Tensor]:
        product = Product(1, 2, 3, 4, out=5, activation=EPILOGUE_NUMBERS[gemm.epilogue])
        return self._function(gemm, [product], lambda x, *_: empty_matrix(x, gemm.n), _REFERENCE.bind_gated(gemm))

    def bind_siblings(self, gemms: Sequence[Gemm]) -> Callable[..., list[Tensor]]:
        products = _siblings(gemms, out=1 + 2 * len(gemms))
        return self._function(gemms[0], products, _outputs_for(gemms), _REFERENCE.bind_siblings(gemms))

    def bind_masked(self, gemms: Sequence[Gemm]) -> Callable[..., list[Tensor]]:
        dead = 1 + 2 * len(gemms)
        products = [each._replace(gate=dead + 1, residual=dead + 2) for each in _siblings(gemms, out=dead + 3)]
        entry, parameters = f"masked {dtype_name(gemms[0].dtype)}", [dead, *parameters_of(products)]
        return NativeFunction(self.library, entry, parameters, _outputs_for(gemms), _REFERENCE.bind_masked(gemms))

    def bind_grouped(self, gemm: Gemm) -> Callable[..., Tensor]:
        parameters = parameters_of([Product(weight=1, bias=-1, out=3)], are_weights_transposed=True)
        entry, reference = f"grouped {dtype_name(gemm.dtype)}", _REFERENCE.bind_grouped(gemm)
        return NativeFunction(self.library, entry, parameters, lambda x, *_: empty_matrix(x, gemm.n), reference)

    def bind_side_by_side(self, gemms: Sequence[Gemm], has_biases: bool) -> Callable[..., Tensor]:
        count, columns = len(gemms), [0, *itertools.accumulate(gemm.n for gemm in gemms)]
        out, activation = 1 + count * (1 + has_biases), EPILOGUE_NUMBERS[gemms[0].epilogue]
        products = [
            Product(1 + i, 1 + count + i if has_biases else -1, out=out, out_column=columns[i], activation=activation)
            for i in range(count)
        ]
        reference = _REFERENCE.bind_side_by_side(gemms, has_biases)
        return self._function(gemms[0], products, lambda x, *_: empty_matrix(x, columns[-1]), reference)

    def bind_into(self, gemm: Gemm) -> IntoFunction:
        """The function of (bias, left, right, out) that fills `out`. `left` is x, and `right` the transposed weight."""
        parameters = parameters_of([Product(weight=2, bias=0, out=3)], x=1, are_weights_transposed=True)
        return NativeFunction(self.library, dtype_name(gemm.dtype), parameters, None, _REFERENCE.bind_into(gemm))

    def _function(
        self, gemm: Gemm, products: Sequence[Product], outputs: Callable[..., Any], reference: Callable[..., Any]
    ) -> NativeFunction:
        return NativeFunction(self.library, dtype_name(gemm.dtype), parameters_of(products), outputs, reference)
