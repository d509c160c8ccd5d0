"""The call site of a convolution with its epilogue, on images whose last dim is the channels."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import probe
from magi_compiler.kernels.operations import ConvolutionOptions, FusedConvolution
from magi_compiler.kernels.registry import REFERENCE
from magi_compiler.kernels.sites.base import Function, Site, class_of

# A large input is autotuned on a part that has at least this many multiplications and this many output pixels.
_MEASURED_PRODUCTS, _MEASURED_PIXELS = 2**27, 768
_SHORTEST_SIDE = 8  # of that part's output, so that its borders do not weigh too much


class FusedConvolutionSite(Site):
    """`activation(batch_norm(convolution(x, weight, bias), mean, variance, scale, shift) + residual)`."""

    schema = (
        "(Tensor x, Tensor weight, Tensor? bias, Tensor? mean, Tensor? variance, Tensor? scale, Tensor? shift, "
        "Tensor? residual, str options) -> Tensor"
    )
    operation = FusedConvolution

    @staticmethod
    def meta(*arguments: Any) -> Tensor:
        x, weight, *_, options = arguments
        return x.new_empty(ConvolutionOptions.from_text(options).result_shape(x.shape, weight.shape))  # type: ignore[no-any-return]

    def function_for(self, *operands: Any) -> Function:
        shape = operands[0].shape
        return self.by_geometry.get(shape) or self.remember(shape, self._choose(*operands))  # type: ignore[no-any-return]

    def _choose(self, x: Tensor, weight: Tensor, *others: Tensor | None) -> Function:
        options = ConvolutionOptions.from_text(self.options)
        whole = FusedConvolution(x.dtype, tuple(x.shape), tuple(weight.shape), weight.stride(), options, x.device.type)
        kernels = registry.offered(whole, self.libraries)
        if len(kernels) == 1:
            return kernels[REFERENCE].bind(whole)  # type: ignore[no-any-return]
        part = whole._replace(x_shape=_measured_shape(whole))
        extras = "" if others[1] is None else " with a batch norm"
        extras += "" if others[-1] is None else " with a residual"
        name = self.autotune(
            f"convolution {whole.weight_shape} by {whole.weight_strides}{extras}, {x.dtype}, {self.options}, "
            f"from {' x '.join(str(class_of(size)) for size in part.x_shape[:-1])} pixels",
            {name: kernel.bind(part) for name, kernel in kernels.items() if kernel.takes(part)},
            lambda: _trial_operands(part, weight, others),
            lambda name: [weight],
        )
        return kernels[name].bind(whole)  # type: ignore[no-any-return]


def _measured_shape(convolution: FusedConvolution) -> tuple[int, ...]:
    """The shape of x to autotune on, reduced first to fewer images and then to shorter sides."""
    sizes, outputs = list(convolution.x_shape), list(convolution.result_shape[:-1])
    strides = convolution.options.stride
    if convolution.options.is_transposed:  # each of its phases is a convolution with a stride of 1
        outputs[1:] = [math.ceil(side / stride) for side, stride in zip(outputs[1:], strides, strict=True)]
        strides = (1,) * len(strides)
    wanted = max(_MEASURED_PIXELS, _MEASURED_PRODUCTS // math.prod(convolution.weight_shape))
    for dim, stride in enumerate((1, *strides)):
        enough = max(math.ceil(wanted * outputs[dim] / math.prod(outputs)), _SHORTEST_SIDE if dim else 1)
        dropped = max(0, min(outputs[dim] - enough, (sizes[dim] - 1) // stride))
        sizes[dim] -= dropped * stride
        outputs[dim] -= dropped
    return tuple(sizes)


def _trial_operands(part: FusedConvolution, weight: Tensor, others: Sequence[Tensor | None]) -> list[Tensor | None]:
    def image(shape: tuple[int, ...]) -> Tensor:
        return probe((math.prod(shape),), (1,), part.dtype).view(shape)

    *vectors, residual = others
    return [image(part.x_shape), weight, *vectors, None if residual is None else image(part.result_shape)]
