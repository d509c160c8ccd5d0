"""Our group norm against float64, beside eager's own error, for each width of vector."""

import itertools
import math

import pytest
import torch
from support import close
from torch.nn import functional as F

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import EPILOGUES, GroupNorm


def formula(norm, x, weight, bias):
    image = F.group_norm(x.movedim(-1, 1).contiguous(), norm.groups, weight, bias, norm.epsilon)
    return EPILOGUES[norm.activation](image).movedim(1, -1)


def ours(library, norm):
    return registry.offered(norm, library(GroupNorm))["two-pass"].bind(norm)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_is_as_accurate_as_eager(library, dtype):
    shapes = [((2, 1, 6), 2), ((3, 7, 1), 1), ((1, 5, 9, 21), 3), ((2, 37, 31, 64), 32), ((2, 3, 4, 5, 40), 40)]
    activations = itertools.cycle(EPILOGUES)
    for (shape, groups), mean, is_affine in itertools.product(shapes, [0, 100], [False, True]):
        norm = GroupNorm(dtype, groups, 1e-3, next(activations))
        vectors = torch.randn(shape[-1], 2).to(dtype).unbind(1) if is_affine else (None, None)
        operands, function = ((torch.randn(shape) + mean).to(dtype), *vectors), ours(library, norm)
        function.reference = lambda *operands: pytest.fail("our kernel declined")
        exact = formula(norm, *(each if each is None else each.double() for each in operands))
        found, eager_error = function(*operands), (formula(norm, *operands) - exact).abs().max()
        rounding = torch.finfo(dtype).eps * (1 + exact.abs().max()) + torch.finfo(torch.float32).eps * mean
        assert found.is_contiguous() and (found - exact).abs().max() <= 2 * eager_error + 4 * rounding, (norm, shape)


@pytest.mark.parametrize("extreme", [math.nan, math.inf, -math.inf, 1e15])
def test_an_extreme_value_reaches_only_its_group(library, extreme):
    norm, x = GroupNorm(torch.float32, 4, 1e-5, "silu"), torch.randn(2, 5, 5, 12)
    x[1, 2, 3, 7] = extreme
    close(ours(library, norm)(x, None, None), formula(norm, x, None, None))


def test_empty_and_strided_images_go_to_aten(library):
    norm, x = GroupNorm(torch.float32, 2, 1e-5, "none"), torch.randn(2, 5, 6, 8)
    for image in (x[:0], x[:, :, ::2], x[..., :4]):
        close(ours(library, norm)(image, None, None), formula(norm, image, None, None))
