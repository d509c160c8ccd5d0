"""The call site of a norm over an image's channels on a GPU, which can also make a causal convolution's input."""

from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import probe
from magi_compiler.kernels.operations import ChannelNorm, ChannelNormOptions, dense_strides
from magi_compiler.kernels.registry import REFERENCE
from magi_compiler.kernels.sites.base import Function, PieceSite

_MEASURED_PIXELS = 256  # ATen takes ten launches and passes, so it ranks the same at any size


class ChannelNormSite(PieceSite):
    """See `ChannelNorm`. The options are those of `ChannelNormOptions`."""

    schema = "(Tensor x, Tensor? weight, Tensor? bias, Tensor? offset, Tensor? old, str options) -> Tensor[]"
    operation = ChannelNorm

    @staticmethod
    def meta(*arguments: Any) -> list[Tensor]:
        x, *_, old, options = arguments
        return ChannelNormOptions.from_text(options).empty_results(x, old)

    def function_for(self, *operands: Any) -> Function:
        shape = operands[0].shape
        return self.by_geometry.get(shape) or self._choose(*operands)

    def _choose(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, offset: Any, old: Any) -> Function:
        options, channels = ChannelNormOptions.from_text(self.options), x.size(-1)
        step = 1 if options.frames_and_pixels(x, old)[1] % 8 else 8
        norm = ChannelNorm(x.dtype, x.dtype if offset is None else offset.dtype, channels, step, options)
        kernels = registry.offered(norm, self.libraries)
        functions = {name: kernel.bind(norm) for name, kernel in kernels.items()}

        def random(*sizes: int) -> Tensor:
            return probe(sizes, dense_strides(sizes, range(len(sizes))), x.dtype, x.device)

        def trial_operands() -> list[Tensor | None]:
            row = None if offset is None else random(1, channels).to(offset.dtype)
            frames = None if old is None else random(1, channels, 1, 1, _MEASURED_PIXELS)
            return [random(1, options.last_frames + 1, 1, _MEASURED_PIXELS, channels), weight, bias, row, frames]

        problem = f"norm of {channels} channels, {x.dtype}, {options.activation}, a multiple of {step} pixels"
        name = self.autotune_on_gpu(problem, kernels, functions, trial_operands)
        return functions[REFERENCE] if name is None else self.remember(x.shape, functions[name])  # type: ignore[no-any-return]
