"""The call site of a group norm with its activation, on images whose last dim is the channels."""

import json
from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import GroupNorm, NormInputs
from magi_compiler.kernels.sites.base import Function, Site, class_of, probe_matrix

_MEASURED_ELEMENTS = {"cpu": 2**19, "cuda": 2**23}  # larger images rank the kernels the same


class GroupNormSite(Site):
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
        rows = max(min(x.numel(), _MEASURED_ELEMENTS[norm.device]) // channels, 2)
        images = class_of(max(min(len(x), rows // 2), 1)) if x.is_cuda else 1  # few images may leave a GPU idle
        pixels = class_of(rows // images)
        measured = (images, pixels, channels)
        problem = f"group norm of {channels} channels, {x.dtype}, {self.options}, from {images} x {pixels} pixels"

        def trial_operands() -> list[Tensor | None]:
            offsets = None if offset is None else probe_matrix(images, channels, "rows", offset)[: len(offset)]
            return [probe_matrix(images * pixels, channels, "rows", x).view(measured), weight, bias, offsets]

        if not x.is_cuda:
            functions = {name: kernel.bind(norm) for name, kernel in registry.offered(norm, self.libraries).items()}
            return self.remember(geometry, functions[self.autotune(problem, functions, trial_operands)])  # type: ignore[no-any-return]
        inputs = NormInputs.of(x, weight, bias, offset)
        whole, part = (norm._replace(inputs=inputs._replace(shape=each)) for each in (inputs.shape, measured))
        return self.tuned_on_part(geometry, f"{problem}, with {inputs.dtypes[1:]}", whole, part, trial_operands)
