"""The call site of a norm over an image's channels on a GPU, which can also make a causal convolution's input."""

import math
from typing import Any

from torch import Tensor

from magi_compiler.kernels.operations import ChannelNorm, ChannelNormOptions
from magi_compiler.kernels.sites.base import Function, Site, probe_matrix

_MEASURED_PIXELS = 256  # ATen takes ten launches and passes, so it ranks the same at any size


class ChannelNormSite(Site):
    """See `ChannelNorm`. The options are those of `ChannelNormOptions`."""

    schema = "(Tensor x, Tensor? weight, Tensor? bias, Tensor? offset, Tensor? old, str options) -> Tensor[]"
    operation = ChannelNorm

    @staticmethod
    def meta(*arguments: Any) -> list[Tensor]:
        x, *_, old, options = arguments
        layouts = ChannelNormOptions.from_text(options).result_layouts(x.shape, 0 if old is None else old.size(2))
        return [x.new_empty_strided(*each) for each in layouts]

    def function_for(self, *operands: Any) -> Function:
        x, old = operands[0], operands[-1]
        geometry = x.shape if old is None else (x.shape, old.shape, old.stride())
        return self.by_geometry.get(geometry) or self._choose(geometry, *operands)

    def _choose(self, geometry: Any, x: Tensor, weight: Any, bias: Any, offset: Any, old: Any) -> Function:
        options, channels = ChannelNormOptions.from_text(self.options), x.size(-1)
        whole = ChannelNorm.of(options, x, weight, bias, offset, old)
        sides = (1, _MEASURED_PIXELS)
        part = whole._replace(inputs=whole.inputs._replace(shape=(1, options.last_frames + 1, *sides, channels)))
        if old is not None:
            part = part._replace(old_frames=1, old_strides=(0, _MEASURED_PIXELS, 0, _MEASURED_PIXELS, 1))

        def trial_operands() -> list[Tensor | None]:
            image = probe_matrix(math.prod(part.inputs.shape[:-1]), channels, "rows", x).view(part.inputs.shape)
            row = None if offset is None else probe_matrix(1, channels, "rows", offset)
            frame = probe_matrix(channels, _MEASURED_PIXELS, "rows", x).view(1, channels, 1, *sides)
            return [image, weight, bias, row, None if old is None else frame]

        problem = f"norm of {channels} channels, {x.dtype}, {options.activation}"
        return self.tuned_on_part(geometry, problem, whole, part, trial_operands)
