"""The kernels that eager uses. They take all operands, and every other kernel is checked against them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from magi_compiler.kernels.operations import EPILOGUES, Convolution, Gemm
from magi_compiler.kernels.registry import REFERENCE, ConvolutionKernel, GemmKernel, IntoFunction, register


@register
class AtenGemm(GemmKernel):
    name = REFERENCE

    def takes(self, gemm: Gemm) -> bool:
        return True

    def bind(self, gemm: Gemm) -> Callable[..., Tensor]:
        epilogue = EPILOGUES[gemm.epilogue]
        return lambda x, weight, bias: epilogue(F.linear(x, weight, bias))

    def bind_into(self, gemm: Gemm) -> IntoFunction:
        return multiply_into


def multiply_into(bias: Tensor | None, left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


@register
class AtenConvolution(ConvolutionKernel):
    name = REFERENCE

    def takes(self, convolution: Convolution) -> bool:
        return True

    def bind(self, convolution: Convolution) -> Callable[..., Tensor]:
        return torch.convolution
