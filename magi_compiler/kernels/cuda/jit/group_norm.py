"""A group norm of channels-last images. A program has `span` pixels of `together` channels, in groups of `width`.

If those are all of an image's pixels, `normalise` is the only launch. A large image would then keep too few programs
busy, so it is cut into ranges of pixels, whose moments `measure` stores first. No program waits for another.

Moments are a mean, and the sum of the squared distances from it.
"""

import triton
import triton.language as tl

from magi_compiler.kernels.cuda.jit.activations import activate


@triton.jit
def _place(offset, offset_stride, pixels, channels, width, together, span, BLOCK_P, BLOCK_C, BLOCK_G):
    """This program's row of moments and its range, and then its part of the image.

    That is the places of its first tile, its number of pixels, its channels, whether each exists, a mask of each
    group's channels, and their offsets.
    """
    blocks, ranges = tl.cdiv(channels, together), tl.cdiv(pixels, span)
    block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks % ranges
    image, lanes = (tl.program_id(0) // blocks // ranges).to(tl.int64), tl.arange(0, BLOCK_C)
    cs = block * together + lanes
    is_channel = (lanes < together) & (cs < channels)
    places = (image * pixels + part * span + tl.arange(0, BLOCK_P))[:, None] * channels + cs[None, :]
    members = (lanes // width)[None, :] == tl.arange(0, BLOCK_G)[:, None]
    offsets = tl.zeros((BLOCK_C,), tl.float32)
    if offset is not None:
        offsets = tl.load(offset + image * offset_stride + cs, is_channel, 0.0).to(tl.float32)
    count = tl.minimum(span, pixels - part * span)
    return (image * blocks + block) * ranges, part, (places, count, cs, is_channel, members, offsets)


@triton.jit
def _by_group(of_channels, members):
    return tl.sum(tl.where(members, of_channels[None, :], 0.0), 1)


@triton.jit
def _by_channel(of_groups, members):
    return tl.sum(tl.where(members, of_groups[:, None], 0.0), 0)


@triton.jit
def _measured(x, own, channels, width, BLOCK_P: tl.constexpr):
    """The moments of each group in this program's part.

    The sums are taken around each channel's mean in the first tile, so that values far from zero do not cancel.
    """
    places, count, _, is_channel, members, offsets = own
    at, ps = x + places, tl.arange(0, BLOCK_P)
    first = tl.load(at, (ps < count)[:, None] & is_channel[None, :], 0.0).to(tl.float32)
    centres = tl.sum(first, 0) / tl.minimum(count, BLOCK_P)
    sums, squares = tl.zeros_like(first), tl.zeros_like(first)
    for start in range(0, count, BLOCK_P):
        is_inside = (start + ps < count)[:, None] & is_channel[None, :]
        distances = tl.where(is_inside, tl.load(at, is_inside).to(tl.float32) - centres[None, :], 0.0)
        sums += distances
        squares += distances * distances
        at += BLOCK_P * channels
    shifts = tl.sum(sums, 0) / count
    centres += shifts + offsets
    means = _by_group(centres, members) / width
    gaps = centres - _by_channel(means, members)
    return means, _by_group(tl.sum(squares, 0) + (gaps * gaps - shifts * shifts) * count, members)


@triton.jit
def _joined(moments, pixels, width, span, BLOCK_G: tl.constexpr, MOST_RANGES: tl.constexpr):
    """The moments of each group in the whole image, from those of its ranges."""
    parts = tl.arange(0, MOST_RANGES)[:, None]
    at, is_range = moments + parts * 2 * BLOCK_G + tl.arange(0, BLOCK_G)[None, :], parts < tl.cdiv(pixels, span)
    counts = tl.where(is_range, tl.minimum(span, pixels - parts * span), 0).to(tl.float32)
    centres = tl.load(at, is_range, 0.0)
    means = tl.sum(counts * centres, 0) / pixels
    gaps = centres - means[None, :]
    return means, tl.sum(tl.load(at + BLOCK_G, is_range, 0.0) + counts * width * gaps * gaps, 0)


@triton.jit
def measure(
    x, offset, moments, offset_stride, pixels, channels, width, together, span,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr,
):  # fmt: skip
    row, part, own = _place(offset, offset_stride, pixels, channels, width, together, span, BLOCK_P, BLOCK_C, BLOCK_G)
    means, squares = _measured(x, own, channels, width, BLOCK_P)
    moments += (row + part) * 2 * BLOCK_G + tl.arange(0, BLOCK_G)
    tl.store(moments, means)
    tl.store(moments + BLOCK_G, squares)


@triton.jit
def normalise(
    x, offset, moments, weight, bias, out, offset_stride, pixels, channels, width, together, span, epsilon,
    ACTIVATION: tl.constexpr, MOST_RANGES: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr,
):  # fmt: skip
    row, _, own = _place(offset, offset_stride, pixels, channels, width, together, span, BLOCK_P, BLOCK_C, BLOCK_G)
    if moments is None:
        means, squares = _measured(x, own, channels, width, BLOCK_P)
    else:
        means, squares = _joined(moments + row * 2 * BLOCK_G, pixels, width, span, BLOCK_G, MOST_RANGES)
    places, count, cs, is_channel, members, offsets = own
    centres = _by_channel(means, members) - offsets
    scales = _by_channel(1 / tl.sqrt_rn(squares / pixels / width + epsilon), members)
    if weight is not None:
        scales *= tl.load(weight + cs, is_channel).to(tl.float32)
    if bias is not None:
        biases = tl.load(bias + cs, is_channel).to(tl.float32)
    for start in range(0, count, BLOCK_P):
        is_inside = (start + tl.arange(0, BLOCK_P) < count)[:, None] & is_channel[None, :]
        y = (tl.load(x + places, is_inside).to(tl.float32) - centres[None, :]) * scales[None, :]
        if bias is not None:
            y += biases[None, :]
        tl.store(out + places, activate(y, ACTIVATION).to(out.dtype.element_ty), is_inside)
        x, out = x + BLOCK_P * channels, out + BLOCK_P * channels
