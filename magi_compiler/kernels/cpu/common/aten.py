"""The kernels that eager uses. They take all operands, and every other kernel is checked against them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from magi_compiler.kernels.operations import EPILOGUES, ConvolutionOptions, FusedConvolution, Gemm
from magi_compiler.kernels.registry import REFERENCE, FusedConvolutionKernel, GemmKernel, IntoFunction, register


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
class AtenFusedConvolution(FusedConvolutionKernel):
    name = REFERENCE

    def takes(self, convolution: FusedConvolution) -> bool:
        return True

    def bind(self, convolution: FusedConvolution) -> Callable[..., Tensor]:
        if convolution.options.margins:
            return bind_after_margins(self, convolution)
        if convolution.options.is_transposed:
            return functools.partial(_convolve_transposed, convolution)
        geometry, rank = convolution.geometry, len(convolution.x_shape)
        first, last = (0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)

        def on_gpu(x: Tensor, weight: Tensor, *absent: None) -> Tensor:
            return torch.convolution(x.permute(*first), weight, None, *geometry).permute(*last).contiguous()

        def function(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Tensor | None) -> Tensor:
            if convolution._replace(x_shape=x.shape).is_usual:
                image = torch.convolution(x.movedim(-1, 1), weight, bias, *geometry)
            else:
                image = convolve_padded(x.movedim(-1, 1), weight, bias, convolution.options)
            return finish_convolution(image, convolution.options, *others)

        return on_gpu if convolution.device == "cuda" else function


def _convolve_transposed(
    convolution: FusedConvolution, x: Tensor, weight: Tensor, bias: Tensor | None, *others: Tensor | None
) -> Tensor:
    image, weight = x.movedim(-1, 1), weight.transpose(0, 1) if convolution.groups == 1 else weight
    if not convolution._replace(x_shape=x.shape).is_usual:
        image, weight = _channels_first(image), _channels_first(weight)
    result = torch.convolution(image, weight, bias, *convolution.geometry)
    return finish_convolution(result, convolution.options, *others)


def _channels_first(tensor: Tensor) -> Tensor:
    """The tensor with contiguous strides, even in dims of size 1."""
    return tensor.contiguous().flatten().view(tensor.shape)


def bind_after_margins(kernel: FusedConvolutionKernel, convolution: FusedConvolution) -> Callable[..., Tensor]:
    """Bind a library's kernel, which pads both ends alike, so that it gets a copy of x with the margins written out."""
    options = convolution.options
    function = kernel.bind(
        convolution._replace(x_shape=options.with_margins(convolution.x_shape), options=options._replace(margins=()))
    )
    widths = [0, 0, *(width for pair in reversed(options.margins) for width in pair)]
    return lambda x, *others: function(F.pad(x, widths), *others)


def convolve_padded(image: Tensor, weight: Tensor, bias: Tensor | None, options: ConvolutionOptions) -> Tensor:
    """Convolve a channels-first, explicitly padded copy of the image, for cases where `is_usual` is false."""
    padded = F.pad(image, [width for width in reversed(options.padding) for _ in range(2)])
    padded, weight = _channels_first(padded), _channels_first(weight)
    dilation = [gap if taps > 1 else 1 for gap, taps in zip(options.dilation, weight.shape[2:], strict=True)]
    none, groups = [0] * len(dilation), image.size(1) // weight.size(1)
    return torch.convolution(padded, weight, bias, options.stride, none, dilation, False, none, groups)


def finish_convolution(image: Tensor, options: ConvolutionOptions, *others: Tensor | None) -> Tensor:
    """Apply the epilogue to `image` (channels in dim 1), possibly in place. The result has its channels last."""
    mean, variance, scale, shift, residual = others
    if mean is not None:
        image = F.batch_norm(image, mean, variance, scale, shift, eps=options.epsilon)
    result = image.movedim(1, -1).contiguous()
    result = EPILOGUES[options.activation](result if residual is None else result.add_(residual))
    return result.view(-1).view(result.shape)  # with the usual strides even in dims of size 1
