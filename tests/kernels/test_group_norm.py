"""Our group norm against float64, beside eager's own error, for each width of vector."""

import itertools
import math

import pytest
import torch
from gpu_kernels import assert_builds_without_spills, gpu_libraries
from support import close
from torch.nn import functional as F

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import EPILOGUES, GroupNorm, NormInputs


def formula(norm, x, weight, bias, offset=None):
    x = x if offset is None else x + offset.view(-1, *[1] * (x.dim() - 2), x.size(-1))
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
        found, eager_error = function(*operands, None), (formula(norm, *operands) - exact).abs().max()
        rounding = torch.finfo(dtype).eps * (1 + exact.abs().max()) + torch.finfo(torch.float32).eps * mean
        assert found.is_contiguous() and (found - exact).abs().max() <= 2 * eager_error + 4 * rounding, (norm, shape)


@pytest.mark.parametrize("extreme", [math.nan, math.inf, -math.inf, 1e15])
def test_an_extreme_value_reaches_only_its_group(library, extreme):
    norm, x = GroupNorm(torch.float32, 4, 1e-5, "silu"), torch.randn(2, 5, 5, 12)
    x[1, 2, 3, 7] = extreme
    close(ours(library, norm)(x, None, None, None), formula(norm, x, None, None))


def test_empty_and_strided_images_go_to_aten(library):
    norm, x = GroupNorm(torch.float32, 2, 1e-5, "none"), torch.randn(2, 5, 6, 8)
    for image in (x[:0], x[:, :, ::2], x[..., :4]):
        close(ours(library, norm)(image, None, None, None), formula(norm, image, None, None))
    operands = (x, None, None, torch.randn(2, 8))
    close(ours(library, norm)(*operands), formula(norm, *operands))


on_a_gpu = pytest.mark.parametrize("name", ["Triton in one launch", "Triton in two launches"])


def on_gpu(name, groups, activation, x, *vectors):
    """The record, the kernel and its function for these operands. Only an empty or strided image is left to ATen."""
    norm = GroupNorm(x.dtype, groups, 1e-3, activation, "cuda", NormInputs.of(x, *vectors))
    kernels = registry.offered(norm, gpu_libraries())
    assert (name in kernels) == (x.is_contiguous() and x.numel() > 0)
    kernel = kernels.get(name, kernels[registry.REFERENCE])
    return norm, kernel, kernel.bind(norm)


@pytest.mark.gpu
@on_a_gpu
@pytest.mark.parametrize(
    "dtype, shape, groups, rows",
    [
        (torch.float32, (2, 1, 6), 2, 0),
        (torch.float16, (3, 7, 1), 1, 1),
        (torch.bfloat16, (2, 13, 11, 120), 12, 2),
        (torch.bfloat16, (2, 5, 40), 40, 1),
        (torch.float32, (2, 9, 42), 2, 2),
        (torch.float16, (1, 3, 4, 3, 1104), 1, 1),
    ],
    ids=str,
)
def test_on_a_gpu_it_is_as_accurate_as_eager(name, dtype, shape, groups, rows):
    for mean in (0, 100):
        x = (torch.randn(shape, device="cuda") + mean).to(dtype)
        weight, bias = torch.randn(2, shape[-1], device="cuda").to(dtype)
        offset = torch.randn(rows, shape[-1], device="cuda").to(dtype)
        operands = (x, weight, bias, offset) if rows else (x, None, None, None)
        norm, _, function = on_gpu(name, groups, "silu" if rows else "none", *operands)
        exact = formula(norm, *(each if each is None else each.double() for each in operands))
        found, eager_error = function(*operands), (formula(norm, *operands) - exact).abs().max()
        rounding = torch.finfo(dtype).eps * (1 + exact.abs().max()) + torch.finfo(torch.float32).eps * mean
        assert found.is_contiguous() and (found - exact).abs().max() <= 2 * eager_error + 4 * rounding, mean


@pytest.mark.gpu
@on_a_gpu
def test_on_a_gpu_a_program_takes_several_tiles_of_a_large_image(name):
    x = torch.randn(1, 34001, 6, device="cuda") + torch.linspace(0, 9, 34001, device="cuda")[:, None]
    norm, _, function = on_gpu(name, 2, "none", x, None, None, None)
    close(function(x, None, None, None), formula(norm, x.double(), None, None).float())


@pytest.mark.gpu
@on_a_gpu
def test_on_a_gpu_with_extreme_empty_strided_and_misaligned_images(name):
    x = torch.randn(3, 5, 9, 6, device="cuda")
    for extreme in (math.nan, math.inf, -math.inf, 1e15):
        x[1, 0, 0, 4] = extreme
        for image in (x, x[:0], x[:, :, ::2], x[1:], x * 0 + 0.1):
            norm, _, function = on_gpu(name, 2, "none", image, None, None, None)
            close(function(image, None, None, None), formula(norm, image.double(), None, None).float())


@pytest.mark.gpu
@on_a_gpu
@pytest.mark.parametrize("channels, groups", [(128, 32), (960, 32), (2048, 1)])
def test_the_gpus_kernels_build_without_spills(name, channels, groups):
    x = torch.empty(1, channels, dtype=torch.bfloat16, device="cuda")
    assert_builds_without_spills(on_gpu(name, groups, "silu", x, x[0], x[0], x.float())[1])
