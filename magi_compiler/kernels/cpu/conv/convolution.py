"""Our own convolutions, which read weights of any layout on each call and apply the epilogue before storing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from magi_compiler._torch import onednn
from magi_compiler.kernels.cpu.common.aten import AtenFusedConvolution, bind_after_margins, finish_convolution
from magi_compiler.kernels.native import NativeFunction
from magi_compiler.kernels.operations import EPILOGUE_NUMBERS, FusedConvolution
from magi_compiler.kernels.registry import FusedConvolutionKernel, register

# With fewer input channels, Winograd's transforms cost more than they save, and its error nears four times eager's.
_WINOGRAD_CHANNELS = 32


class _OurConvolution(FusedConvolutionKernel):
    source = Path(__file__).with_suffix(".cpp")
    entry: ClassVar[str]

    def takes(self, convolution: FusedConvolution) -> bool:
        return convolution.dtype in (torch.float32, torch.bfloat16)

    def bind(self, convolution: FusedConvolution) -> Callable[..., Tensor]:
        def result(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
            return x.new_empty(convolution.options.result_shape(x.shape, weight.shape))

        reference = AtenFusedConvolution(None).bind(convolution)
        return NativeFunction(self.library, self.entry, _parameters(convolution), result, reference)


@register
class DirectConvolution(_OurConvolution):
    name = entry = "direct"


@register
class WinogradConvolution(_OurConvolution):
    name, entry = "Winograd", "winograd"

    def takes(self, convolution: FusedConvolution) -> bool:
        """Whether the window is 3 x 3 and eager uses oneDNN. Only then is the error known to stay near eager's."""
        options, (_, channels, *window) = convolution.options, convolution.weight_shape
        return (
            super().takes(convolution)
            and options.allows_winograd
            and not options.is_transposed
            and convolution.groups == 1
            and (*window[-2:], *options.stride[-2:], *options.dilation[-2:]) == (3, 3, 1, 1, 1, 1)
            and channels >= _WINOGRAD_CHANNELS
            and onednn.supports(torch.float32)
        )


@register
class OneDnnFusedConvolution(_OurConvolution):
    """Torch's convolution, whose oneDNN kernels can use a CPU's matrix units, followed by our epilogue in one pass."""

    name, entry = "oneDNN", "epilogue"

    def takes(self, convolution: FusedConvolution) -> bool:
        is_usual = convolution.is_usual and not convolution.options.is_transposed
        return super().takes(convolution) and is_usual and onednn.supports(convolution.dtype)

    def bind(self, convolution: FusedConvolution) -> Callable[..., Tensor]:
        if convolution.options.margins:
            return bind_after_margins(self, convolution)
        options, geometry = convolution.options, convolution.geometry

        def finish_slowly(sums: Tensor, weight: Tensor, bias: None, *others: Any) -> Tensor:
            return finish_convolution(sums.movedim(-1, 1), options, *others)

        finish = NativeFunction(
            self.library, self.entry, _parameters(convolution), lambda sums, *_: sums, finish_slowly
        )

        def function(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Tensor | None) -> Tensor:
            image = x.contiguous().movedim(-1, 1)
            sums = torch.convolution(image, weight, bias, *geometry).movedim(1, -1).contiguous()
            is_finished = options.activation == "none" and all(each is None for each in others)
            return sums if is_finished else finish(sums, weight, None, *others)

        return function


def _parameters(convolution: FusedConvolution) -> list[int | float]:
    """The native kernel's parameters, in the order of convolution_problem.h, padded to three spatial dims."""
    options = convolution.options
    absent = 3 - len(options.stride)
    # The kernels need only the zeros before each dim. The result's size tells how many follow it.
    before = [width + (options.margins[dim][0] if options.margins else 0) for dim, width in enumerate(options.padding)]
    return [
        convolution.dtype is torch.bfloat16,
        options.has_wide_statistics,
        EPILOGUE_NUMBERS[options.activation],
        float(options.epsilon),
        options.is_transposed,
        *(*[1] * absent, *options.stride),
        *(*[0] * absent, *before),
        *(*[1] * absent, *options.dilation),
    ]
