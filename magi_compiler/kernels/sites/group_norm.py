"""The call site of a group norm with its activation, on images whose last dim is the channels."""

import json
from typing import Any

from torch import Tensor

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import GroupNorm
from magi_compiler.kernels.registry import REFERENCE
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
        geometry = (operands[0].numel().bit_length(),)
        return self.by_geometry.get(geometry) or self._choose(geometry, *operands)

    def _choose(self, geometry: tuple[int], x: Tensor, *vectors: Tensor | None) -> Function:
        dtypes, channels = tuple(None if each is None else each.dtype for each in vectors), x.size(-1)
        groups, epsilon, activation = json.loads(self.options)
        norm = GroupNorm(x.dtype, groups, epsilon, activation, x.device.type, channels, dtypes)
        kernels = registry.offered(norm, self.libraries)
        functions: dict[str, Function] = {name: kernel.bind(norm) for name, kernel in kernels.items()}
        pixels = class_of(max(min(x.numel(), _MEASURED_ELEMENTS[norm.device]) // channels, 2))
        problem = f"group norm of {channels} channels, {x.dtype}, {self.options}, from {pixels} pixels"

        def trial_operands() -> list[Tensor | None]:
            weight, bias, offset = vectors
            row = None if offset is None else probe_matrix(1, channels, "rows", offset)
            return [probe_matrix(pixels, channels, "rows", x)[None], weight, bias, row]

        if not x.is_cuda:
            return self.remember(geometry, functions[self.autotune(problem, functions, trial_operands)])  # type: ignore[no-any-return]
        name = self.autotune_on_gpu(f"{problem}, with {dtypes}", kernels, functions, trial_operands)
        return functions[REFERENCE] if name is None else self.remember(geometry, functions[name])
