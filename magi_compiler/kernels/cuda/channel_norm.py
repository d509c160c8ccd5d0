"""The kernels of a norm over an image's channels: eager's ops, and ours, whose source is in `jit/channel_norm.py`."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from magi_compiler._torch.cuda_launch import ALIGNMENT, ALLOCATES, wrapper_names
from magi_compiler.kernels.cuda.cubins import Build, TritonKernel, pointer
from magi_compiler.kernels.operations import EPILOGUES, ChannelNorm
from magi_compiler.kernels.registry import REFERENCE, Kernel, register

_TILE_ELEMENTS, _WARPS = 8192, 8


@register
class AtenChannelNorm(Kernel[ChannelNorm]):
    name, operation, device = REFERENCE, ChannelNorm, "cuda"

    def takes(self, norm: ChannelNorm) -> bool:
        return True

    def bind(self, norm: ChannelNorm) -> Callable[..., list[Tensor]]:
        options = norm.options

        def function(x: Tensor, weight: Any, bias: Any, offset: Any, old: Any) -> list[Tensor]:
            out, last = (x.new_empty_strided(*each) for each in options.result_layouts(x.shape, norm.old_frames))
            y = x.float() if offset is None else x.float() + offset.view(len(offset), *[1] * (x.dim() - 2), -1)
            y = F.normalize(y, dim=-1, eps=options.epsilon) * options.scale
            y = y if weight is None else y * weight
            y = EPILOGUES[options.activation](y if bias is None else y + bias)
            start = out.size(1) - x.size(1)
            out[:, : options.zero_frames], out[:, start:] = 0, y
            if old is not None:
                out[:, options.zero_frames : start] = old.movedim(1, -1)
            return [out, last.copy_(y[:, x.size(1) - options.last_frames :].movedim(-1, 1))]

        return function


@register
class TritonChannelNorm(TritonKernel[ChannelNorm]):
    name, operation = "Triton", ChannelNorm

    def takes(self, norm: ChannelNorm) -> bool:
        shape, (_, pixels) = norm.inputs.shape, _frames_and_pixels(norm)
        has_dense_planes = norm.old_strides is None or norm.old_strides[3:] == (shape[3], 1)
        return has_dense_planes and shape[-1] <= _TILE_ELEMENTS and pixels * shape[-1] < 2**30

    def bind(self, norm: ChannelNorm) -> Callable[..., list[Tensor]]:
        (shape, dtypes, offset_stride, _), options = norm.inputs, norm.options
        frames, pixels = _frames_and_pixels(norm)
        whole, last = options.result_layouts(shape, norm.old_frames)
        strides = (*(norm.old_strides or (0, 0, 0))[:3], *(last[1][1:3] if options.last_frames else (0, 0)))
        launch = self.launcher(build := _build(norm, is_vectorised=math.gcd(pixels, *strides) % 8 == 0))
        counts = (options.zero_frames, norm.old_frames, frames)
        lengths = [0 if each is None else shape[-1] for each in dtypes[1:]]
        programs = shape[0] * sum(counts) * -(-pixels // build.constants["BLOCK_P"])
        numbers = (pixels, shape[-1], *lengths, offset_stride, *counts, options.last_frames, *strides)
        floats = (options.scale, options.epsilon)
        reference, allocate = AtenChannelNorm(None).bind(norm), wrapper_names()[ALLOCATES]

        def function(x: Tensor, *others: Tensor | None) -> list[Tensor]:
            inputs = [x if each is None else each for each in (x, *others)]  # nothing is read of an absent one
            if math.gcd(*map(Tensor.data_ptr, inputs)) % ALIGNMENT:
                return reference(x, *others)
            out, copy = allocate(*whole, dtypes[0]), allocate(*last, dtypes[0])
            launch(programs, 1, 1, *inputs, out, copy if options.last_frames else out, *numbers, *floats)
            return [out, copy]

        return function


def _frames_and_pixels(norm: ChannelNorm) -> tuple[int, int]:
    """The frames in each image of x, and the pixels in each frame. With no cache, an image counts as one frame."""
    sides = norm.inputs.shape[1:-1]
    has_cache = norm.old_strides is not None or norm.options.last_frames
    return (sides[0], math.prod(sides[1:])) if has_cache else (1, math.prod(sides))


def _build(norm: ChannelNorm, is_vectorised: bool) -> Build:
    """The build for this norm. Few things are fixed in it, so that most of a model's norms share one."""
    (dtype, *_, offset_dtype), channels = norm.inputs.dtypes, norm.inputs.shape[-1]
    tensor = pointer(dtype)
    of_pixels, of_channels = ":8" if is_vectorised else "", "" if channels % 8 else ":8"
    widths = ("channels", "weight_length", "bias_length", "offset_length", "offset_stride")
    strides = ("old_image", "old_channel", "old_frame", "last_channel", "last_frame")
    types = {
        **{"x": tensor, "weight": tensor, "bias": tensor, "offset": pointer(offset_dtype or dtype)},
        **{"old": tensor, "out": tensor, "last": tensor, "pixels": f"i32{of_pixels}"},
        **dict.fromkeys(widths, f"i32{of_channels}"),
        **{f"{name}_frames": "i32" for name in ("zero", "old", "new", "last")},
        **{f"{name}_stride": f"i64{of_pixels}" for name in strides},
        **{"scale": "fp32", "epsilon": "fp32"},
    }
    width = 1 << (channels - 1).bit_length()
    constants = {"ACTIVATION": norm.options.activation, "BLOCK_P": _TILE_ELEMENTS // width, "BLOCK_C": width}
    return Build("channel_norm.normalise", types, constants, _WARPS)
