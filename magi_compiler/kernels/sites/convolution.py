"""The call site of a convolution that the pass `convolution_kernels` leaves to Inductor, such as a grouped one."""

import functools
from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.autotune import probe
from magi_compiler.kernels.operations import Convolution
from magi_compiler.kernels.sites.base import Function, Site


class ConvolutionSite(Site):
    """Replaces Inductor's call of `torch.convolution`, which gets channels-last operands where that pays."""

    operation = Convolution

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:  # type: ignore[override]
        geometry = (x.shape, x.stride(), weight.shape, weight.stride(), *options.values())
        function = self.by_geometry.get(geometry) or self.remember(geometry, self._choose(x, weight, bias, options))
        return function(x, weight, bias, **options)

    def _choose(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]) -> Function:
        convolution = Convolution.of(x, weight, options)
        kernels = registry.offered(convolution, self.libraries)
        functions: dict[str, Function] = {name: kernel.bind(convolution) for name, kernel in kernels.items()}
        name = self.autotune(
            f"convolution {tuple(weight.shape)} {options}, {x.dtype}, under 2^{x.numel().bit_length()} inputs",
            {name: functools.partial(function, **options) for name, function in functions.items()},
            lambda: (probe(x.shape, x.stride(), x.dtype), weight, bias),
            lambda name: [weight],
        )
        return functions[name]
