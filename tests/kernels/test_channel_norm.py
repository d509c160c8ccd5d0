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


def check(options, x, *others, step=1):
    norm = ChannelNorm(x.dtype, x.dtype, x.size(-1), step, options)
    for kernel in registry.offered(norm, gpu_libraries()).values():
        found, tolerance = kernel.bind(norm)(x, *others), 4 * torch.finfo(x.dtype).eps
        close(found, formula(options, x, *others), check_dtype=False, rtol=tolerance, atol=2 * tolerance)
        assert [each.stride() for each in found] == [each.stride() for each in options.empty_results(x, others[-1])]
    assert kernel.name == "Triton"


@pytest.mark.parametrize(
    "dtype, channels, sides, step",
    [(torch.float32, 5, (3, 7), 1), (torch.bfloat16, 96, (5, 8), 8), (torch.float16, 520, (1, 5), 1)],
)
def test_it_is_accurate_with_any_operands(dtype, channels, sides, step):
    def random(*sizes):
        return torch.randn(sizes, device="cuda").to(dtype)

    x, old = random(2, 3, *sides, channels), random(2, 2, channels, *sides).transpose(1, 2)
    weight, bias = random(channels, 2).unbind(1)
    plain = ChannelNormOptions(1e-12, math.sqrt(channels) / 4, "silu")
    check(plain, x, None, None, None, None, step=step)
    check(plain._replace(last_frames=3, last_order=BY_FRAME), x, weight, None, random(1, channels), None, step=step)
    causal = plain._replace(zero_frames=1, last_frames=2, last_order=BY_CHANNEL)
    check(causal, x, weight, bias, random(2, channels), old, step=step)


def test_extreme_empty_strided_and_misaligned_operands():
    options = ChannelNormOptions(1e-12, activation="silu", last_frames=1, last_order=BY_CHANNEL)
    x, old = torch.randn(2, 2, 3, 3, 5, device="cuda"), torch.randn(2, 5, 1, 3, 3, device="cuda")
    x[0, 1, 0, :, 2] = torch.tensor([math.nan, math.inf, 1e15])
    x[0, 1, 1, 0], x[0, 1, 1, 1] = 0, 1e-14
    for pair in [
        (x, old),
        (x, old[:, :, :0]),
        (x[:0], old[:0]),
        (x[1:], old[1:]),
        (x, old.mT),
        (x.transpose(2, 3), old),
    ]:
        check(options, pair[0], None, None, None, pair[1])


@pytest.mark.parametrize("dtype, channels, step", [(torch.bfloat16, 96, 8), (torch.float32, 1001, 1)])
def test_it_builds_without_spills(dtype, channels, step):
    norm = ChannelNorm(dtype, torch.float32, channels, step, ChannelNormOptions(1e-12, activation="silu"))
    (kernel := registry.offered(norm, gpu_libraries())["Triton"]).bind(norm)
    assert_builds_without_spills(kernel)
