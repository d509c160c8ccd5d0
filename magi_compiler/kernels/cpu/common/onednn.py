"""The kernels of oneDNN, which comes with torch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from magi_compiler._torch import onednn
from magi_compiler.kernels.operations import EPILOGUES, Convolution, Gemm
from magi_compiler.kernels.registry import ConvolutionKernel, GemmKernel, register


@register
class OneDnnGemm(GemmKernel):
    name = "oneDNN"
    pack = staticmethod(onednn.pack_linear_weight)

    def takes(self, gemm: Gemm) -> bool:
        return onednn.supports(gemm.dtype)

    def bind(self, gemm: Gemm) -> Callable[..., Tensor]:
        linear = onednn.linear_op()
        if gemm.epilogue not in onednn.POST_OPS:
            epilogue = EPILOGUES[gemm.epilogue]
            return lambda x, weight, bias: epilogue(linear(x, weight, bias, "none", [], ""))
        post_op, algorithm = onednn.POST_OPS[gemm.epilogue]
        return lambda x, weight, bias: linear(x, weight, bias, post_op, [], algorithm)


@register
class OneDnnConvolution(ConvolutionKernel):
    name = "oneDNN"

    def takes(self, convolution: Convolution) -> bool:
        return _is_channels_last(convolution) and _is_usual(convolution) and onednn.supports(convolution.dtype)

    def bind(self, convolution: Convolution) -> Callable[..., Tensor]:
        convolve = onednn.convolution_op()
        geometry = [convolution.options[name] for name in ("padding", "stride", "dilation", "groups")]

        def function(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
            dense = None if bias is None else bias.contiguous()  # oneDNN ignores a bias's stride
            return convolve(x, weight, dense, *geometry, "none", [], "")

        return function


def _is_channels_last(convolution: Convolution) -> bool:
    """Whether the input is unambiguously channels-last. Only then does ATen return that layout, as oneDNN does."""
    if len(convolution.x_shape) != 4:
        return False
    _, channels, height, width = convolution.x_shape
    strides = (height * width * channels, 1, width * channels, channels)
    return channels > 1 and height * width > 1 and convolution.x_strides == strides


def _is_usual(convolution: Convolution) -> bool:
    """Whether the weight is dense, its window fits in the input, and no window lies in the padding alone.

    Outside these bounds some of oneDNN's kernels read out of bounds and crash the process, as for a padded and
    dilated 1 x 1 window.
    """
    _, inputs, height, width = convolution.weight_shape
    each_filter = inputs * height * width  # oneDNN uses even the stride of a dim of size 1
    dense_strides = ((each_filter, height * width, width, 1), (each_filter, 1, width * inputs, inputs))
    options = convolution.options
    steps = (options["padding"], options["dilation"], options["stride"])
    if options["transposed"] or convolution.weight_strides not in dense_strides or any(len(s) != 2 for s in steps):
        return False
    for size, taps, padding, dilation, _ in zip(convolution.x_shape[2:], (height, width), *steps, strict=True):
        window = dilation * (taps - 1) + 1
        if not (padding < window <= size and (taps > 1 or dilation == 1)):
            return False
    return True
