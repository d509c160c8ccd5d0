"""The kernels for masked attention in training on a GPU, against float64."""

import math

import pytest
import torch
from gpu_kernels import assert_builds_without_spills, gpu_libraries
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from magi_compiler._torch import attention_backends
from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import Attention, GpuAttentionBackward, GpuAttentionForward

pytestmark = pytest.mark.gpu
CUDNN, EFFICIENT = int(SDPBackend.CUDNN_ATTENTION), int(SDPBackend.EFFICIENT_ATTENTION)


def kernels(kind, dtype, widths, group, false_bias=-math.inf, backend=EFFICIENT, scale=None, capability=None):
    """Each kernel that takes such operands, with its function. ATen's comes first."""
    libraries, attention = gpu_libraries(), Attention(dtype, torch.bool, (0, 2, 1, 3), False, scale)
    capability = capability or libraries[registry.CUBINS].capability
    operation = kind(attention, widths, 16, false_bias, capability, backend, group)
    return [(each, each.bind(operation)) for each in registry.offered(operation, libraries).values()]


def in_float64(q, k, v, mask, gradient, false_bias, scale):
    q, k, v = (each.cpu().double().requires_grad_() for each in (q, k, v))
    bias = torch.zeros((), dtype=torch.float64).where(mask.cpu(), false_bias)
    with sdpa_kernel(SDPBackend.MATH):
        result = F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    return [result.detach(), *torch.autograd.grad(result, (q, k, v), gradient.cpu().double())]


def assert_exact(q, k, v, gradient, mask, false_bias=-math.inf, backend=EFFICIENT, scale=None, with_aten=False):
    """Check each forward with each backward, since the two are tuned apart."""
    mask = mask[(None,) * (4 - mask.dim())]
    options = (q.dtype, (k.size(3), v.size(3)), q.size(1) // k.size(1), false_bias, backend, scale)
    forwards, backwards = (kernels(kind, *options) for kind in (GpuAttentionForward, GpuAttentionBackward))
    assert len(forwards) > 1 and len(backwards) > 1
    expected = in_float64(q, k, v, mask, gradient, false_bias, scale)
    for _, forward in forwards[not with_aten :]:
        kept = forward(q, k, v, mask)
        for _, backward in backwards[not with_aten :]:
            for found, wanted in zip([kept[0], *backward(q, k, v, mask, gradient, *kept)], expected, strict=True):
                assert found.transpose(1, 2).is_contiguous()
                tolerance = (2e-2 if q.dtype is torch.bfloat16 else 4e-3) * wanted.nan_to_num(0, 0, 0).abs().max()
                found, wanted = (each.where(each.isfinite(), math.nan) for each in (found.cpu().double(), wanted))
                torch.testing.assert_close(found, wanted, atol=tolerance + 1e-5, rtol=0, equal_nan=True)


def operands(queries, keys, batch=1, heads=(2, 1), widths=(16, 16), dtype=torch.bfloat16):
    """Random q, k, v and gradient. Each is a view, with NaN beyond its last token."""
    sizes = zip((queries, keys, keys, queries), (0, 1, 1, 0), (0, 0, 1, 1), strict=True)
    return [
        torch.full((batch, tokens + 3, heads[h], widths[w]), math.nan, dtype=dtype, device="cuda")[:, :tokens]
        .normal_()
        .transpose(1, 2)
        for tokens, h, w in sizes
    ]


def random_mask(*sizes):
    return torch.rand(sizes, device="cuda") < 0.7


def test_odd_sizes_and_broadcast_masks():
    for batch, queries, keys in ((1, 1, 1), (2, 17, 37), (1, 67, 131)):
        given = operands(queries, keys, batch, heads=(4, 2))
        for sizes in ((batch, 1, queries, keys), (4, 1, keys), (queries, keys)):
            assert_exact(*given, random_mask(*sizes))
    q, k, v, gradient = operands(20, 20)
    assert_exact(q, k, v, gradient[:, :1, :1, :1].expand(gradient.shape), random_mask(20, 21)[:, 1:])


def test_other_widths_and_a_scale():
    given = operands(70, 150, heads=(3, 1), widths=(72, 24), dtype=torch.float16)
    assert_exact(*given, random_mask(70, 150).tril(40), scale=0.2)


@pytest.mark.parametrize("false_bias", [-math.inf, -65536.0])
def test_masks_that_hide_whole_tiles_and_rows(false_bias):
    given, at = operands(200, 200), torch.arange(200, device="cuda")
    causal, documents = at[:, None] >= at, at[:, None] // 130 == at // 130
    for mask in (causal & documents, causal & (at[:, None] - at < 100), causal & (at >= 70), at >= 0, at < 0):
        assert_exact(*given, mask, false_bias)
    assert_exact(*given, torch.stack([causal, causal.T]), false_bias)


def test_queries_whose_gradient_is_zero():
    (q, k, v, gradient), at = operands(200, 200), torch.arange(200, device="cuda")
    for head, tokens in ((0, slice(64, 128)), (slice(None), slice(100, None)), (1, slice(None)), (0, slice(None))):
        gradient[:, head, tokens] = 0
        assert_exact(q, k, v, gradient, (at[:, None] >= at) & (at < 100))


@pytest.mark.parametrize("position", range(4))
def test_nan_spreads_from_hidden_keys_and_from_queries_with_no_gradient(position):
    given, at = operands(140, 140, batch=2), torch.arange(140, device="cuda")
    given[3][:, :, 64:] = 0
    given[position][0, 0, 135, 3] = math.nan
    assert_exact(*given, (at[:, None] >= at) & (at < 50))


def test_a_backward_that_was_built_for_other_groups_leaves_the_call_to_aten():
    (q, k, v, gradient), mask = operands(20, 20, heads=(4, 1)), random_mask(1, 1, 20, 20)
    (_, forward), *_ = kernels(GpuAttentionForward, q.dtype, (16, 16), group=4)
    (_, reference), *_, (_, ours) = kernels(GpuAttentionBackward, q.dtype, (16, 16), group=2)
    given = (q, k, v, mask, gradient, *forward(q, k, v, mask))
    torch.testing.assert_close(ours(*given), reference(*given), atol=2e-2, rtol=2e-2)


def test_huge_scores():
    q, k, v, gradient = operands(70, 70)
    assert_exact(q * 8, k * 4, v * 1e6, gradient * 1e-9, random_mask(70, 70))


@pytest.mark.parametrize("backend", [CUDNN, EFFICIENT])
def test_atens_kernels_mix_with_ours(backend):
    at = torch.arange(75, device="cuda")
    false_bias = attention_backends.false_bias(backend, torch.bfloat16)
    for mask in ((at[:, None] >= at) & (at >= 9), random_mask(2, 1, 1, 75)):
        assert_exact(*operands(75, 75, batch=2), mask, false_bias, backend, with_aten=True)


@pytest.mark.slow
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("kind", [GpuAttentionForward, GpuAttentionBackward])
def test_no_spills(kind, capability, width):
    for kernel, _ in kernels(kind, torch.bfloat16, (width, width), 4, capability=capability)[1:]:
        assert_builds_without_spills(kernel, [capability])
