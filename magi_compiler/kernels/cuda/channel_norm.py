"""The kernels of a norm over an image's channels: eager's ops, and ours, whose source is in `jit/channel_norm.py`."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from magi_compiler._torch.cuda_launch import ALIGNMENT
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
            out, last = options.empty_results(x, old)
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
        return norm.channels <= _TILE_ELEMENTS

    def bind(self, norm: ChannelNorm) -> Callable[..., list[Tensor]]:
        options, channels, reference = norm.options, norm.channels, AtenChannelNorm(None).bind(norm)
        launch = self.launcher(build := _build(norm))

        def function(x: Tensor, weight: Any, bias: Any, offset: Any, old: Any) -> list[Tensor]:
            images, frames, pixels = x.size(0), *options.frames_and_pixels(x, old)
            strides = (0, 0, 0) if old is None else old.stride()[:3]
            vectors = [x if each is None else each.contiguous() for each in (weight, bias, offset)]
            inputs = (x, *vectors, x if old is None else old)
            if not (
                x.is_contiguous()
                and (old is None or old.stride()[3:] == (old.size(4), 1))
                and 0 < images * frames * pixels
                and pixels * channels < 2**30
                and math.gcd(pixels, *strides) % norm.pixel_step == 0
                and not any(each.data_ptr() % ALIGNMENT for each in inputs)
            ):
                return reference(x, weight, bias, offset, old)
            out, last = options.empty_results(x, old)
            lengths = [0 if each is None else channels for each in (weight, bias, offset)]
            offset_stride = channels if offset is not None and len(offset) > 1 else 0
            counts = (options.zero_frames, 0 if old is None else old.size(2), frames)
            launch(
                *(images * sum(counts) * -(-pixels // build.constants["BLOCK_P"]), 1, 1),
                *(*inputs, out, last if options.last_frames else out),
                *(pixels, channels, *lengths, offset_stride, *counts, options.last_frames),
                *(*strides, *(last.stride()[1:3] if options.last_frames else (0, 0)), options.scale, options.epsilon),
            )
            return [out, last]

        return function


def _build(norm: ChannelNorm) -> Build:
    """The build for this norm. Few things are fixed in it, so that most of a model's norms share one."""
    tensor = pointer(norm.dtype)
    of_pixels, of_channels = f":{norm.pixel_step}", "" if norm.channels % 8 else ":8"
    widths = ("channels", "weight_length", "bias_length", "offset_length", "offset_stride")
    strides = ("old_image", "old_channel", "old_frame", "last_channel", "last_frame")
    types = {
        **{"x": tensor, "weight": tensor, "bias": tensor, "offset": pointer(norm.offset_dtype)},
        **{"old": tensor, "out": tensor, "last": tensor, "pixels": f"i32{of_pixels}"},
        **dict.fromkeys(widths, f"i32{of_channels}"),
        **{f"{name}_frames": "i32" for name in ("zero", "old", "new", "last")},
        **{f"{name}_stride": f"i64{of_pixels}" for name in strides},
        **{"scale": "fp32", "epsilon": "fp32"},
    }
    width = 1 << (norm.channels - 1).bit_length()
    constants = {"ACTIVATION": norm.options.activation, "BLOCK_P": _TILE_ELEMENTS // width, "BLOCK_C": width}
    return Build("channel_norm.normalise", types, constants, _WARPS)
