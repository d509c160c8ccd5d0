"""The call site of a group norm with its activation, on images whose last dim is the channels."""

import json
from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import GroupNorm, NormInputs
from magi_compiler.kernels.sites.base import Function, PieceSite, class_of, probe_matrix

_MEASURED_ELEMENTS = {"cpu": 2**19, "cuda": 2**23}  # larger images rank the kernels the same


class GroupNormSite(PieceSite):
    """A group norm and its activation. The options are a JSON list of the group count, epsilon and activation."""

    schema = "(Tensor x, Tensor? weight, Tensor? bias, Tensor? offset, str options) -> Tensor"
    operation = GroupNorm

    @staticmethod
    def meta(*arguments: Any) -> Tensor:
        return arguments[0].new_empty(arguments[0].shape)  # type: ignore[no-any-return]

    def function_for(self, *operands: Any) -> Function:
        x = operands[0]
        geometry = x.shape if x.is_cuda else (x.numel().bit_length(),)
        return self.by_geometry.get(geometry) or self._choose(geometry, *operands)

    def _choose(self, geometry: Any, x: Tensor, weight: Any, bias: Any, offset: Tensor | None) -> Function:
        norm, channels = GroupNorm(x.dtype, *json.loads(self.options))._replace(device=x.device.type), x.size(-1)
        pixels = class_of(max(min(x.numel(), _MEASURED_ELEMENTS[norm.device]) // channels, 2))
        problem = f"group norm of {channels} channels, {x.dtype}, {self.options}, from {pixels} pixels"

        def trial_operands() -> list[Tensor | None]:
            row = None if offset is None else probe_matrix(1, channels, "rows", offset)
            return [probe_matrix(pixels, channels, "rows", x)[None], weight, bias, row]

        if not x.is_cuda:
            functions = {name: kernel.bind(norm) for name, kernel in registry.offered(norm, self.libraries).items()}
            return self.remember(geometry, functions[self.autotune(problem, functions, trial_operands)])  # type: ignore[no-any-return]
        inputs = NormInputs.of(x, weight, bias, offset)
        whole, part = (norm._replace(inputs=each) for each in (inputs, inputs._replace(shape=(1, pixels, channels))))
        return self.tuned_on_part(geometry, f"{problem}, with {inputs.dtypes[1:]}", whole, part, trial_operands)
