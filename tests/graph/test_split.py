"""What crosses a cut, and which pieces are shared."""

import pytest
import torch
from support import Block, Stack, agrees, close, compiled_and_eager, compiled_only, gradients, settings, wave
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from magi_compiler import explain, magi_compile, magi_register_custom_op


def sizes(x: Tensor):
    shape, rows = x.shape, x.size(0) * 2
    y = wave(torch.cat([x, x]))
    return y.view(rows, -1)[: rows // 2].reshape(shape) / shape[0] ** 0.5, rows, shape


def only_a_multiple_of_the_size(x: Tensor):
    return wave(torch.cat([x, x, x[:1]])).cumsum(0)


def tuples(x: Tensor):
    top, parts = x.topk(2), (x * 2).chunk(2, dim=1)
    y = wave(x + 1)
    return top.values + y[:, :2], top.indices, torch.cat(parts[::-1], 1) + y


def adjacent_boundaries(x: Tensor):
    return wave(wave(wave(x).T)[1:] + 1)


def write_through_a_view(x: Tensor):
    base = x + 1
    column, flat = base[:, 0], base.view(-1)
    y = wave(base)
    column.mul_(3)
    z = wave(flat)
    base.add_(y)
    return flat + z, column, base


def write_to_the_argument(x: Tensor):
    row = x[0]
    x += 1
    y = wave(x)
    row.zero_()
    x[1] = wave(y)[0]
    return x * y


def metadata_written_in_place(x: Tensor):
    y = x + 1
    z = wave(y)
    y.t_()
    return y + z.T


def strided_from_the_storage(x: Tensor):
    return wave((x + 1)[1:]).sum() + (x * 2)[1:].as_strided((2,), (1,), 1)


def broadcast(x: Tensor):
    y = x.sum(0).expand(x.shape)
    return y + wave(y)


def constants(x: Tensor):
    table = torch.tensor([[1.0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]]).view(2, 6)
    return wave(x + table[0]) * table[1]


def masked_rows(x: Tensor):
    rows = x[x[:, 0] > 0]
    doubled = torch.cat([rows, rows])
    return wave(doubled).sum(0) + rows.shape[0]


def numbers_from_data(x: Tensor):
    count, total = (x[:, 0] > 0).sum().item(), x.sum().item()
    torch._check(count >= 0)
    return wave(x) * (total + 1) + torch.ones(count).sum() + x.clamp(max=total)


def modes_across_cuts(x: Tensor):
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        y = wave(x @ torch.eye(6))
        y = y @ torch.eye(6)
        with torch.autocast("cpu", enabled=False):
            z = wave(x) @ torch.eye(6)
    return y, z @ torch.eye(6)


def inference_mode_across_cuts(x: Tensor):
    with torch.inference_mode():
        return wave(x + 1) * 2


def other_contexts(x: Tensor):
    with sdpa_kernel(SDPBackend.MATH):
        y = F.scaled_dot_product_attention(x[None], x[None], x[None])
    return wave(y[0]) + 1


@pytest.mark.parametrize(
    "function",
    [
        sizes,
        only_a_multiple_of_the_size,
        tuples,
        adjacent_boundaries,
        write_through_a_view,
        write_to_the_argument,
        metadata_written_in_place,
        strided_from_the_storage,
        broadcast,
        constants,
        masked_rows,
        numbers_from_data,
        modes_across_cuts,
        inference_mode_across_cuts,
        other_contexts,
    ],
)
def test_values_cross_a_cut(function, backend):
    fn = magi_compile(function)
    for rows in (4, 7):
        agrees(fn, torch.randn(rows, 6))
    compiled_only(fn, traces=1)
    restarted = magi_compile(function)
    agrees(restarted, torch.randn(5, 6))
    compiled_only(restarted, traces=0, cache_hits=1, piece_compiles=0)


class Choosing(Block):
    def forward(self, x: Tensor):
        x = x.tanh()[None]
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]), sdpa_kernel(SDPBackend.MATH):
            x = F.scaled_dot_product_attention(x, x, x)
        return super().forward(x[0])


def parametrized():
    block = Block()
    block.linear = nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)) for _ in range(4)))
    block.gain = nn.Parameter(torch.ones(1))
    return nn.utils.parametrize.register_parametrization(block, "gain", nn.Tanh())


@pytest.mark.parametrize("layer", [Choosing, parametrized])
def test_layers_that_choose_their_attention_or_have_classes_of_their_own_share_a_piece(layer):
    eager = nn.Sequential(*(layer() for _ in range(3)))
    fn = magi_compile(lambda x: eager(x))
    with torch.no_grad():
        agrees(fn, torch.randn(4, 8))
    compiled_only(fn, pieces=3, unique_pieces=1)


def test_vmap_on_both_sides_of_a_cut(backend):
    fn = magi_compile(lambda x: torch.vmap(torch.dot)(x, wave(torch.vmap(torch.sin)(x))))
    agrees(fn, torch.randn(4, 6))
    compiled_only(fn, pieces=2)


def test_outputs_alias_as_in_eager(backend):
    @magi_compile
    def fn(x):
        base = x + 1
        return x[0], base, base[1], wave(base) + 1

    x = torch.zeros(2, 3)
    row, base, base_row, _ = fn(x)
    row.fill_(5), base.fill_(7)
    assert x[0].tolist() == [5] * 3 and base_row.tolist() == [7] * 3


@pytest.mark.parametrize("boundary, pieces, unique", [(False, 13, 2), (True, 25, 3)])
def test_repeated_layers_compile_once(boundary, pieces, unique, backend):
    model, eager = compiled_and_eager(Stack(12, boundary=boundary))
    with torch.no_grad():
        for rows in (4, 9):
            close(model(x := torch.randn(rows, 8)), eager(x))
    compiled_only(model, traces=1, pieces=pieces, unique_pieces=unique, piece_compiles=unique)


def test_layers_that_differ_are_not_shared():
    model = Stack(4)
    model.layers[2].scale = 0.25
    model, eager = compiled_and_eager(model.requires_grad_(False))
    close(model(x := torch.randn(4, 8)), eager(x))
    compiled_only(model, pieces=5, unique_pieces=3)


@magi_register_custom_op("t::named")
def named(x: Tensor, layer: str) -> Tensor:
    return x + len(layer)


def test_layers_that_pass_their_names_to_an_op_are_shared():
    class Named(nn.Linear):
        def forward(self, x):
            return named(super().forward(x).tanh(), self.name) * 0.5

    model = nn.Sequential(*(Named(8, 8) for _ in range(12))).requires_grad_(False)
    for index, layer in enumerate(model):
        layer.name = f"layers.{index}"
    model, eager = compiled_and_eager(model)
    close(model(x := torch.randn(4, 8)), eager(x))
    compiled_only(model, unique_pieces=2)


def test_a_float_that_is_an_ops_parameter_is_not_pinned_unless_it_decides_a_shape():
    fn = magi_compile(lambda x, t: F.huber_loss(x * t, F.leaky_relu(x, t), reduction="none", delta=t / 2).clamp(max=t))
    sized = magi_compile(lambda x, t: torch.arange(0, 3, t).sum() + F.dropout(x, t / 2))
    for step in range(4):
        agrees(fn, torch.randn(8) * 3, 0.5 + step / 4)
        agrees(sized, torch.randn(8), 0.5 + step / 4)
    compiled_only(fn, traces=2)


def test_a_layer_that_begins_and_ends_with_a_boundary_op_keeps_its_order():
    class Between(nn.Module):
        def forward(self, x):
            return wave(wave(x) * 2 + 1)

    model, eager = compiled_and_eager(nn.Sequential(Between(), Between(), Between()))
    close(model(x := torch.randn(4, 8)), eager(x))
    steps = compiled_only(model, pieces=3).variants[0].steps
    assert [step.op for step in steps] == ["support::wave", None, "support::wave"] * 3


def test_splitting_at_layers_can_be_turned_off():
    model = magi_compile(Stack(4), config_patch=settings(split_repeated_layers=False))
    model(torch.randn(4, 8))
    compiled_only(model, pieces=1)


def test_layers_inside_stages_and_one_layer_called_repeatedly():
    class Looped(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.Sequential(*(nn.Sequential(Block(), Block(), Block()) for _ in range(2)))
            self.block = Block()

        def forward(self, x):
            x = self.stages(x)
            for _ in range(3):
                x = self.block(x)
            return x

    model, eager = compiled_and_eager(Looped().requires_grad_(False))
    close(model(x := torch.randn(4, 8)), eager(x))
    compiled_only(model, pieces=9, unique_pieces=1)


def test_gradients_flow_through_pieces_and_ops(backend):
    model, eager = compiled_and_eager(Stack(3, boundary=True))
    for rows in (4, 9):
        close(gradients(model, x := torch.randn(rows, 8)), gradients(eager, x))
    compiled_only(model, traces=1)


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad


def written_after_the_cut(x, w):
    y = x.exp() * w
    z = y.sigmoid().square() + wave(x)
    y += z
    y[0].relu_()
    return y * w


def no_grad_across_a_cut(x, w):
    with torch.no_grad():
        row = w[0]
        y = wave(x * w) + row
    return y * x + row.detach() * wave(x)


def own_function_and_checkpoint(x, w):
    return checkpoint(lambda y: (y * w).tanh(), wave(Flip.apply(x)), use_reentrant=False)


@pytest.mark.parametrize("function", [written_after_the_cut, no_grad_across_a_cut, own_function_and_checkpoint])
def test_gradients_of_harder_code(function, backend):
    fn = magi_compile(function)
    inputs = [torch.randn(3, 4, requires_grad=True) for _ in range(2)]
    found, expected = (torch.autograd.grad(f(*inputs).sum(), inputs, allow_unused=True) for f in (fn, function))
    close(found, expected)
    compiled_only(fn)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 3)
        self.experts = nn.ModuleList(Block(boundary=True) for _ in range(3))

    def forward(self, x: Tensor):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == index)
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, None])
        return out


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_mixture_of_experts(training, backend):
    model, eager = compiled_and_eager(Experts().requires_grad_(training))
    for rows in (16, 2, 33):  # with two rows, an expert gets none
        x = torch.randn(rows, 8)
        close(*((gradients(each, x) if training else each(x)) for each in (model, eager)))
    compiled_only(model, traces=1)


def _unpadded_meta(x, lengths):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size(), x.shape[2])


@magi_register_custom_op("t::unpad", infer_output_meta_fn=_unpadded_meta, is_subgraph_boundary=True)
def unpad(x: Tensor, lengths: Tensor) -> Tensor:
    return torch.cat([row[:length] for row, length in zip(x, lengths.tolist(), strict=True)])


@magi_register_custom_op("t::varlen_attention", is_subgraph_boundary=True)
def varlen_attention(x: Tensor, lengths: Tensor, longest: int) -> Tensor:
    assert longest == max(lengths)
    return torch.cat([F.scaled_dot_product_attention(part, part, part) for part in x.split(lengths.tolist())])


def test_variable_length_attention(backend):
    @magi_compile(dynamic_arg_dims={"x": [0, 1], "lengths": 0})
    def fn(x, lengths):
        tokens = unpad(x * 2, lengths).tanh()
        return varlen_attention(tokens, lengths, lengths.max().item()) + tokens

    agrees(fn, torch.randn(3, 5, 4), torch.tensor([2, 5, 1]))
    agrees(fn, torch.randn(2, 7, 4), torch.tensor([0, 1]))
    compiled_only(fn, traces=1, pieces=3)


def test_a_stored_piece_brings_its_assumptions_to_a_new_program(inductor):
    """Inductor sums long rows in another way than short ones, and for bfloat16 guards on the length."""

    def first(x: Tensor):
        return wave(x.float().sum())

    def second(x: Tensor):
        return wave(wave(x.float().sum()))

    magi_compile(first)(torch.randn(8).bfloat16())
    fn = magi_compile(second)
    agrees(fn, torch.randn(8).bfloat16())
    assert explain(fn).piece_compiles == 0
    agrees(fn, torch.rand(2**21).round().bfloat16())  # a sum of zeros and ones is exact in any order, so on any CPU
    assert "no longer holds" in compiled_only(fn, traces=2, piece_compiles=1).reasons[1]


def test_kernels_are_vectorised_and_threaded(inductor, monkeypatch):
    from magi_compiler.backends.inductor.cpp import bindings

    sources = []
    monkeypatch.setattr(bindings, "catch_in_workers", lambda source: sources.append(source) or source)
    agrees(magi_compile(lambda x: (x * 1.25).relu() + 3), torch.randn(512, 512))
    assert "at::vec::Vectorized" in sources[0] and "in_parts(" in sources[0]


def test_a_write_that_makes_two_sizes_equal_is_no_change_of_shape():
    def masked(x, mask):
        scores = x.sin()
        scores += mask
        return wave(scores) * 2

    compiled = magi_compile(masked, dynamic_arg_dims={"x": 0, "mask": 0})
    agrees(compiled, torch.randn(5, 4), torch.randn(5, 4))
    compiled_only(compiled, pieces=2)
