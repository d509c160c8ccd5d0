"""`operations.ChannelNorm` in one launch. A program writes all the channels of some pixels of one frame."""

import triton
import triton.language as tl

from magi_compiler.kernels.cuda.jit.activations import activate


@triton.jit
def _vector(start, cs, length, absent):
    """A row with a number for each channel. An absent vector has the length 0, and needs no build of its own."""
    return tl.load(start + cs, cs < length, absent).to(tl.float32)


@triton.jit
def normalise(
    x,
    weight,
    bias,
    offset,
    old,
    out,
    last,
    pixels,
    channels,
    weight_length,
    bias_length,
    offset_length,
    offset_stride,
    zero_frames,
    old_frames,
    new_frames,
    last_frames,
    old_image_stride,
    old_channel_stride,
    old_frame_stride,
    last_channel_stride,
    last_frame_stride,
    scale,
    epsilon,
    ACTIVATION: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    tiles, frames = tl.cdiv(pixels, BLOCK_P), zero_frames + old_frames + new_frames
    image, frame = (tl.program_id(0) // tiles // frames).to(tl.int64), tl.program_id(0) // tiles % frames
    ps, cs = (tl.program_id(0) % tiles * BLOCK_P + tl.arange(0, BLOCK_P))[:, None], tl.arange(0, BLOCK_C)[None, :]
    places, is_inside = ps * channels + cs, (ps < pixels) & (cs < channels)
    out += (image * frames + frame) * pixels * channels
    frame -= zero_frames
    if frame < old_frames:
        old += image * old_image_stride + frame * old_frame_stride
        tl.store(out + places, tl.load(old + cs * old_channel_stride + ps, is_inside & (frame >= 0), 0.0), is_inside)
    else:
        frame -= old_frames
        y = tl.load(x + (image * new_frames + frame) * pixels * channels + places, is_inside, 0.0).to(tl.float32)
        y += _vector(offset + image * offset_stride, cs, offset_length, 0.0)
        norms = tl.sqrt(tl.sum(y * y, 1, keep_dims=True))
        y *= 1 / tl.where(norms < epsilon, epsilon, norms)
        y = y * (_vector(weight, cs, weight_length, 1.0) * scale) + _vector(bias, cs, bias_length, 0.0)
        result = activate(y, ACTIVATION).to(out.dtype.element_ty)
        tl.store(out + places, result, is_inside)
        frame -= new_frames - last_frames
        if frame >= 0:
            last += image * last_frames * pixels * channels + frame * last_frame_stride
            tl.store(last + cs * last_channel_stride + ps, result, is_inside)
