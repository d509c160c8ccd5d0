"""Our group norm for a GPU, whose source is in `jit/group_norm.py`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch.cuda_launch import ALIGNMENT, ALLOCATES, wrapper_names
from magi_compiler.kernels.cpu.norm.group_norm import AtenGroupNorm
from magi_compiler.kernels.cuda.cubins import Build, Launcher, TritonKernel, pointer
from magi_compiler.kernels.operations import GroupNorm, NormInputs, dense_strides
from magi_compiler.kernels.registry import register

_TILE = {"BLOCK_P": 32, "BLOCK_C": 64}  # pixels and channels. Each thread has two loads of 16 bytes in flight
_PROGRAMS, _REGISTERS = 6, 80  # of `measure`, for a multiprocessor and for a thread. So all its programs run at once
_MOST_PIXELS = 2**30  # in an image. They are counted in 32 bits


@register
class TritonGroupNorm(TritonKernel[GroupNorm]):
    name, operation = "Triton", GroupNorm

    def takes(self, norm: GroupNorm) -> bool:
        return norm.inputs is not None and norm.inputs.is_plain and math.prod(norm.inputs.shape[1:-1]) < _MOST_PIXELS

    def bind(self, norm: GroupNorm) -> Callable[..., Tensor]:
        assert norm.inputs is not None
        measure, settle, normalise = self._launchers(norm.inputs, norm.activation)
        shape, reference, allocate = norm.inputs.shape, AtenGroupNorm(None).bind(norm), wrapper_names()[ALLOCATES]
        images, pixels, channels = shape[0], math.prod(shape[1:-1]), shape[-1]
        tiles, blocks = -(-pixels // _TILE["BLOCK_P"]), images * -(-channels // _TILE["BLOCK_C"])
        programs = _PROGRAMS * self.library.properties.multi_processor_count
        span = min(-(-tiles * blocks // programs), tiles) * _TILE["BLOCK_P"]
        ranges, strides = -(-pixels // span), tuple(dense_strides(shape, range(len(shape))))
        sizes = (pixels, channels, ranges, span)
        of_groups = (norm.inputs.offset_stride, *sizes, channels // norm.groups, norm.epsilon)

        def function(x: Tensor, weight: Tensor | None, bias: Tensor | None, offset: Tensor | None) -> Tensor:
            if x.data_ptr() % ALIGNMENT:
                return reference(x, weight, bias, offset)
            moments = allocate((images * ranges * 2 * channels,), (1,), torch.float32)
            factors, out = allocate((images * 2 * channels,), (1,), torch.float32), allocate(shape, strides, norm.dtype)
            measure(blocks * ranges, 1, 1, x, moments, *sizes)
            settle(images * norm.groups, 1, 1, moments, factors, *_present(weight, offset), *of_groups)
            normalise(blocks * tiles, 1, 1, x, factors, *_present(bias), out, pixels, channels)
            return out  # type: ignore[no-any-return]

        return function

    def _launchers(self, inputs: NormInputs, activation: str) -> list[Launcher]:
        image, floats = pointer(inputs.dtypes[0]), pointer(torch.float32)
        weight, bias, offset = (dtype and pointer(dtype, is_aligned=False) for dtype in inputs.dtypes[1:])
        sides = {"pixels": "i32", "channels": "i32" if inputs.shape[-1] % 8 else "i32:8"}
        sizes = {**sides, "ranges": "i32", "span": "i32"}
        vectors = {"weight": weight, "offset": offset, "offset_stride": "i32"}
        settled = {"moments": floats, "factors": floats, **vectors, **sizes, "width": "i32", "epsilon": "fp32"}
        normalised = {"x": image, "factors": floats, "bias": bias, "out": image, **sides}
        return [
            self._launcher("measure", {"x": image, "moments": floats, **sizes}, _TILE),
            self._launcher("settle", settled, {"BLOCK": 1024}),
            self._launcher("normalise", normalised, {"ACTIVATION": activation, **_TILE}),
        ]

    def _launcher(self, name: str, types: dict[str, Any], constants: dict[str, Any]) -> Launcher:
        """A launcher of the function with this name. A parameter whose type is None stands for an absent tensor."""
        absent = {parameter: None for parameter, kind in types.items() if kind is None}
        present = {parameter: kind for parameter, kind in types.items() if kind is not None}
        return self.launcher(Build(f"group_norm.{name}", present, {**absent, **constants}, registers=_REGISTERS))


def _present(*vectors: Tensor | None) -> list[Tensor]:
    return [each for each in vectors if each is not None]
