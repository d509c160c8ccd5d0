"""Inputs on which Inductor's own code differs from eager. Each must be right without the check of pieces."""

import math
import signal

import pytest
import torch
import torch.nn.functional as F
from support import compiled_only
from torch.utils._pytree import tree_leaves, tree_map_only

from magi_compiler import magi_compile

EXACTLY = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def unchecked(inductor, monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_CHECK_PIECES", "0")


def call_each(functions, arguments):
    return {name: function(*arguments[name]) for name, function in functions.items()}


def copies(tensors):
    return tree_map_only(torch.Tensor, lambda each: each.detach().clone().requires_grad_(each.requires_grad), tensors)


def outcome(call, cases):
    """For each case, its result, its arguments as the call leaves them, and their gradients."""
    arguments = {name: copies(case[1:]) for name, case in cases.items()}
    results = call({name: case[0] for name, case in cases.items()}, arguments)
    if differentiable := [each for each in tree_leaves(results) if each.requires_grad]:
        weights = [torch.arange(each.numel()).remainder(5).view(each.shape).to(each) for each in differentiable]
        torch.autograd.backward(differentiable, weights)
    return {name: (results[name], each, [tensor.grad for tensor in each]) for name, each in arguments.items()}


def agree(cases, **tolerances):
    """Each case is a function and its arguments. One compile serves them all. Returns both outcomes and the report."""
    target = magi_compile(call_each, dynamic_arg_dims={})
    actual, expected = outcome(target, cases), outcome(call_each, cases)
    torch.testing.assert_close(actual, expected, **{"rtol": 1e-4, "atol": 1e-4, "equal_nan": True, **tolerances})
    return actual, expected, compiled_only(target)


def channels_last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def padded_product(image):
    active = F.gelu(image)
    column = F.pad(active.permute(3, 2, 1, 0), (0, 0, 0, 27), value=0.25)
    return F.pad(active, (0, 0, 0, 0, 0, 27), value=0.25) @ column


def centred_rows(table, gain, shift):
    picked = table[..., 5]
    size = F.softplus(picked) + 0.01
    mixed = torch.lgamma(size + shift) + torch.erf(picked * gain) + torch.xlogy(size, F.softplus(gain) + 0.01)
    return torch.stack([mixed - mixed.mean(-1, keepdim=True), size, picked], -1)


def extremes(values):
    return values.min(), values.max(), values.argmin(), values.argmax(), values.amin(-1), values.amax(0), *values.min(1)


def test_loops():
    cases = {
        "a ragged last tile": (padded_product, channels_last(1, 8, 35, 35)),
        "rows that share a vector": (centred_rows, torch.randn(6, 16, 11), torch.randn(6, 16), torch.rand(16)),
        "a position in a transposed sum": (lambda x: x.sum(2).argmin(), torch.randn(16, 5, 5).transpose(0, 1)),
        "the first false": (lambda x: [*(x > 0).min(-1), *(x > 0).max(-1), *(x > 0).min(0)], torch.randn(21, 19)),
        "any of bytes": (lambda x: (x.any(0), x.any(), x.all(1)), torch.randint(2, (3, 20), dtype=torch.uint8)),
        "floats summed as bytes": (lambda x: x.sum(0, dtype=torch.int8), torch.rand(40, 137) * 170),
        "positive bytes": (extremes, torch.randint(40, 250, (20, 37), dtype=torch.uint8)),
        "negative bytes": (extremes, torch.randint(-120, -3, (20, 48), dtype=torch.int8)),
    }
    agree(cases)


def test_reversed_repeats_with_dynamic_sizes():
    function = magi_compile(
        lambda x: (x.t() + 1).flatten().repeat_interleave(2).flip(0), dynamic_arg_dims={"x": [0, 1]}
    )
    for x in (torch.randn(3, 3), torch.randn(5, 5)):
        assert torch.equal(function(x), function.original(x))
    compiled_only(function, traces=1)


def snapshot(scatter, overwrite):
    def function(state, fresh):
        result = scatter(state, fresh)
        overwrite(state)
        return result

    return function, torch.randn(7, 7), torch.randn(7)


def shifted(shift):
    def function(cache, slots, fresh):
        cache[slots] = fresh
        shift(cache)
        return cache.sum(1)

    return function, torch.randn(6, 6), torch.tensor([0, 4]), torch.randn(2, 6)


def scattered_twice(state, fresh):
    first = state.select_scatter(fresh, 0, 1)
    state.copy_(first.select_scatter(fresh, 1, 2))
    return first


def moved_to_another(state, other):
    other.copy_(state.select_scatter(other[0], 0, 1))
    state.zero_()
    return other + 1


def test_writes():
    cases = {
        "a slice": snapshot(lambda x, y: x.slice_scatter(y[:, None], 1, 2, 3), torch.Tensor.zero_),
        "a view of a row": snapshot(lambda x, y: x.select_scatter(y, 0, 3).t(), lambda x: x.fill_(2)),
        "a diagonal": snapshot(lambda x, y: x.diagonal_scatter(x.diagonal()), lambda x: x.fill_(2)),
        "indices": snapshot(lambda x, y: x.index_put((y[:1].abs().long() % 7,), y), torch.Tensor.zero_),
        "twice": (scattered_twice, torch.randn(7, 7), torch.randn(7)),
        "to another": (moved_to_another, torch.randn(7, 7), torch.randn(7, 7)),
        "shifted": shifted(lambda x: x[1:].copy_(x[:-1].clone())),
        "flipped": shifted(lambda x: x.copy_(x.flip(0))),
        "through a view": (lambda x: x.neg_().flatten().copy_(x.flatten().flip(0)) + 1, torch.randn(5, 5)),
        "through windows": (lambda x: x.unfold(0, 2, 2)[1:].mul_(2).sum() + x, torch.randn(7, 3)),
        "from itself": (
            lambda x, at: x.index_put_((at,), (x.flatten() * 2).flip(0).view(5, 5)) + 1,
            torch.randn(5, 5),
            torch.randperm(5),
        ),
        "transposed": shifted(lambda x: x.copy_(x.t().clone())),
    }
    agree(cases)


def ties(scaled):
    return scaled == scaled.amax(-1, keepdim=True), scaled - scaled.amax(-1, keepdim=True) >= 0, scaled.argmax(-1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_decisions_see_eagers_rounding(dtype):
    def scores(needs_grad=False):
        return torch.randn(6, 50).to(dtype).requires_grad_(needs_grad)

    cases = {
        "ties": (lambda x: ties(x / 5.3), scores()),
        "steps": (lambda x, y: [(x * 40 + y).floor(), (x * 40 * y).long(), x * y > 0.25], scores(), scores()),
        "constants": (
            lambda x: (x.clamp(max=0.3) == torch.full_like(x, 0.3), (torch.arange(250, 300) + x * 0).long()),
            scores(),
        ),
        "an overflow": (lambda x: (x * 300 * 300).isinf(), scores()),
        "the gradient of a maximum": (lambda x, y: (x * y + y).amax(-1), scores(True), scores()),
    }
    agree(cases, **EXACTLY)


@pytest.mark.parametrize("dtype, hiding", [(torch.float16, -65504), (torch.bfloat16, -10000)])
def test_a_mask_rounds_the_scores_of_a_hidden_row_away(dtype, hiding):
    scores, mask = torch.randn(4, 16).to(dtype), torch.full((4, 16), hiding, dtype=dtype).triu(-1)
    scores[1, :2] = torch.tensor([-40, 40])  # in float16, the one overflows and the other survives
    cases = {
        "softmax": (
            lambda x, mask: F.softmax(x * 0.5 + mask, -1, dtype=torch.float32),
            scores.clone().requires_grad_(),
            mask,
        ),
        "in place": (lambda x, mask: (x * 2).add_(mask.float()).log_softmax(-1), scores, mask),
        "through other ops": (lambda x, mask: ((x - -mask).view(2, 2, 16) / 2).softmax(-1), scores, mask),
    }
    agree(cases, rtol=0.01, atol=0.01)


def test_a_norm_in_bfloat16_is_not_rounded_step_by_step():
    def block(x, scale):
        return (F.silu(x * scale) * x).softmax(-1)

    *_, report = agree({"block": (block, *torch.randn(2, 4, 64).bfloat16())}, atol=0.01)
    source = report.variants[0].pieces[0].texts["generated code"]
    assert source.count("convert<at::BFloat16") <= 1  # for the store


def test_a_window_that_is_larger_than_its_image_is_not_walked():
    cases = {
        "larger": (lambda x: F.avg_pool2d(x + 1, 64, ceil_mode=True), channels_last(2, 3, 7, 7)),
        "smaller": (lambda x: F.avg_pool2d(x + 1, 6, ceil_mode=True), channels_last(2, 3, 7, 7)),
    }
    *_, report = agree(cases)
    assert report.variants[0].pieces[0].texts["generated code"].count("aten.avg_pool2d.default(") == 1


def test_the_cpu_adds_nothing_atomically():
    index, rows = torch.randint(9, (5000,), dtype=torch.int32), torch.randn(5000, 16)
    image = channels_last(2, 16, 24, 24).requires_grad_()
    cases = {
        "rows": (lambda table, *more: (table * 2).index_add_(0, *more), torch.randn(9, 16), index, rows),
        "embedding": (lambda at, table: F.embedding(at, table, 3), index, torch.randn(9, 16, requires_grad=True)),
        "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), image),
        "nearest": (lambda x: F.interpolate(x, (30, 48)), image),
        "grid": (lambda x, at: F.grid_sample(x, at, align_corners=False), image, torch.randn(2, 5, 7, 2)),
    }
    code = "".join(text for piece in agree(cases)[2].variants[0].pieces for text in piece.texts.values())
    assert "atomic_add" not in code and "aten.grid_sampler_2d.default(" in code


@pytest.mark.slow
def test_long_rows_are_not_rearranged_element_by_element():
    image = torch.randn(2, 8, 64, 64)
    cases = {
        "reflect": (lambda x: F.pad(x, (3, 1, 0, 2), mode="reflect"), image),
        "circular": (lambda x: F.pad(x, (3, 0, 1, 2), mode="circular"), image.clone().requires_grad_()),
        "flip": (lambda x: x.flip(1, -1), image),
        "flat roll": (lambda x: x.roll(5), image),
        "whole rows": (lambda x: x.roll((3, 3), (1, 2)) + 1, image),
        "a computed value": (lambda x: (x + 1).roll(3, 3), image),
    }
    pieces = agree(cases)[2].variants[0].pieces
    code = "".join(text for piece in pieces for title, text in piece.texts.items() if title.startswith("generated"))
    calls = [code.count(f"= torch.ops.aten.{name}.default(") for name in ("reflection_pad2d", "flip", "roll")]
    assert calls == [1, 1, 1] and "slice_scatter" not in code


@pytest.mark.slow
def test_the_backward_of_cross_entropy_sums_no_row():
    def mean_loss(*args):
        return F.pad(F.cross_entropy(*args)[None], (1, 0))  # since `outcome` gives the first element no gradient

    logits, target, weight = torch.randn(5, 37), torch.tensor([3, -100, 36, 0, 3]), torch.rand(37)
    logits[1, 2], logits[2, 5] = math.nan, -math.inf
    image, classes = torch.randn(2, 37, 3, 3, requires_grad=True), torch.randint(4, (2, 3, 3))
    cases = {
        "weighted": (mean_loss, logits.requires_grad_(), target, weight),
        "all ignored": (mean_loss, logits, torch.full((5,), -100)),
        "pixels": (lambda x, at: F.cross_entropy(x, at, ignore_index=2, reduction="none"), image, classes),
        "another dim": (lambda x, at: F.nll_loss(x.log_softmax(0), at, reduction="none"), image, classes),
    }
    pieces = agree(cases)[2].variants[0].pieces
    assert "float tmp_acc" not in "".join(piece.texts["generated backward"] for piece in pieces)  # an accumulator


def test_the_backward_of_gelu_shares_its_exponential():
    values = torch.cat([torch.linspace(-15, 15, 301), torch.tensor([-0.0, 1e30, math.nan])])
    report = agree({"gelu": (F.gelu, values.requires_grad_())}, rtol=1e-5, atol=4e-6)[2]
    (piece,) = report.variants[0].pieces
    assert "(-0.5)" not in "".join(piece.texts.values())  # the factor in the usual `exp(x * x * -0.5)`


def test_index_add_refuses_rows_that_are_narrower_than_the_table():
    def added(table, index, rows):
        return table.index_add(0, index, rows)

    target = magi_compile(added, dynamic_arg_dims={"table": 1, "rows": 1})
    table, index, rows = torch.randn(5, 7), torch.tensor([0, 2, 2]), torch.randn(3, 7)
    torch.testing.assert_close(target(table, index, rows), added(table, index, rows))
    compiled_only(target)
    with pytest.raises(RuntimeError, match="as long as"):
        target(table, index, torch.randn(3, 6))


def test_gradients_of_pooling_and_resizing():
    def image(*shape):
        return channels_last(*shape).requires_grad_()

    cases = {
        "1-d average": (lambda x: F.avg_pool1d(x, 3, 2, ceil_mode=True), image(2, 3, 8)),
        "2-d average": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), image(2, 3, 8, 6)),
        "3-d average": (lambda x: F.avg_pool3d(x, 3, 2, ceil_mode=True), image(1, 2, 4, 6, 8)),
        "adaptive": (lambda x: F.adaptive_max_pool3d(x, (3, 4, 2)), image(2, 3, 6, 8, 8)),
        "fractional": (
            lambda x, at: F.fractional_max_pool2d(x, 2, (3, 4), _random_samples=at),
            *(image(2, 3, 7, 9), torch.rand(2, 3, 2)),
        ),
        "a kept side": (lambda x: F.interpolate(x, scale_factor=(1.2, 2.0)), image(1, 2, 4, 5)),
        "a doubled side": (lambda x: F.interpolate(x, scale_factor=2.2), image(1, 2, 4, 3)),
        "bilinear": (lambda x: F.interpolate(x, scale_factor=(1.2, 1.5), mode="bilinear"), image(1, 5, 4, 5)),
        "linear": (lambda x: F.interpolate(x, scale_factor=1.1, mode="linear"), image(1, 2, 6)),
        "bytes": (
            lambda x: F.interpolate(x, (9, 11), mode="bilinear"),
            torch.randint(256, (1, 3, 5, 7), dtype=torch.uint8),
        ),
    }
    agree(cases)


def attention(queries=(0, 1, 2, 3), keys=((0, 1, 3, 2),), values=(0, 1, 2, 3), dim=-1, scale=lambda x: x / 3.0):
    def moved(tensor, order):
        return tensor if order == (0, 1, 2, 3) else tensor.permute(order)

    def function(q, k, v):
        for order in keys:
            k = k.permute(order)
        return scale(moved(q, queries) @ k).softmax(dim) @ moved(v, values)

    return function, *torch.randn(3, 8, 8, 8, 8)


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_true_attention_is_fused(trains):
    heads, swap = (0, 2, 1, 3), (0, 1, 3, 2)
    true = [attention(), attention(dim=3, scale=lambda x: x * 0.2), attention(heads, (heads, swap), heads)]
    others = [
        attention(dim=-2),
        attention(heads, ((0, 2, 3, 1),), heads, scale=lambda x: x * 0.25),
        attention(heads, ((1, 2, 0, 3), swap), heads),
        attention((2, 1, 0, 3), ((2, 1, 0, 3), swap), (2, 1, 0, 3)),
        attention(heads, (heads, swap), swap),
    ]
    cases = {str(n): (f, *(each.requires_grad_(trains) for each in qkv)) for n, (f, *qkv) in enumerate(true + others)}
    *_, report = agree(cases)
    forwards = [
        text for piece in report.variants[0].pieces for name, text in piece.texts.items() if "generated" in name
    ]
    assert sum(each.count("aten._scaled_dot_product_flash_attention_for_cpu.default(") for each in forwards) == len(
        true
    )


def test_special_values():
    sizes = [0, 1e-30, 1e-8, 1e-4, 0.3, 0.6, 1, 2, 3, 200, 300.5, 7e4, 3e9, 1e30, math.inf]
    values = torch.tensor([*sizes, *(-float(each) for each in sizes), math.nan, math.nan])
    left, right = values.repeat_interleave(32), values.repeat(32)
    functions = {
        **{each.__name__: each for each in (torch.erf, torch.acosh, F.relu6, F.softshrink)},
        "clamps": lambda x: (x.clamp(min=0), x.clamp(max=0)),
        "times zero": lambda x: x * 0,
        "a root": lambda x: x**-0.5,
        "short sums": lambda x: (x[:, None].sum(1), torch.stack([x, x]).mean(0)),
        "casts": lambda x: [x.to(each) for each in (torch.int8, torch.uint8, torch.int32, torch.int64)],
    }
    functions["a running sum"] = lambda x: torch.full_like(x, 2.5, dtype=torch.int64).cumsum(0)
    functions["casts of constants"] = lambda x: [torch.full_like(x, each).int() for each in (math.inf, 1e10, -2.5)]
    cases = {name: (function, values) for name, function in functions.items()}
    cases["divisions"] = (lambda x, y: (x // y, x % y), left, right)
    cases["far from 0"] = (lambda x: (x.var(-1), *torch.var_mean(x, 1, correction=0)), torch.randn(4, 5000) + 1e5)
    cases["huge and tiny"] = (
        lambda x: (x.std(-1), *torch.std_mean(x[0])),
        torch.rand(2, 50) * torch.tensor([[1e30], [1e-30]]),
    )
    actual, expected, _ = agree(cases, rtol=2e-6, atol=0)
    for name in cases:
        for mine, theirs in zip(tree_leaves(actual[name][0]), tree_leaves(expected[name][0]), strict=True):
            assert torch.equal(mine[theirs == 0].signbit(), theirs[theirs == 0].signbit()), name


def test_atens_checks_of_values_are_kept():
    x, ones, good = torch.rand(4, 20), torch.ones(4, dtype=torch.long), torch.tensor([0, 3, 2, 1])
    negative, large = torch.tensor([0, -1, 2, 1]), torch.tensor([0, 25, 2, 1])
    checked = {  # with the last argument that each takes, and one that it refuses
        "an input": (F.binary_cross_entropy, x, x, x * 9),
        "a target": (lambda x, y: F.binary_cross_entropy(y, x), x, x, -x),
        "index_select": (lambda x, at: x.index_select(0, at), x, good, negative),
        "index_add": (lambda x, at: x.index_add(0, at, x), x, good, negative),
        "index_copy": (lambda x, at: x.index_copy(0, at, x), x, good, negative),
        "scatter": (lambda x, at: torch.full((4, 20), 0.5).scatter(1, at[:, None], 1.0), x, good, large),
        "unpooling": (lambda x, at: F.max_unpool1d(x[:2, :2], at.view(2, 2), 2), x, good, negative),
        "repeats": (lambda x, counts: x.repeat_interleave(counts, 0, output_size=4), x, ones, good),
        "a divisor": (lambda x, y: x.div(y, rounding_mode="trunc"), large - 9, negative - 3, good),
    }
    cases = {name: case[:3] for name, case in checked.items()}
    target = magi_compile(call_each, dynamic_arg_dims={})
    torch.testing.assert_close(outcome(target, cases), outcome(call_each, cases))
    for name, (function, first, _, refused) in checked.items():
        for call in (call_each, target):
            with pytest.raises((RuntimeError, IndexError)):
                outcome(call, {**cases, name: (function, first, refused)})
                pytest.fail(f"{name} was taken")
    compiled_only(target, traces=1)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.half().masked_fill(x > 0, -1e9), lambda x: torch.full_like(x, 300, dtype=torch.int8), lambda x: x**-1],
)
def test_a_scalar_that_aten_refuses_is_refused(function):
    for each in (function, magi_compile(function)):
        with pytest.raises(RuntimeError, match="without overflow|negative integer powers"):
            each(torch.arange(3))


def test_arguments_that_are_not_plain_memory():
    function = magi_compile(lambda x: (x * 2 + 1).tanh()[0] + x[1])
    leaf = torch.randn(5, 8, requires_grad=True)
    (zeros,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
    for x in (torch.randn(5, 8, dtype=torch.cfloat).conj().imag, zeros, torch.randn(5, 8), zeros):
        torch.testing.assert_close(function(x), function.original(x))
    compiled_only(function)


def test_arithmetic_on_ints_is_pythons():
    function = magi_compile(lambda x, seed: (x + 1) * (seed * 2654435761 % 1000) + seed % 7 + (-seed) // 5 % 3)
    for seed in (5, 6, 7, 2**33, 2**33 + 1, -(2**40), 2**64 + 3, 8):
        assert torch.equal(function(torch.ones(20), seed), function.original(torch.ones(20), seed)), seed
    assert compiled_only(function).traces <= 4


def test_outputs_have_eagers_strides():
    def transposed():
        return torch.rand(2, 5, 4, 6).transpose(1, 2)

    cases = {
        "logsigmoid": (F.logsigmoid, transposed()),
        "what follows it": (lambda x: (F.logsigmoid(x) * 2, F.logsigmoid(x).view(-1)), transposed()),
        "batch norm": (lambda x: F.batch_norm(x, None, None, training=True), transposed()),
        "padding": (lambda x: F.pad(x, (1, 1) * 3, "replicate") + 1, channels_last(2, 3, 4, 5, 6)),
        "a shuffle": (lambda x: F.channel_shuffle(x, 2), channels_last(2, 4, 3, 5)),
        "a stack": (lambda x: torch.stack([x[0], x[1]]) + 1, transposed()),
        "a slice": (lambda x: x.flatten(1)[:, 3:], transposed()),
        "a write": (lambda x: (x * 2).index_copy_(0, torch.tensor([1, 0]), x), transposed()),
        "a scatter": (lambda x: x[::2].select_scatter(x[1] + 1, 0, 0), torch.rand(5, 4)),
        "put": (lambda x: x.put(torch.tensor([1]), torch.ones(1)), transposed()),
    }
    actual, expected, _ = agree(cases)
    for name in cases:
        strides = [[each.stride() for each in tree_leaves(found[name][0])] for found in (actual, expected)]
        assert strides[0] == strides[1], name


def test_a_kernel_builds_in_a_process_that_ignores_sigchld():
    """The light header fails on this kernel, which the compiler's exit code does not tell."""
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        agree({"a cast": (lambda x: (x * 3.125).bfloat16(), torch.ones(3, 40))})
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_two_bfloat16_biases_with_the_same_gradient():
    def parallel_branches(x, left, right, left_bias, right_bias):
        return (F.linear(x, left, left_bias) + F.linear(x.tanh(), right, right_bias) + x).sin()

    shapes = [(2, 9, 40), (40, 40), (40, 40), (40,), (40,)]
    operands = [(torch.randn(shape) / 8).bfloat16().requires_grad_() for shape in shapes]
    agree({"branches": (parallel_branches, *operands)}, rtol=0.03, atol=0.2)


def shifted_columns(x):
    x[:, 1:] = x[:, :-1]


def apart(x):
    x[:, :2] += x[:, 2:4]
    x[:, ::2] = x[:, 1::2]
    x[0] = x[1]
    x[:, -1] *= x[:, 0]
    return x.mul_(x)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x.add_(x.t()),
        lambda x: x.sub_(x[0]),
        lambda x: x.index_add_(0, torch.tensor([1, 0, 3, 2]), x),
        lambda x: x.view(-1).index_put_((torch.tensor([5, 6]),), x[0, :2]),
        lambda x: x[:1].expand(4, 4).add_(1),
        lambda x: torch.neg(x[:-1], out=x[1:]),
    ],
)
def test_a_write_that_overlaps_its_operands_raises(write):
    for function in (write, magi_compile(lambda x: write(x.clone()), dynamic_arg_dims={})):
        with pytest.raises(RuntimeError, match="single memory location"):
            function(torch.rand(4, 4))


def test_an_overlap_that_aten_allows_has_its_result_and_views_that_are_apart_are_compiled():
    actual, expected = torch.arange(24.0).view(4, 6), torch.arange(24.0).view(4, 6)
    magi_compile(shifted_columns)(actual), shifted_columns(expected)
    (target := magi_compile(apart, dynamic_arg_dims={"x": 0}))(actual), apart(expected)
    assert actual.equal(expected) and not any(step.op for step in compiled_only(target).variants[0].steps)
