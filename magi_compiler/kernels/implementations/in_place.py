"""Our own GEMM, which reads a live weight where it lies instead of packing a copy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch import generated
from magi_compiler.kernels.operations import Gemm
from magi_compiler.kernels.registry import GemmKernel, IntoFunction, register

_EPILOGUE_NUMBERS = {"none": 0, "relu": 1, "gelu": 2, "gelu_tanh": 3, "silu": 4}  # as the C++ source has them


@register
class InPlaceGemm(GemmKernel):
    name = "in-place"
    source = Path(__file__).with_suffix(".cpp")

    def takes(self, gemm: Gemm) -> bool:
        return (
            self._entry_point(gemm) is not None
            and gemm.x == gemm.weight == gemm.out == "rows"
            and gemm.k * gemm.dtype.itemsize % 4 == 0  # it reads rows in words of four bytes
            and gemm.epilogue in _EPILOGUE_NUMBERS
        )

    def bind(self, gemm: Gemm) -> Callable[..., Tensor]:
        multiply, number, threads = self._entry_point(gemm), _EPILOGUE_NUMBERS[gemm.epilogue], torch.get_num_threads()
        n, k, dtype, strides, empty = gemm.n, gemm.k, gemm.dtype, (gemm.n, 1), generated.empty_strided_cpu

        def function(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            rows = x.size(0)
            out = empty((rows, n), strides, dtype)
            multiply(x if x.is_contiguous() else x.contiguous(), weight, bias, out, rows, n, k, number, threads)
            return out  # type: ignore[no-any-return]

        return function

    def bind_into(self, gemm: Gemm) -> IntoFunction:
        multiply, number, threads = self._entry_point(gemm), _EPILOGUE_NUMBERS[gemm.epilogue], torch.get_num_threads()
        n, k = gemm.n, gemm.k
        return lambda bias, left, right, out: multiply(left, right, bias, out, left.size(0), n, k, number, threads)

    def _entry_point(self, gemm: Gemm) -> Any:
        """The library has a function for each dtype that this CPU has the instructions for."""
        return getattr(self.library, str(gemm.dtype).removeprefix("torch."), None)
