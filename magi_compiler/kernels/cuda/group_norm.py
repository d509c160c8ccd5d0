"""Our group norm for a GPU, whose source is in `jit/group_norm.py`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from magi_compiler._torch.cuda_launch import ALIGNMENT
from magi_compiler.kernels.cpu.norm.group_norm import AtenGroupNorm
from magi_compiler.kernels.cuda.cubins import Build, Launcher, TritonKernel, pointer
from magi_compiler.kernels.operations import GroupNorm
from magi_compiler.kernels.registry import register

_TILE = {"BLOCK_P": 32, "BLOCK_C": 64}  # pixels and channels. Each thread has two loads of 16 bytes in flight
_PROGRAMS, _REGISTERS = 6, 80  # of `measure`, for a multiprocessor and for a thread. So all its programs run at once
_MOST_PIXELS = 2**30  # in an image. They are counted in 32 bits


@register
class TritonGroupNorm(TritonKernel[GroupNorm]):
    name, operation = "Triton", GroupNorm

    def takes(self, norm: GroupNorm) -> bool:
        return norm.dtype in (torch.float32, torch.bfloat16, torch.float16)

    def bind(self, norm: GroupNorm) -> Callable[..., Tensor]:
        (measure, settle, normalise), reference = self._launchers(norm), AtenGroupNorm(None).bind(norm)
        channels, (tile_pixels, tile_channels) = norm.channels, _TILE.values()
        blocks, programs = -(-channels // tile_channels), _PROGRAMS * self.library.properties.multi_processor_count

        def function(x: Tensor, weight: Tensor | None, bias: Tensor | None, offset: Tensor | None) -> Tensor:
            images = x.size(0)
            pixels = x.numel() // max(images * channels, 1)
            if not (0 < pixels < _MOST_PIXELS and x.is_contiguous()) or x.data_ptr() % ALIGNMENT:
                return reference(x, weight, bias, offset)
            tiles = -(-pixels // tile_pixels)
            span = min(-(-tiles * images * blocks // programs), tiles) * tile_pixels
            ranges = -(-pixels // span)
            moments, factors = (x.new_empty(images, each, 2, channels, dtype=torch.float32) for each in (ranges, 1))
            stride = channels if offset is not None and offset.numel() > channels else 0
            sizes, out = (pixels, channels, ranges, span), x.new_empty(x.shape)
            measure(images * ranges * blocks, 1, 1, x, moments, *sizes)
            vectors, width = _present(weight, offset), channels // norm.groups
            settle(images * norm.groups, 1, 1, moments, factors, *vectors, stride, *sizes, width, norm.epsilon)
            normalise(images * tiles * blocks, 1, 1, x, factors, *_present(bias), out, pixels, channels)
            return out

        return function

    def _launchers(self, norm: GroupNorm) -> list[Launcher]:
        image, floats = pointer(norm.dtype), pointer(torch.float32)
        weight, bias, offset = (dtype and pointer(dtype, is_aligned=False) for dtype in norm.vectors)
        sides = {"pixels": "i32", "channels": "i32" if norm.channels % 8 else "i32:8"}
        sizes = {**sides, "ranges": "i32", "span": "i32"}
        vectors = {"weight": weight, "offset": offset, "offset_stride": "i32"}
        settled = {"moments": floats, "factors": floats, **vectors, **sizes, "width": "i32", "epsilon": "fp32"}
        normalised = {"x": image, "factors": floats, "bias": bias, "out": image, **sides}
        return [
            self._launcher("measure", {"x": image, "moments": floats, **sizes}, _TILE),
            self._launcher("settle", settled, {"BLOCK": 1024}),
            self._launcher("normalise", normalised, {"ACTIVATION": norm.activation, **_TILE}),
        ]

    def _launcher(self, name: str, types: dict[str, Any], constants: dict[str, Any]) -> Launcher:
        """A launcher of the function with this name. A parameter whose type is None stands for an absent tensor."""
        absent = {parameter: None for parameter, kind in types.items() if kind is None}
        present = {parameter: kind for parameter, kind in types.items() if kind is not None}
        return self.launcher(Build(f"group_norm.{name}", present, {**absent, **constants}, registers=_REGISTERS))


def _present(*vectors: Tensor | None) -> list[Tensor]:
    return [each.contiguous() for each in vectors if each is not None]
