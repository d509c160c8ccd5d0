"""Our Triton kernel for a norm over the channels, against float64."""

import math

import pytest
import torch
from gpu_kernels import assert_builds_without_spills, gpu_libraries
from support import close
from torch.nn import functional as F

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import EPILOGUES, ChannelNorm, ChannelNormOptions

pytestmark = pytest.mark.gpu
BY_CHANNEL, BY_FRAME = (0, 1, 2, 3, 4), (0, 2, 1, 3, 4)


def formula(options, *operands):
    x, weight, bias, offset, old = (each if each is None else each.double() for each in operands)
    y = F.normalize(x if offset is None else x + offset[:, None, None, None], dim=-1, eps=options.epsilon)
    y = y * options.scale * (1 if weight is None else weight) + (0 if bias is None else bias)
    y = EPILOGUES[options.activation](y)
    earlier = [] if old is None else [y.new_zeros(len(y), options.zero_frames, *y.shape[2:]), old.movedim(1, -1)]
    return [torch.cat([*earlier, y], 1), y[:, y.size(1) - options.last_frames :].movedim(-1, 1)]


def check(options, x, *others, is_taken=True):
    norm = ChannelNorm.of(options, x, *others)
    kernels, tolerance = registry.offered(norm, gpu_libraries()), 4 * torch.finfo(x.dtype).eps
    assert ("Triton" in kernels) == is_taken
    for kernel in kernels.values():
        found = kernel.bind(norm)(x, *others)
        close(found, formula(options, x, *others), check_dtype=False, rtol=tolerance, atol=2 * tolerance)
        assert [(each.shape, each.stride()) for each in found] == options.result_layouts(x.shape, norm.old_frames)


@pytest.mark.parametrize(
    "dtype, channels, sides", [(torch.float32, 5, (3, 7)), (torch.bfloat16, 96, (9, 8)), (torch.float16, 520, (1, 9))]
)
def test_it_is_accurate_with_any_operands(dtype, channels, sides):
    def random(*sizes):
        return torch.randn(sizes, device="cuda").to(dtype)

    x, old = random(2, 3, *sides, channels), random(2, 2, channels, *sides).transpose(1, 2)
    weight, bias = random(channels), random(channels)
    plain = ChannelNormOptions(1e-12, math.sqrt(channels) / 4, "silu")
    check(plain, x, None, None, None, None)
    check(plain._replace(last_frames=3, last_order=BY_FRAME), x, weight, None, random(1, channels), None)
    causal = plain._replace(zero_frames=1, last_frames=2, last_order=BY_CHANNEL)
    check(causal, x, weight, bias, random(2, channels), old)


def test_extreme_empty_strided_and_misaligned_operands():
    options = ChannelNormOptions(1e-12, activation="silu", last_frames=1, last_order=BY_CHANNEL)
    x, old = torch.randn(2, 2, 3, 3, 5, device="cuda"), torch.randn(2, 5, 1, 3, 3, device="cuda")
    x[0, 1, 0, :, 2] = torch.tensor([math.nan, math.inf, 1e15])
    x[0, 1, 1, 0], x[0, 1, 1, 1] = 0, 1e-14
    for image, frames in [(x, old), (x, old[:, :, :0]), (x[1:], old[1:])]:
        check(options, image, None, None, None, frames)
    for image, frames in [(x[:0], old[:0]), (x, old.mT), (x.transpose(2, 3), old)]:
        check(options, image, None, None, None, frames, is_taken=False)
    check(options, x, old[0, :, 0, 0, 0], None, None, old, is_taken=False)


@pytest.mark.parametrize("dtype, channels, pixels", [(torch.bfloat16, 96, 8), (torch.float32, 1001, 3)])
def test_it_builds_without_spills(dtype, channels, pixels):
    x = torch.empty(1, 1, pixels, channels, dtype=dtype, device="cuda")
    norm = ChannelNorm.of(ChannelNormOptions(1e-12, activation="silu"), x, None, None, None, None)
    (kernel := registry.offered(norm, gpu_libraries())["Triton"]).bind(norm)
    assert_builds_without_spills(kernel)
