"""The call site of a group norm with its activation, on images whose last dim is the channels."""

import json
from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import GroupNorm
from magi_compiler.kernels.sites.base import Function, PieceSite, class_of, probe_matrix

_MEASURED_ELEMENTS = 2**19  # larger images rank the kernels the same


class GroupNormSite(PieceSite):
    """A group norm and its activation. The options are a JSON list of the group count, epsilon and activation."""

    schema = "(Tensor x, Tensor? weight, Tensor? bias, str options) -> Tensor"
    operation = GroupNorm

    @staticmethod
    def meta(*arguments: Any) -> Tensor:
        return arguments[0].new_empty(arguments[0].shape)  # type: ignore[no-any-return]

    def function_for(self, *operands: Any) -> Function:
        geometry = (operands[0].numel().bit_length(),)
        return self.by_geometry.get(geometry) or self.remember(geometry, self._choose(*operands))  # type: ignore[no-any-return]

    def _choose(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Function:
        norm, channels = GroupNorm(x.dtype, *json.loads(self.options))._replace(device=x.device.type), x.size(-1)
        functions: dict[str, Function] = {
            name: kernel.bind(norm) for name, kernel in registry.offered(norm, self.libraries).items()
        }
        pixels = class_of(max(min(x.numel(), _MEASURED_ELEMENTS) // channels, 2))
        name = self.autotune(
            f"group norm of {channels} channels, {x.dtype}, {self.options}, from {pixels} pixels",
            functions,
            lambda: (probe_matrix(pixels, channels, "rows", x)[None], weight, bias),
        )
        return functions[name]
