"""The operations that a kernel can serve. Each is a record of what is known of the operands at one call site."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Layout = Literal["rows", "columns", "other"]  # row-major, column-major, or not dense

# What each epilogue means. These may overwrite their argument.
EPILOGUES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": functools.partial(F.silu, inplace=True),
}
EPILOGUE_NUMBERS = {name: number for number, name in enumerate(EPILOGUES)}  # as `Activation` in simd.h has them
MAX_SIBLINGS = 8  # GEMMs of one x at one call site; in_place.cpp has the same limit


class Gemm(NamedTuple):
    """`epilogue(x @ weight.T + bias)` on the CPU, where `x` is m by k and `weight` is n by k.

    A kernel's function is called as `function(x, weight, bias)`, and returns a new row-major matrix. It must take any
    m, including 0, and a bias that is either None or a dense vector.
    """

    dtype: torch.dtype
    n: int
    k: int
    weight: Layout
    epilogue: str = "none"
    x: Layout = "rows"
    out: Layout = "rows"  # of the matrix that a training piece wants the result in
    has_strided_bias: bool = False

    @classmethod
    def of_linear(cls, weight: Tensor, bias: Tensor | None, epilogue: str) -> "Gemm":
        n, k = weight.shape
        is_strided = bias is not None and (bias.stride() != (1,) or bias.is_neg())
        return cls(weight.dtype, n, k, layout_of(weight), epilogue, has_strided_bias=is_strided)

    @property
    def is_plain(self) -> bool:
        """Whether the operands are fit for a kernel that reads memory directly."""
        return not self.has_strided_bias and "other" not in (self.x, self.weight, self.out)


class Convolution(NamedTuple):
    """`torch.convolution` on the CPU, for exactly these sizes and strides.

    A kernel's function is called as `function(x, weight, bias, **options)`, and returns its result in ATen's layout.
    It must take a bias that is None, or a vector with any stride.
    """

    dtype: torch.dtype
    x_shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]
    options: dict[str, Any]  # stride, padding, dilation, transposed, output_padding and groups

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, options: dict[str, Any]) -> "Convolution":
        return cls(x.dtype, x.shape, x.stride(), weight.shape, weight.stride(), options)

    @property
    def is_plain(self) -> bool:
        """Whether neither operand is empty."""
        return all(self.x_shape) and all(self.weight_shape)


def layout_of(matrix: Tensor) -> Layout:
    """Even the stride of a dim of size 1 counts, since oneDNN believes it. A lazily negated view is never dense."""
    (rows, columns), strides = matrix.shape, matrix.stride()
    if matrix.is_neg():
        return "other"
    return "rows" if strides == (columns, 1) else "columns" if strides == (1, rows) else "other"
