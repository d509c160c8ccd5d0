"""Our group norm for a GPU, whose source is in `jit/group_norm.py`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magi_compiler._torch.cuda_launch import ALIGNMENT, ALLOCATES, wrapper_names
from magi_compiler.kernels.cpu.norm.group_norm import AtenGroupNorm
from magi_compiler.kernels.cuda.cubins import Build, Launcher, TritonKernel, pointer
from magi_compiler.kernels.operations import GroupNorm, NormInputs, dense_strides
from magi_compiler.kernels.registry import register

_STEP = 8  # channels in a load of 16 bytes
_WARP_TILE = 512  # elements. Each thread has two loads in flight
_PROGRAMS, _REGISTERS = 2, 128  # for a multiprocessor, if an image is cut into ranges, and for a thread. So they fit
_MOST_RANGES, _MOST_GROUPS = 256, 16  # whose moments a program joins
_WIDEST_GROUP = 2048  # channels
_LONGEST_SIDE = 2**30  # the pixels of an image and the elements that a tile spans are counted in 32 bits


class Split(NamedTuple):
    """How the work is shared among programs."""

    has_ranges: bool
    channels: int  # that a program should have, if whole groups allow
    warps: int

    def __str__(self) -> str:
        return "in two launches" if self.has_ranges else "in one launch"


@register
class TritonGroupNorm(TritonKernel[GroupNorm]):
    name, operation = "Triton", GroupNorm

    @classmethod
    def variants(cls, norm: GroupNorm) -> Sequence[Split]:
        return [Split(True, 64, 8), Split(False, 16, 16)]

    def takes(self, norm: GroupNorm) -> bool:
        if norm.inputs is None or not norm.inputs.is_plain:
            return False
        _, *sides, channels = norm.inputs.shape
        is_countable = max(math.prod(sides), channels * self.variant.warps * _WARP_TILE) < _LONGEST_SIDE
        return is_countable and channels // norm.groups <= _WIDEST_GROUP

    def bind(self, norm: GroupNorm) -> Callable[..., Tensor]:
        assert norm.inputs is not None
        shape, reference, allocate = norm.inputs.shape, AtenGroupNorm(None).bind(norm), wrapper_names()[ALLOCATES]
        pixels, channels, width = math.prod(shape[1:-1]), shape[-1], shape[-1] // norm.groups
        together = _channels_together(width, self.variant.channels)
        lanes, blocks = 1 << (together - 1).bit_length(), shape[0] * -(-channels // together)
        rows = self.variant.warps * _WARP_TILE // lanes
        tile = {"BLOCK_P": rows, "BLOCK_C": lanes, "BLOCK_G": min(rows, _MOST_GROUPS)}
        span = self._span(pixels, blocks, rows) if self.variant.has_ranges else pixels
        programs, strides = blocks * -(-pixels // span), tuple(dense_strides(shape, range(len(shape))))
        sizes = (norm.inputs.offset_stride, pixels, channels, width, together, span)
        measure, normalise = self._launchers(norm.inputs, norm.activation, tile, together)

        def function(x: Tensor, weight: Tensor | None, bias: Tensor | None, offset: Tensor | None) -> Tensor:
            if x.data_ptr() % ALIGNMENT:
                return reference(x, weight, bias, offset)
            given, out = _present(x, offset), allocate(shape, strides, norm.dtype)
            if measure is not None:
                given.append(allocate((programs * 2 * tile["BLOCK_G"],), (1,), torch.float32))
                measure(programs, 1, 1, *given, *sizes)
            normalise(programs, 1, 1, *given, *_present(weight, bias), out, *sizes, norm.epsilon)
            return out  # type: ignore[no-any-return]

        return function

    def _span(self, pixels: int, blocks: int, rows: int) -> int:
        """The pixels in a range: whole tiles of that many rows, and few enough that the programs fill the GPU."""
        ranges = min(max(_PROGRAMS * self.library.properties.multi_processor_count // blocks, 1), _MOST_RANGES)
        return int(-(-pixels // (ranges * rows)) * rows)

    def _launchers(
        self, inputs: NormInputs, activation: str, tile: dict[str, int], together: int
    ) -> tuple[Launcher | None, Launcher]:
        image, moments = pointer(inputs.dtypes[0]), pointer(torch.float32) if self.variant.has_ranges else None
        weight, bias, offset = (dtype and pointer(dtype, is_aligned=False) for dtype in inputs.dtypes[1:])
        sizes = dict.fromkeys(("offset_stride", "pixels", "channels", "width", "together", "span"), "i32")
        if math.gcd(inputs.shape[-1], together) % _STEP == 0:
            sizes["channels"] = sizes["together"] = f"i32:{_STEP}"
        read = {"x": image, "offset": offset, "moments": moments}
        measure = self._launcher("measure", {**read, **sizes}, tile) if moments else None
        types = {**read, "weight": weight, "bias": bias, "out": image, **sizes, "epsilon": "fp32"}
        constants = {"ACTIVATION": activation, "MOST_RANGES": _MOST_RANGES, **tile}
        return measure, self._launcher("normalise", types, constants)

    def _launcher(self, name: str, types: dict[str, Any], constants: dict[str, Any]) -> Launcher:
        """A launcher of the function with this name. A parameter whose type is None stands for an absent tensor."""
        absent = {parameter: None for parameter, kind in types.items() if kind is None}
        present = {parameter: kind for parameter, kind in types.items() if kind is not None}
        build = Build(f"group_norm.{name}", present, {**absent, **constants}, self.variant.warps, registers=_REGISTERS)
        return self.launcher(build)


def _channels_together(width: int, wanted: int) -> int:
    """The channels of one program: whole groups, which also fill whole loads unless that would take too many."""
    aligned = math.lcm(width, _STEP)
    return width if aligned > 128 else aligned * max(min(wanted, _MOST_GROUPS * width) // aligned, 1)


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [each for each in tensors if each is not None]
