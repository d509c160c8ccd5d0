"""Our attention kernel against float64, beside eager's own error, for each width of vector."""

import itertools
import math
import random

import pytest
import torch
from torch.nn import functional as F

from magi_compiler.kernels import registry
from magi_compiler.kernels.operations import Attention, AttentionBackward, AttentionForward

INF, NAN = math.inf, math.nan
DTYPES = [torch.float32, torch.bfloat16]


def fused(library, q, k, v, mask=None, is_causal=False, scale=None, may_decline=False):
    order = (0, 2, 1, 3) if q.dim() == 4 else tuple(range(q.dim()))
    operation = Attention(q.dtype, None if mask is None else mask.dtype, order, is_causal, scale)
    function = registry.offered(operation, library(Attention))["fused"].bind(operation)
    if not may_decline:
        function.reference = lambda *operands: pytest.fail("the kernel declined")
    return function(q, k, v, mask)


def eager(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.dim() > 2, **options)


def widened(tensor):
    return tensor.double() if tensor is not None and tensor.is_floating_point() else tensor


def check(library, *operands, rounding=8e-7, **options):
    exact, found = eager(*map(widened, operands), **options), fused(library, *operands, **options)
    allowed = 4 * (eager(*operands, **options) - exact).abs().max() + rounding * operands[2].abs().max()
    assert found.shape == exact.shape and found.dtype == operands[0].dtype
    assert (found - exact).abs().max() <= allowed, ([each.shape for each in operands if each is not None], options)


def operands(queries, keys, width=8, heads=2, group=1, batch=1, dtype=torch.float32):
    shapes = [(heads * group, queries), (heads, keys), (heads, keys)]
    return [torch.randn(batch, *each, width).to(dtype) for each in shapes]


def in_any_layout(tensor, draw):
    """The same values, with the dims in any order in memory, and with gaps that hold what must not be read."""
    if draw.random() < 0.3:
        return tensor
    order = draw.sample(range(tensor.dim() - 1), tensor.dim() - 1)
    order.insert(len(order) if draw.random() < 0.8 else 0, tensor.dim() - 1)
    spaced = tensor.new_full([tensor.size(dim) + 1 for dim in order], NAN if tensor.is_floating_point() else True)
    return spaced[(slice(1, None),) * tensor.dim()].movedim(tuple(range(tensor.dim())), order).copy_(tensor)


def any_mask(shape, dtype, draw):
    queries, keys = shape[2:]
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    seen = draw.choice([torch.rand(shape) < 0.7, distance <= 0, distance.abs() < 20, distance > -9, distance < INF])
    seen = seen.expand(shape)[tuple(slice(draw.choice([1, None, None])) for _ in shape)]
    seen = seen[0, 0] if draw.random() < 0.2 else seen
    if dtype is torch.bool:
        return seen
    return (torch.randn(seen.shape) * draw.choice([0, 1])).masked_fill(~seen, -INF).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_odd_sizes_layouts_and_masks(library, dtype):
    draw = random.Random(0)
    for _ in range(120):
        queries, keys = draw.choice([1, 1, 2, 5, 9, 17, 24, 49, 150]), draw.choice([1, 3, 16, 31, 128, 129, 300, 530])
        sizes = [draw.choice(each) for each in ([1, 5, 16, 20, 64], [1, 2], [1, 1, 2, 3], [1, 2])]
        q, k, v = operands(queries, keys, *sizes, dtype)
        v = v if draw.random() < 0.7 else torch.randn(*v.shape[:-1], draw.choice([1, 7, 32])).to(dtype)
        kind = draw.choice([None, "causal", torch.bool, torch.bool, dtype, torch.float32])
        masks = [any_mask((*q.shape[:-1], keys), kind, draw)] if isinstance(kind, torch.dtype) else []
        given = [in_any_layout(each, draw) for each in (q, k, v, *masks)]
        check(library, *given, is_causal=kind == "causal", scale=draw.choice([None, 0.5, *[-0.2, 0.0] * len(masks)]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_few_queries_on_a_cache_with_spare_capacity(library, dtype):
    """The spare part holds NaN, which shows if it is read. Some sequences are mostly padding."""
    for queries, keys, width, heads, group, batch in [
        (1, 2081, 64, 3, 3, 1),
        (1, 30000, 16, 1, 1, 1),
        (1, 290, 80, 4, 7, 6),
        (3, 77, 128, 2, 4, 2),
    ]:
        q, k, v = operands(queries, keys + 9, width, heads, group, batch, dtype)
        k[:, :, keys:] = v[:, :, keys:] = torch.nan
        mask = torch.arange(keys) >= torch.randint(keys, (batch, 1, 1, 1))
        check(library, q, k[:, :, :keys], v[:, :, :keys], mask)


def test_one_wide_head_fewer_dims_and_broadcast_keys(library):
    check(library, *operands(200, 140, width=512, heads=1))
    q, k, v = operands(30, 20, batch=2)
    check(library, q[0], k[0], v[0], torch.rand(30, 20) < 0.5)
    check(library, q[0, 0], k[0, 0], v[0, 0], is_causal=True)
    check(library, q, k[:1].expand_as(k), v[:, :, :1].expand_as(v))


@pytest.mark.parametrize("queries", [2, 40])
def test_scores_of_any_size(library, queries):
    q, k, v = operands(queries, 300)
    rounding = 2e-5  # that of a score in the hundreds, which eager may happen to escape
    for factor in (1e-20, 30, 1e6):
        check(library, q * factor, k, v, rounding=rounding)
    rising = k.abs() * torch.linspace(-40, 40, 300)[:, None]  # a new maximum in each block
    check(library, q.abs(), rising, v * 1e10, rounding=rounding)


@pytest.mark.parametrize("queries", [2, 40])
def test_a_row_that_sees_no_key_is_as_in_eager(library, queries):
    q, k, v = operands(queries, 300)
    seen = torch.rand(queries, 300) < 0.5
    seen[1] = False
    for mask in (seen, torch.zeros_like(seen), torch.where(seen, 0, -INF)):
        assert not fused(library, q, k, v, mask)[:, :, 1].any()
        check(library, q, k, v, mask)
    lowest = torch.where(seen, 0, torch.finfo().min)  # which hides nothing from a row that has only it
    torch.testing.assert_close(fused(library, q, k, v, lowest), eager(q, k, v, lowest))


@pytest.mark.parametrize("queries", [2, 150])
def test_nan_and_infinity_are_where_eager_has_them(library, queries):
    padding = torch.arange(300)[None] < 100
    kinds = [{}, {"is_causal": True}, {"mask": padding}, {"mask": torch.zeros_like(padding)}]
    for options, operand, token, value in itertools.product(kinds, range(3), (0, -1), (NAN, INF, -INF, 3e38)):
        given = operands(queries, 300, heads=1)
        given[operand][0, 0, token, 3] = value
        found = fused(library, *given, **options, may_decline=True)
        torch.testing.assert_close(found, eager(*given, **options), equal_nan=True, rtol=1e-4, atol=1e-5)
    given = operands(queries, 300)
    found = fused(library, *given, is_causal=True, scale=-1.0, may_decline=True)
    torch.testing.assert_close(found, eager(*given, is_causal=True, scale=-1.0), equal_nan=True)
    for value in (NAN, INF):
        given = [*operands(queries, 300), torch.where(padding, 0, -INF)]
        given[3][0, 290] = value
        torch.testing.assert_close(fused(library, *given, may_decline=True), eager(*given), equal_nan=True)


def test_it_leaves_empty_and_unequal_operands_to_eager(library):
    q, k, v = operands(9, 9, batch=2)
    for given in (operands(0, 9), operands(9, 0), operands(9, 9, batch=0), (q, k[:1], v[:1]), (q, k[:, :1], v)):
        torch.testing.assert_close(fused(library, *given, may_decline=True), eager(*given))
    with pytest.raises(RuntimeError):
        fused(library, q, k, v, torch.ones(9, 8, dtype=torch.bool), may_decline=True)


@pytest.mark.parametrize("queries", [1, 200])
def test_the_number_of_threads_changes_no_bit(library, queries):
    given, before, found = operands(queries, 1000, width=32, heads=1, group=3), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.append(fused(library, *given))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(found[0], each) for each in found)


def trained(library, name, q, k, v, mask, gradient, is_causal=False, may_decline=False):
    """The result, the logsumexp and the three gradients, from the kernels of this name."""
    attention = Attention(q.dtype, None if mask is None else mask.dtype, (0, 1, 2, 3), is_causal, None)
    forward, backward = (
        registry.offered(kind(attention), library(kind))[name].bind(kind(attention))
        for kind in (AttentionForward, AttentionBackward)
    )
    if not may_decline:
        forward.reference = backward.reference = lambda *operands: pytest.fail("the kernel declined")
    kept = forward(q, k, v, mask)
    return *kept, *backward(q, k, v, mask, gradient, *kept)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients(library, dtype):
    draw = random.Random(0)
    for _ in range(40):
        queries, keys = draw.choice([1, 5, 17, 24, 49, 150]), draw.choice([1, 3, 31, 128, 129, 300])
        sizes = [draw.choice(each) for each in ([1, 5, 16, 32, 40, 64], [1, 2], [1, 3], [1, 2])]
        q, k, v = operands(queries, keys, *sizes, dtype)
        kind = draw.choice([None, "causal", dtype])
        mask = any_mask((*q.shape[:-1], keys), dtype, draw) if kind is dtype else None
        given = [q, k, v, mask, torch.randn_like(q)]
        exact = trained(library, "ATen", *map(widened, given), kind == "causal")
        eagers = trained(library, "ATen", *given, kind == "causal")
        given = [each if each is None else in_any_layout(each, draw) for each in given]
        for found, theirs, right in zip(
            trained(library, "fused", *given, kind == "causal"), eagers, exact, strict=True
        ):
            allowed = 4 * (theirs - right).abs().max() + 8 * torch.finfo(dtype).eps * max(1, right.abs().max())
            assert found.dtype == theirs.dtype and (found - right).abs().max() <= allowed, (q.shape, k.shape, kind)


def test_gradients_are_nan_where_eagers_are(library):
    for operand, value in itertools.product((0, 1, 2, 3, 4), (NAN, INF)):
        q, k, v = operands(30, 200)
        given = [q, k, v, torch.where(torch.arange(200) < 20, 0, -INF).repeat(1, 1, 30, 1), torch.randn_like(q)]
        given[operand][0, 0, -1, -1] = value
        found = trained(library, "fused", *given, may_decline=True)
        torch.testing.assert_close(found, trained(library, "ATen", *given), equal_nan=True, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("column", [4, 5])
@pytest.mark.parametrize("position", range(3))
def test_either_half_of_a_pair_of_bfloat16_is_looked_at(library, position, column):
    given = operands(40, 40, dtype=torch.bfloat16)
    given[position][0, 0, 7, column] = 2.0**60
    with pytest.raises(pytest.fail.Exception, match="declined"):
        fused(library, *given)
