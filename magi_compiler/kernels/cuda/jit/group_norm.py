"""A group norm of channels-last images in three launches: `measure`, `settle` and `normalise`.

A program for each group would be too few for a GPU, and would read a few bytes of each pixel. So the image is cut into
ranges of pixels and blocks of channels instead, and only the small `settle` knows of groups.
"""

import triton
import triton.language as tl

from magi_compiler.kernels.cuda.jit.activations import activate


@triton.jit
def _place(parts, channels, BLOCK_C: tl.constexpr):
    """This program's image, its part of that image's pixels, and its channels."""
    blocks = tl.cdiv(channels, BLOCK_C)
    row = tl.program_id(0) // blocks
    return (row // parts).to(tl.int64), row % parts, tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit
def measure(x, moments, pixels, channels, ranges, span, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    """Store each channel's mean over a range of `span` pixels, and the sum of its squared distances from that mean.

    The sums are taken around the mean of the first tile, so that values far from zero do not cancel.
    """
    image, part, cs = _place(ranges, channels, BLOCK_C)
    count, ps, is_channel = tl.minimum(span, pixels - part * span), tl.arange(0, BLOCK_P), cs < channels
    at = x + (image * pixels + part * span + ps)[:, None] * channels + cs[None, :]
    first = tl.load(at, (ps < count)[:, None] & is_channel[None, :], 0.0).to(tl.float32)
    centre = tl.sum(first, 0) / tl.minimum(count, BLOCK_P)
    sums, squares = tl.zeros_like(first), tl.zeros_like(first)
    for start in range(0, count, BLOCK_P):
        is_inside = (start + ps < count)[:, None] & is_channel[None, :]
        distances = tl.where(is_inside, tl.load(at, is_inside).to(tl.float32) - centre[None, :], 0.0)
        sums += distances
        squares += distances * distances
        at += BLOCK_P * channels
    shift = tl.sum(sums, 0) / count
    results = moments + (image * ranges + part) * 2 * channels + cs
    tl.store(results, centre + shift, is_channel)
    tl.store(results + channels, tl.sum(squares, 0) - shift * shift * count, is_channel)


@triton.jit
def _ranges_of_group(moments, offset, start, pixels, channels, ranges, span, width, BLOCK: tl.constexpr):
    """The counts, means and squares of some of a group's ranges and channels. All are 0 past the last."""
    index = start + tl.arange(0, BLOCK)
    parts, cs, is_inside = index // width, index % width, index < ranges * width
    means = tl.load(moments + parts * 2 * channels + cs, is_inside, 0.0)
    squares = tl.load(moments + (parts * 2 + 1) * channels + cs, is_inside, 0.0)
    if offset is not None:
        means += tl.load(offset + cs, is_inside, 0.0).to(tl.float32)
    return tl.where(is_inside, tl.minimum(span, pixels - parts * span), 0).to(tl.float32), means, squares


@triton.jit
def settle(
    moments, factors, weight, offset, offset_stride, pixels, channels, ranges, span, width, epsilon, BLOCK: tl.constexpr
):
    """Combine the moments of one group of `width` channels. Store what to subtract from each, and its scale."""
    groups = channels // width
    image, first = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups * width
    moments += image * ranges * 2 * channels + first
    factors += image * 2 * channels + first
    if offset is not None:
        offset += image * offset_stride + first
    total, sums = pixels.to(tl.float32) * width, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, ranges * width, BLOCK):
        counts, means, _ = _ranges_of_group(moments, offset, start, pixels, channels, ranges, span, width, BLOCK)
        sums += counts * means
    mean, sums = tl.sum(sums) / total, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, ranges * width, BLOCK):
        counts, means, squares = _ranges_of_group(moments, offset, start, pixels, channels, ranges, span, width, BLOCK)
        sums += squares + counts * (means - mean) * (means - mean)
    scale = 1 / tl.sqrt_rn(tl.sum(sums) / total + epsilon)
    for start in range(0, width, BLOCK):
        cs = start + tl.arange(0, BLOCK)
        centres, scales = tl.full((BLOCK,), mean, tl.float32), tl.full((BLOCK,), scale, tl.float32)
        if offset is not None:
            centres -= tl.load(offset + cs, cs < width).to(tl.float32)
        if weight is not None:
            scales *= tl.load(weight + first + cs, cs < width).to(tl.float32)
        tl.store(factors + cs, centres, cs < width)
        tl.store(factors + channels + cs, scales, cs < width)


@triton.jit
def normalise(
    x, factors, bias, out, pixels, channels, ACTIVATION: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr
):
    image, part, cs = _place(tl.cdiv(pixels, BLOCK_P), channels, BLOCK_C)
    ps, is_channel = part * BLOCK_P + tl.arange(0, BLOCK_P), cs < channels
    at = (image * pixels + ps)[:, None] * channels + cs[None, :]
    is_inside = (ps < pixels)[:, None] & is_channel[None, :]
    factors += image * 2 * channels + cs
    y = tl.load(x + at, is_inside).to(tl.float32) - tl.load(factors, is_channel)[None, :]
    y *= tl.load(factors + channels, is_channel)[None, :]
    if bias is not None:
        y += tl.load(bias + cs, is_channel).to(tl.float32)[None, :]
    tl.store(out + at, activate(y, ACTIVATION).to(out.dtype.element_ty), is_inside)
