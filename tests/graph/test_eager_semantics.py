"""Writes, aliases, random numbers and gradients are eager's, also where torch's own compiler differs."""

import collections
import copy
import itertools

import pytest
import torch
from support import agrees, close, compiled_only, settings, wave
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from magi_compiler import Backend, MagiWarning, explain, magi_compile, magi_register_custom_op, register_backend

CALLS = collections.Counter()
OWN_GENERATOR = torch.Generator()


def observe(function, inputs, needs_grad):
    """Results, arguments, which of them share memory, gradients, and the state of the generator after each."""
    inputs = [each.clone().requires_grad_(needs_grad) for each in inputs]
    torch.manual_seed(1), OWN_GENERATOR.manual_seed(1), CALLS.clear()
    results = [each for each in tree_leaves(function(*inputs)) if each is not None]
    addresses = [each.untyped_storage().data_ptr() for each in (*inputs, *results)]
    found = [results, inputs, list(map(addresses.index, addresses)), torch.rand(1)]
    if needs_grad:
        found += [torch.autograd.grad(results[0].square().sum(), inputs, allow_unused=True), torch.rand(1)]
    return [*found, dict(CALLS)]


def same_as_eager(function, *shapes, needs_grad=False, **options):
    inputs = [torch.randn(shape) for shape in shapes]
    compiled = magi_compile(function, **options)
    for _ in range(2):  # the first call of a piece takes another path than the later ones
        close(observe(compiled, inputs, needs_grad), observe(function, inputs, needs_grad))
    return compiled_only(compiled, traces=1)


def name(function):
    return function.__name__


# Writes and aliases


def neutral_arithmetic(x):
    return x / 1.0, x + torch.zeros_like(x), x * torch.ones_like(x), x - 0, x**1


def equal_results(x):
    y = x.sin()
    return y.clone(), y.clone(), y.clone().T, x.cos(), x.cos()


def neutral_arithmetic_before_a_write(x):
    y, z = wave(x + torch.zeros_like(x)), x * torch.ones_like(x)
    w = torch.zeros_like(x) + x
    wave(y)
    w.relu_(), x.add_(1)
    return y, z, w


def written_through_idle_dropouts(x):
    F.dropout(x, 0.3, training=False).mul_(3)
    torch.dropout(x, 0.0, True)[0].add_(1)
    F.alpha_dropout(x, 0.3, training=False).sub_(2)
    return x + 1


def shifted(x):
    x[1:] = x[:-1].clone()
    x[0] = 7


def shifted_intermediate(x):
    y = x @ x
    y[1:] = y[:-1].clone()
    return y @ y


def overwritten_by_its_transpose(x):
    x.copy_(x.T.clone())
    x += x.roll(1, 0)


def rows_put_in_another_order(x):
    y = x @ x
    x[torch.arange(7, -1, -1)] = x.clone()
    return y.index_put((torch.arange(1, 8),), y[:-1]) @ x


def written_by_flags_and_keywords(x):
    y, z, out = x + 1, x - 1, torch.empty_like(x)
    before = wave(y[0]) + wave(z[0])
    F.leaky_relu(y, 0.1, True), F.hardtanh(input=z, inplace=True), torch.add(y, z, out=out)
    return before + wave(out[0]), y[1], z[1]


def statistics_written_by_keyword(x):
    mean, variance = x[0], x[1].abs() + 1
    y = torch.batch_norm(x * 2, None, None, mean, variance, True, 0.5, 1e-5, False)
    return F.batch_norm(y, running_var=variance, running_mean=mean, training=True), variance


@magi_register_custom_op("semantics::differences", mutates_args=["out"])
def differences(source: Tensor, out: Tensor) -> None:
    for index in range(1, len(source)):
        out[index] = source[index] - source[index - 1]


def op_reads_a_copy_of_what_it_writes(x):
    y = x @ x
    differences(x.clone(), x), differences(y.clone(), y)
    return x + y


def long_chain_of_views(x):
    for _ in range(400):
        x = x.view(8, 8).T.T
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        neutral_arithmetic,
        equal_results,
        neutral_arithmetic_before_a_write,
        written_through_idle_dropouts,
        shifted,
        shifted_intermediate,
        overwritten_by_its_transpose,
        rows_put_in_another_order,
        written_by_flags_and_keywords,
        statistics_written_by_keyword,
        op_reads_a_copy_of_what_it_writes,
    ],
    ids=name,
)
def test_writes_and_aliases(function, inductor):
    same_as_eager(function, (8, 8))


HELD = []


@magi_register_custom_op("semantics::hold")
def hold(x: Tensor) -> tuple[Tensor]:
    HELD.extend([x, x * 2])
    return (HELD[-1],)


def then_in_place(x):
    return (hold(x.sin())[0] + 1).cos()


def then_as_another_buffer(x):
    return (hold(x @ x)[0] @ x) @ x @ x


def then_scattered(x):
    y, index = x.sin(), torch.arange(2)
    return hold(y)[0].index_put((index,), x[2:]) @ y.index_put((index,), x[:2])


def as_part_of_a_concatenation(x):
    y = x @ x
    joined = torch.cat([y, x @ x.T])
    return hold(joined[:4])[0], (joined @ x) @ x


@pytest.mark.parametrize(
    "function", [then_in_place, then_as_another_buffer, then_scattered, as_part_of_a_concatenation], ids=name
)
def test_what_an_op_holds_on_to_is_not_overwritten(function, inductor):
    x, compiled, found = torch.randn(4, 4), magi_compile(function, dynamic_arg_dims={}), []
    for each in (compiled, function):
        HELD.clear()
        found.append((each(x), list(HELD)))
    close(*found, atol=1e-4)
    compiled_only(compiled, pieces=1)


def test_a_shape_that_changes_after_an_op_between_pieces():
    def function(x):
        y = x.clone()
        return y.sin(), y.t_()

    compiled = magi_compile(function, config_patch=settings(pass_config={"skip_ops": ["sin"]}))
    close(compiled(x := torch.randn(1, 2)), function(x))
    assert explain(compiled).traces == 1 and not explain(compiled).eager_calls


def test_a_view_whose_index_changes_afterwards():
    def function(table, step):
        row = table[step]
        step += 1
        return row * 2

    compiled, table, step = magi_compile(function), torch.randn(4, 3), torch.tensor(0)
    for expected in table[:2]:
        close(compiled(table, step), expected * 2)
    compiled_only(compiled)


def test_a_float_that_becomes_a_tensor_is_not_baked_in():
    whole, x = settings(fullgraph=True), torch.randn(4)
    compiled = magi_compile(lambda x, scale: x * torch.as_tensor(scale).item() + 1, config_patch=whole)
    for scale in (0.5, 0.75, 1.5, 2.5):
        close(compiled(x, scale), x * scale + 1)
    compiled_only(compiled)


def test_a_long_chain_of_views():
    same_as_eager(long_chain_of_views, (8, 8))


def test_a_copy_of_a_buffer_is_what_backward_uses(inductor):
    def function(x):
        y = x * state.clone()
        state.add_(1)
        return wave(y) + 1

    found = []
    for each in (compiled := magi_compile(function), function):
        state = torch.arange(4.0)
        found.append(observe(each, [torch.ones(4)], needs_grad=True))
    close(*found)
    compiled_only(compiled)


def test_sibling_products_are_not_merged_across_a_write(inductor):
    first, second, activation = nn.Linear(8, 9), nn.Linear(8, 5), nn.LeakyReLU(0.1, inplace=True)

    def function(x):
        hidden = x + 1
        return F.relu(first(hidden), True), second(activation(hidden))

    with torch.no_grad():
        same_as_eager(function, (3, 8), config_patch=settings(frozen_weights=True))


def test_a_number_on_the_left_of_an_augmented_assignment():
    def function(x, total):
        total += x
        total *= x
        return total

    compiled, x = magi_compile(function), torch.randn(4)
    for total in (0.5, 0.25, 0.75):
        close(compiled(x, total), function(x, total))
    compiled_only(compiled, traces=2)


def test_a_zero_factor_ignores_the_addend(inductor):
    def function(a, b):
        nan = torch.where(a[0, 0] == a[0, 0], torch.nan, b[0])
        return (
            torch.addmm(nan, a, b, beta=0),
            torch.addmm(nan, b, b, beta=0.0, alpha=0.5).relu(),
            torch.baddbmm(nan, a[None], b[None], beta=0, alpha=2),
            torch.addmv(nan, b, a[0], beta=0),
        )

    same_as_eager(function, (1, 5), (5, 5))


def test_small_results_keep_their_digits(inductor):
    same_as_eager(lambda x: ((x * 1e-6).expm1() * 1e6, (x * 1e-6).atanh() * 1e6, F.elu(x * 1e-6) * 1e6), (40,))


def test_floor_division_and_sums_of_bytes(inductor):
    def function(x, y, scale):
        small = (x.nan_to_num(0, 0, 0) * 40).long().to(torch.int8)
        quotients = x // 0.1, x // -0.1, x // y, x // 0, x.half() // 0.25, small // 0.1, x // scale, x // len(x)
        quotients += (torch.arange(8).float() // 2, torch.arange(8).float() % 3)  # as in DETR's positions
        return *quotients, small // 3, small.sum(dtype=torch.int8), small[None].sum(1, True, dtype=torch.uint8)

    x = torch.cat([torch.arange(-20, 20) / 4, torch.tensor([torch.inf, torch.nan, -1.0, 1.0])])
    y, compiled = torch.cat([torch.full((42,), 0.3), torch.full((2,), torch.inf)]), magi_compile(function)
    for start, scale in ((0, 0.1), (2, 0.3)):
        close(compiled(x[start:], y[start:], scale), function(x[start:], y[start:], scale), rtol=0, atol=0)
    compiled_only(compiled)


def test_a_cast_and_its_inverse_still_round(inductor):
    same_as_eager(lambda x: ((x - x.bfloat16()) * 1000, (x * 1e5).half().view(-1).to(x.dtype) + 1), (8, 8))


def test_attention_that_is_written_out_gives_nan_for_a_wholly_masked_row(inductor):
    def function(q, mask):
        mask = torch.where(mask[..., :1] > 0, mask, -torch.inf)
        return torch.matmul(q, q.transpose(-2, -1)).div(2.0).add(mask).softmax(dim=-1).matmul(q)

    with torch.no_grad():
        same_as_eager(function, (1, 2, 4, 8), (1, 2, 4, 4))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the fused layer has no meta function before")
def test_a_fused_encoder_layer_on_a_transposed_input(inductor):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        same_as_eager(lambda x: layer(x.transpose(0, 1)) + 1, (3, 2, 8))


def test_a_mask_that_is_larger_than_its_input(inductor):
    same_as_eager(lambda x, mask: x.masked_select(mask > -1) * 2, (4,), (5, 4))


class Rewriting(Backend):
    def compile(self, piece):
        return b""

    def save(self, compiled):
        return compiled


def test_a_backends_stray_aliases_are_undone():
    @register_backend("aliasing")
    class Aliasing(Rewriting):
        def load(self, saved):
            return lambda x: (x, x)

    same_as_eager(lambda x: (x + 0, x * 1), (4, 3), config_patch=settings(backend="aliasing"))


@pytest.mark.parametrize(
    "check_pieces, message", [(False, "returns a copy where eager returns a view"), (True, "the memory of output 1")]
)
def test_a_backend_that_copies_where_eager_gives_a_view_is_reported(check_pieces, message):
    @register_backend("copying")
    class Copying(Rewriting):
        def load(self, saved):
            return lambda x: ((x + 1)[None], x + 1)

    def function(x):
        y = (x + 1).unsqueeze_(0)
        return y, y[0]

    with pytest.warns(MagiWarning, match=message):
        magi_compile(function, config_patch=settings(backend="copying", check_pieces=check_pieces))(torch.ones(2, 3))


# Unused results


def test_a_head_whose_result_is_dropped_leaves_no_piece(inductor):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))

    def function(x):
        hidden = layers(x)
        with torch.no_grad():
            hidden[0].tanh().topk(2)
        return hidden

    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            assert same_as_eager(function, (4, 8)).pieces == 2


def test_a_piece_that_only_asserts(inductor):
    def function(x):
        y = wave(x + 1)
        torch._check(x.shape[0] > 1)
        torch._assert_async((y > -2).all())
        return y

    same_as_eager(function, (4, 8))


# Random numbers


@magi_register_custom_op("semantics::noise", backward_fn=lambda ctx, grad: grad)
def noise(x: Tensor) -> Tensor:
    CALLS["noise"] += 1
    return x + torch.rand_like(x)


@magi_register_custom_op("semantics::own_noise", backward_fn=lambda ctx, grad: grad)
def own_noise(x: Tensor) -> Tensor:
    CALLS["own noise"] += 1
    return x + x.new_empty(x.shape).cauchy_(generator=OWN_GENERATOR).tanh()


def dropouts_in_place(x, w):
    y = F.dropout(x @ w, 0.5, inplace=True)
    return F.dropout1d(y + 1, 0.5, True, True) * x


def draws_into_views(x, w):
    y = torch.zeros(8, 16)
    y[:, ::2].normal_(), y.T[1].uniform_()
    return x * y[:, :8] + torch.empty(8, 8).T.exponential_() * w


def unused_draws(x, w):
    torch.randn(3), F.dropout(x, 0.5), noise(x)
    y = torch.zeros_like(torch.rand(8)) + torch.ones_like(noise(w)) + torch.randn(5).shape[0]
    return x * torch.rand(8) + y


def draws_keep_their_order(x, w):
    first, second, third, fourth = noise(x), torch.rand(8), noise(w), F.dropout(w, 0.5)
    return ((fourth @ x * third) @ w * second) @ first


def equal_calls(x, w):
    half = F.dropout(x, 1.0) + 0.5
    return (noise(x) - noise(x)) * (own_noise(w) - own_noise(w)).sin() + half.bernoulli() - half.bernoulli()


def noise_between_convolutions(x, w):
    hidden = F.conv2d(x.view(1, 16, 2, 2).repeat(2, 1, 2, 2), w.view(16, 1, 2, 2).expand(16, 16, 2, 2) / 10)
    noisy = F.dropout(hidden, 0.5) + torch.randn_like(hidden) + torch.rand_like(hidden)
    return F.conv2d(noisy, w.view(16, 1, 2, 2).expand(16, 16, 2, 2) / 10)


@pytest.mark.parametrize("needs_grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    "function",
    [
        dropouts_in_place,
        draws_into_views,
        unused_draws,
        draws_keep_their_order,
        equal_calls,
        noise_between_convolutions,
    ],
    ids=name,
)
def test_random_numbers(function, needs_grad, inductor):
    same_as_eager(function, (8, 8), (8, 8), needs_grad=needs_grad)


def test_a_checkpoint_draws_the_same_numbers_again(backend):
    def function(x):
        return checkpoint(lambda y: noise(F.dropout(y, 0.5)).sin(), x, use_reentrant=False)

    same_as_eager(function, (64,), needs_grad=True)


# Gradients


def view_first_read_without_grad(x):
    rows = x.view(2, 4)
    with torch.no_grad():
        scale = rows.abs().max()
    return rows / scale + x.sum()


def view_made_without_grad(x):
    with torch.no_grad():
        first, second = x.chunk(2)
        scale = wave(first)
    return x[:4] * second * scale


@pytest.mark.parametrize("function", [view_first_read_without_grad, view_made_without_grad], ids=name)
def test_a_view_keeps_the_grad_mode_that_it_was_made_in(function, backend):
    same_as_eager(function, (8,), needs_grad=True)


def statistic_that_is_only_logged(x, w):
    hidden = x.relu() * w
    statistic = hidden.abs().sqrt().sum()
    statistic /= 2
    return hidden.sum(), statistic.detach()


def write_to_a_detached_value(x, w):
    hard = (x * 2).detach()
    hard += w
    return wave(hard) + hard + w, hard


@pytest.mark.parametrize("function", [statistic_that_is_only_logged, write_to_a_detached_value], ids=name)
def test_gradients_around_detach(function, backend):
    same_as_eager(function, (8,), (8,), needs_grad=True)


def test_outputs_that_cannot_be_cut_apart_run_op_by_op(inductor):
    def function(x, w):
        hidden = (x.relu() * 2).unsqueeze_(0)
        return hidden.sum(), (hidden * w).abs().sqrt().sum()

    compiled, inputs = magi_compile(function), [torch.randn(8), torch.randn(8)]
    close(observe(compiled, inputs, needs_grad=True), observe(function, inputs, needs_grad=True))
    assert "op by op" in explain(compiled).notes[0]


def test_a_checkpoint_updates_statistics_as_often_as_in_eager(inductor):
    def step(norm, decorate):
        function = decorate(lambda x: checkpoint(norm, x * 2, use_reentrant=False).sin())
        return observe(function, [torch.arange(12.0).view(3, 4)], needs_grad=True), norm.state_dict()

    close(step(nn.BatchNorm1d(4), magi_compile), step(nn.BatchNorm1d(4), lambda function: function))


def test_inference_mode_records_nothing_even_inside_enable_grad(inductor):
    layer = nn.Linear(8, 8)

    def function(x):
        with torch.enable_grad():
            return layer(x).tanh()

    with torch.inference_mode():
        same_as_eager(function, (4, 8))


class Heads(nn.Module):
    """`root` has an infinite gradient at 0, which must not reach the trunk unless it is used."""

    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.trunk(x)
        left, right = self.left(hidden), self.right(hidden)
        code = left.tanh().view(-1)
        root = (right - right.detach()).sqrt()
        loss = code.sin().sum()
        loss += hidden.sum()
        return code, root, loss


def test_outputs_are_independent_in_backward(backend):
    eager, x = Heads(), torch.randn(3, 4)
    model = magi_compile(copy.deepcopy(eager))
    for used in itertools.chain(*(itertools.combinations(range(3), count) for count in (1, 2))):
        found = []
        for each in (model, eager):
            outputs = each(x)
            total = sum(outputs[index].sum() for index in used)
            found.append(torch.autograd.grad(total, [*each.parameters(), *outputs], allow_unused=True))
        close(*found)
    compiled_only(model, traces=1)


@magi_register_custom_op("semantics::gated", backward_fn=lambda ctx, grad: (grad, None), is_subgraph_boundary=True)
def gated(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate


def test_a_gradient_that_a_backward_withholds_stays_none(inductor):
    def function(x: Tensor, w):
        return gated(x.sin(), (w.cos() * 2).relu_().sum(0)) + 1

    same_as_eager(function, (4, 8), (4, 8), needs_grad=True)


def test_backward_of_a_float32_island_under_autocast(inductor):
    def function(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    compiled, inputs = magi_compile(function), [torch.randn(16, 16, requires_grad=True) for _ in range(2)]
    with torch.autocast("cpu", torch.bfloat16):
        losses = [each(*inputs).square().sum() for each in (compiled, function)]
    close(*(torch.autograd.grad(loss, inputs) for loss in losses), atol=1e-4)
    compiled_only(compiled)


# Exceptions


def modes():
    torch.autocast_increment_nesting()
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.backends.cuda.flash_sdp_enabled()),
        *(torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), torch.autocast_decrement_nesting()),
        torch._C._are_functorch_transforms_active(),
    )


def under_autocast(x, rows):
    with torch.autocast("cpu", torch.float16), torch.no_grad():
        return x.index_select(0, rows) @ x


def under_inference_mode(x, rows):
    with torch.inference_mode():
        return x.index_select(0, rows)


def under_a_choice_of_attention(x, rows):
    with sdpa_kernel(SDPBackend.MATH):
        return x.index_select(0, rows)


def under_vmap(x, rows):
    return torch.vmap(lambda row: row.index_select(0, rows))(x)


@pytest.mark.parametrize(
    "function", [under_autocast, under_inference_mode, under_a_choice_of_attention, under_vmap], ids=name
)
def test_an_exception_leaves_the_modes_as_they_were(function):
    compiled, before = magi_compile(function), modes()
    with pytest.raises((IndexError, RuntimeError), match="index|range"):
        compiled(torch.ones(4, 4), torch.tensor([9, 0]))
    assert modes() == before and explain(compiled).unique_pieces == 1


def test_the_results_of_random_ops_have_eagers_strides():
    def function(x):
        normal = torch.normal(x, x), torch.normal(0.0, x), torch.normal(x, 1.0)
        return (
            *normal,
            torch.poisson(x),
            F.rrelu(x, training=True),
            torch._standard_gamma(x),
            F.dropout(x),
            x.bernoulli(),
        )

    x = torch.rand(3, 5).t()
    found = agrees(target := magi_compile(function), x)
    assert [each.stride() for each in found] == [each.stride() for each in function(x)] and compiled_only(target)
