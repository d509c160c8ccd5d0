"""The kernels of a group norm with its activation, on images whose last dim is the channels."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor
from torch.nn import functional as F

from magi_compiler.kernels.native import NativeFunction, dtype_name
from magi_compiler.kernels.operations import EPILOGUE_NUMBERS, EPILOGUES, GroupNorm
from magi_compiler.kernels.registry import REFERENCE, Kernel, register


@register
class AtenGroupNorm(Kernel[GroupNorm]):
    name = REFERENCE
    operation = GroupNorm

    def takes(self, norm: GroupNorm) -> bool:
        return True

    def bind(self, norm: GroupNorm) -> Callable[..., Tensor]:
        def function(x: Tensor, weight: Tensor | None, bias: Tensor | None, offset: Tensor | None) -> Tensor:
            if offset is not None:
                x = (x + offset.view(offset.size(0), *[1] * (x.dim() - 2), offset.size(1))).to(x.dtype)
            # ATen's kernel for channels-last loses the variance of values that lie far from zero.
            image = F.group_norm(x.movedim(-1, 1).contiguous(), norm.groups, weight, bias, norm.epsilon)
            return x.new_empty(x.shape).copy_(EPILOGUES[norm.activation](image).movedim(1, -1))

        return function


@register
class TwoPassGroupNorm(Kernel[GroupNorm]):
    name = "two-pass"
    operation = GroupNorm
    source = Path(__file__).with_suffix(".cpp")

    def takes(self, norm: GroupNorm) -> bool:
        return self.library.address(dtype_name(norm.dtype)) is not None

    def bind(self, norm: GroupNorm) -> Callable[..., Tensor]:
        parameters = [norm.groups, float(norm.epsilon), EPILOGUE_NUMBERS[norm.activation]]
        entry, reference = dtype_name(norm.dtype), AtenGroupNorm(None).bind(norm)
        return NativeFunction(self.library, entry, parameters, lambda x, *_: x.new_empty(x.shape), reference)
