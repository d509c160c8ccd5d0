"""Our Triton kernels for attention, against float64."""

import math

import pytest
import torch
from gpu_kernels import assert_builds_without_spills, gpu_libraries
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from magi_compiler.kernels import registry
from magi_compiler.kernels.cuda.cubins import TritonKernel
from magi_compiler.kernels.operations import Attention, GpuAttention

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 2e-5}


def bound(dtype, mask_dtype, widths, queries, is_causal=False, scale=None, false_bias=-math.inf, capability=90):
    """The kernels that take such operands, but for the reference, each with its function."""
    attention = Attention(dtype, mask_dtype, (0, 2, 1, 3), is_causal, scale)
    operation = GpuAttention(attention, widths, queries, false_bias, capability)
    _, *kernels = registry.offered(operation, gpu_libraries()).values()
    assert kernels
    return {kernel: kernel.bind(operation) for kernel in kernels}


def assert_exact(q, k, v, mask=None, is_causal=False, scale=None, false_bias=-math.inf, by_aten=False):
    mask_dtype, widths = None if mask is None else mask.dtype, (k.size(3), v.size(3))
    mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
    with sdpa_kernel(SDPBackend.MATH if by_aten else []):
        functions = bound(q.dtype, mask_dtype, widths, q.size(2), is_causal, scale, false_bias).values()
        results = [attend(q, k, v, mask) for attend in functions]
    q, k, v, bias = (None if each is None else each.cpu().double() for each in (q, k, v, mask))
    bias = torch.zeros_like(bias).where(mask.cpu(), false_bias) if mask_dtype is torch.bool else bias
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, scale=scale, enable_gqa=True)
    for found in results:
        assert found.transpose(1, 2).is_contiguous()
        tolerance = TOLERANCES[found.dtype]
        torch.testing.assert_close(found.cpu().double(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def operands(queries, keys, batch=1, heads=(4, 2), widths=(16, 16), dtype=torch.bfloat16):
    """The keys and values have spare capacity, which is full of NaN."""
    q = torch.randn(batch, queries, heads[0], widths[0], dtype=dtype, device="cuda").transpose(1, 2)
    k, v = (torch.full((batch, heads[1], keys + 3, each), math.nan, dtype=dtype, device="cuda") for each in widths)
    return q, k[:, :, :keys].normal_(), v[:, :, :keys].normal_()


def random_mask(*sizes):
    return torch.rand(sizes, device="cuda") < 0.7


def band(queries, keys, back=math.inf):
    """The causal mask for the last queries of a text, each of which sees this far back."""
    distance = torch.arange(keys - queries, keys, device="cuda")[:, None] - torch.arange(keys, device="cuda")
    return (distance >= 0) & (distance < back)


@pytest.mark.parametrize("queries", [1, 19])
def test_odd_sizes_and_broadcast_masks(queries):
    for batch, heads, keys in ((1, (1, 1), 1), (2, (6, 2), 37), (1, (17, 1), 131), (2, (2, 2), 523)):
        given = operands(queries, keys, batch, heads)
        for sizes in ((batch, 1, queries, keys), (heads[0], 1, keys), (queries, keys)):
            assert_exact(*given, random_mask(*sizes))
    q, k, v = operands(queries, 20, widths=(24, 32))
    assert_exact(q[..., 8:], k[:, :, :1, :16].expand(-1, -1, 20, -1), v[..., 16:], random_mask(queries, 21)[:, 1:])


@pytest.mark.parametrize("queries", [3, 16])
def test_operands_that_cannot_be_read_as_they_are_go_to_aten(queries):
    (q, k, v), mask = operands(queries, 20, batch=2), random_mask(queries, 20)
    wide = operands(queries, 20, batch=2, widths=(17, 32))
    for given in (
        (wide[0][..., :16], k, v, mask),
        (q, k, wide[2][..., 4:20], mask),
        (q, wide[2][..., ::2], v, mask),
        (q, k[:1], v[:1], mask),
        (q, k, v, random_mask(20, queries).T),
        (q, k, v, mask[:, :1]),
    ):
        assert_exact(*given, by_aten=True)
    (attend, *_), mask = bound(q.dtype, torch.bool, (16, 16), queries).values(), mask[None, None]
    for given in (
        (q, k, v[:, :, :9], mask),
        (q, k, v, mask[..., :9]),
        (q, k, v, mask[:, :, :2]),
        (q[:, :3], k, v, mask),
    ):
        with sdpa_kernel(SDPBackend.MATH), pytest.raises(RuntimeError):
            attend(*given)


@pytest.mark.parametrize(("queries", "dtype"), [(5, torch.float32), (150, torch.float16)])
def test_causal_with_other_widths_and_a_scale(queries, dtype):
    for keys in (3, queries, 290):
        assert_exact(*operands(queries, keys, heads=(2, 1), widths=(24, 8), dtype=dtype), is_causal=True, scale=0.7)


def test_flash_is_causal_only_where_its_corner_is_eagers():
    assert_exact(*operands(16, 16), is_causal=True, scale=0.7)
    assert_exact(*operands(16, 20), is_causal=True, by_aten=True)
    assert_exact(*operands(16, 20, widths=(136, 136)))


def test_one_query_with_no_mask_or_an_additive_one():
    given, lowest = operands(1, 400, batch=4), torch.finfo(torch.bfloat16).min
    assert_exact(*given)
    bias = torch.randn(4, 4, 1, 400, dtype=torch.bfloat16, device="cuda")
    bias[0], bias[1], bias[2, :, :, :300], bias[3, 0, 0, 7] = -math.inf, lowest, -math.inf, math.inf
    assert_exact(*given, bias)


@pytest.mark.parametrize("false_bias", [-math.inf, -65504.0])
@pytest.mark.parametrize("queries", [2, 140])
def test_masks_that_hide_whole_tiles_and_rows(queries, false_bias):
    given, at = operands(queries, 270, heads=(2, 1)), torch.arange(270, device="cuda")
    causal = band(queries, 270)
    for mask in (causal, band(queries, 270, 150), causal & (at >= 200), causal & (at // 64 != 1), causal & (at < 0)):
        assert_exact(*given, mask, false_bias=false_bias)
    assert_exact(*given, at[None] >= 0, false_bias=false_bias)


@pytest.mark.parametrize("queries", [1, 20])
def test_nan_and_infinities_spread_even_from_hidden_keys(queries):
    q, k, v = operands(queries, 300, heads=(6, 6))
    k[0, 0, 290, 1], v[0, 1, 290, 2], v[0, 2, 5, 3], k[0, 3, 5, 4], q[0, 4, 0, 5] = (math.nan, math.inf) * 2 + (
        math.nan,
    )
    q[0, 5] *= 1e6
    k[0, 5] *= 1e6
    mask = (torch.arange(300, device="cuda") < 100).repeat(6, queries, 1)
    mask[4] = False
    assert_exact(q, k, v, mask)


def test_splits_on_several_streams_and_in_replays():
    q, k, v = operands(1, 600)
    mask, (attend,) = random_mask(1, 1, 1, 600), bound(torch.bfloat16, torch.bool, (16, 16), 1).values()
    expected, graph, results = attend(q, k, v, mask), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        replayed = attend(q, k, v, mask)
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
        graph.replay()
        results.append(replayed.clone())
        replayed.zero_()
        with torch.cuda.stream(stream):
            results.append(attend(q, k, v, mask))
    torch.cuda.synchronize()
    assert all(torch.equal(each, expected) for each in results)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_no_spills(capability):
    cases = [(1, 64, torch.bool), (1, 128, None), (1, 256, torch.bfloat16), (1024, 64, torch.bool)]
    for queries, width, mask in (*cases, (1024, 128, torch.bool), (1024, 64, None)):
        for kernel in bound(torch.bfloat16, mask, (width, width), queries, mask is None, capability=capability):
            if isinstance(kernel, TritonKernel):
                assert_builds_without_spills(kernel, [capability])
