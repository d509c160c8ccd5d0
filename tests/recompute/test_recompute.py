"""What is kept for backward, and that gradients stay eager's."""

import collections
import copy
import itertools
import random

import pytest
import torch
from support import Stack, close, compiled_and_eager, compiled_only, gradients, kept_bytes, settings, wave
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from magi_compiler import MagiError, MagiWarning, explain, magi_compile, magi_register_custom_op
from magi_compiler.kernels import autotune
from magi_compiler.recompute import knapsack

pytestmark = pytest.mark.usefixtures("inductor")
RUNS = collections.Counter()


def policy(name="HEURISTIC", **more):
    return {"config_patch": settings(recompute_config={"recompute_policy": name, **more})}


def counted_op(name, **options):
    def kernel(x: Tensor) -> Tensor:
        RUNS[name] += 1
        return x.sin()

    return magi_register_custom_op(
        f"recompute::{name}",
        setup_context_fn=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
        backward_fn=lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
        **options,
    )(kernel)


cheap, costly = (
    counted_op("cheap", is_repeatable=True),
    counted_op("costly", is_repeatable=True, is_compute_sensitive=True),
)
undeclared = counted_op("undeclared")


class Mlp(nn.Module):
    def __init__(self, middle=F.gelu, width=32):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.middle = middle

    def forward(self, x: Tensor):
        return x + self.down(self.middle(self.up(self.norm(x))))


class Mlps(nn.Sequential):
    def forward(self, x: Tensor):
        return super().forward(x)


def mlps(middle=F.gelu, depth=4):
    return Mlps(*(Mlp(middle) for _ in range(depth)))


def runs_in_a_step(name, op, **options):
    model, eager = compiled_and_eager(Mlp(lambda h: op(h).square()), **options)
    x = torch.randn(16, 32)
    close(gradients(model, x), gradients(eager, x), atol=1e-4)
    RUNS.clear()
    gradients(model, x)
    compiled_only(model, traces=1)
    return RUNS[name]


def test_the_default_keeps_products_and_recomputes_the_rest():
    model, eager = compiled_and_eager(mlps())
    x = torch.randn(64, 32)
    close(gradients(model, x), gradients(eager, x), atol=1e-4)
    row_statistics = 2 * 64 * 4
    assert 4 * 5 * x.nbytes <= kept_bytes(model, x) <= 4 * (5 * x.nbytes + row_statistics) < kept_bytes(eager, x) * 0.6
    report = compiled_only(model, traces=1)
    assert report.kept_bytes == kept_bytes(model, x)
    assert {"aten::addmm", "an input"} <= {each.what for each in report.variants[0].kept}
    assert f"kept for backward: {report.kept_bytes:,} bytes" in str(report)


def test_by_default_no_op_of_the_users_runs_twice():
    assert runs_in_a_step("cheap", cheap) == 1
    assert runs_in_a_step("costly", costly) == 1


def test_under_a_budget_an_op_runs_twice_unless_it_is_listed_as_sensitive():
    assert runs_in_a_step("cheap", cheap, **policy("HANDCRAFT", memory_budget=0.7)) == 2
    listed = policy("HANDCRAFT", memory_budget=0.7, custom_compute_sensitive_ops=["recompute::cheap"])
    assert runs_in_a_step("cheap", cheap, **listed) == 1


def test_an_op_that_is_not_declared_repeatable_runs_once_under_any_budget():
    assert runs_in_a_step("undeclared", undeclared, **policy("HANDCRAFT", memory_budget=0)) == 1


def test_one_of_torchs_ops_can_be_listed_as_sensitive():
    x = torch.randn(64, 32)
    plain, listed = (magi_compile(Mlp(torch.sin), **policy(custom_compute_sensitive_ops=ops)) for ops in ([], ["sin"]))
    assert kept_bytes(listed, x) == kept_bytes(plain, x) + 4 * x.nbytes


def test_sensitive_outputs_are_the_last_to_go():
    assert runs_in_a_step("costly", costly, **policy("HANDCRAFT", memory_budget=0.7)) == 1
    assert runs_in_a_step("costly", costly, **policy("HANDCRAFT", memory_budget=0)) == 2


@pytest.mark.parametrize("share", [0.5, 0])
def test_a_share_of_the_default(share):
    x = torch.randn(64, 32)
    default = kept_bytes(magi_compile(mlps()), x)
    model, eager = compiled_and_eager(mlps(), **policy("HANDCRAFT", memory_budget=share))
    kept = kept_bytes(model, x)
    assert kept == 4 * x.nbytes if share == 0 else 0.3 * default < kept <= share * default
    for rows in (64, 9):
        x = torch.randn(rows, 32)
        close(gradients(model, x), gradients(eager, x), atol=1e-4)
    compiled_only(model, traces=1, kept_bytes=kept)


def test_a_search_names_the_smallest_budget_and_meets_it_through_boundary_ops():
    x = torch.randn(64, 32)
    with pytest.raises(MagiError, match=f"smallest budget that fits is {3 * x.nbytes} bytes"):
        magi_compile(mlps(wave, 3), **policy("AUTOSEARCH", memory_budget_bytes=3 * x.nbytes - 1))(x)
    for units in (3, 12):
        model, eager = compiled_and_eager(mlps(wave, 3), **policy("AUTOSEARCH", memory_budget_bytes=units * x.nbytes))
        assert (units - 4) * x.nbytes < kept_bytes(model, x) <= units * x.nbytes
        close(gradients(model, x), gradients(eager, x), atol=1e-4)
        compiled_only(model, traces=1)


def test_a_boundary_op_whose_backward_cannot_be_traced_stays_a_cut():
    @magi_register_custom_op(
        "recompute::by_numpy",
        setup_context_fn=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
        backward_fn=lambda ctx, grad: torch.from_numpy(grad.numpy() * 2 * ctx.saved_tensors[0].detach().numpy()),
        is_subgraph_boundary=True,
    )
    def by_numpy(x: Tensor) -> Tensor:
        return x * x

    model, eager = compiled_and_eager(Mlp(lambda h: by_numpy(h)), **policy("HANDCRAFT", memory_budget=0))
    x = torch.randn(8, 32)
    close(gradients(model, x), gradients(eager, x), atol=1e-4)
    report = compiled_only(model, pieces=2, kept_bytes=kept_bytes(model, x))
    assert "cannot be traced through" in report.notes[0]


def test_random_ops_are_never_run_twice():
    @magi_register_custom_op("recompute::noisy", backward_fn=lambda ctx, grad: grad)
    def noisy(x: Tensor) -> Tensor:
        return x + torch.randn_like(x)

    model, eager = compiled_and_eager(
        Mlp(lambda h: noisy(F.dropout(h, 0.5)).tanh()), **policy("HANDCRAFT", memory_budget=0)
    )
    for rows in (8, 5):
        x = torch.randn(rows, 32)
        close(gradients(model, x), gradients(eager, x), atol=1e-4)
        after = torch.rand(1)
        gradients(model, x)
        assert torch.rand(1) == after
    compiled_only(model, traces=1)


def test_a_draw_in_an_op_that_is_declared_repeatable_is_an_error():
    @magi_register_custom_op("recompute::secretly", backward_fn=lambda ctx, grad: grad, is_repeatable=True)
    def secretly(x: Tensor) -> Tensor:
        return x + torch.randn_like(x)

    model = magi_compile(Mlp(lambda h: secretly(h).square() + h.square()), **policy("HANDCRAFT", memory_budget=0))
    with pytest.raises(MagiError, match="secretly draws random numbers.*is_repeatable"):
        model(torch.randn(8, 32))
    assert model.forward.original(torch.randn(8, 32)).shape == (8, 32)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0].cos()


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x: Tensor):
        h = (self.first(x) + self.mean).tanh() * (x + self.mean).sin()
        h = checkpoint(lambda h: F.dropout(self.tied(h), 0.3).sigmoid(), wave(h), use_reentrant=False)
        self.mean.lerp_(h.detach().float().mean(0), 0.5)
        return self.frozen(Doubled.apply(h))


@pytest.mark.parametrize("options", [policy(), policy("HANDCRAFT", memory_budget=0)], ids=["default", "least"])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_accumulate_as_in_eager(options, autocast):
    pair = compiled_and_eager(Everything(), **options)
    for seed, rows in enumerate((6, 11, 3)):
        x = torch.randn(rows, 16)
        for model in pair:
            torch.manual_seed(seed)
            with torch.autocast("cpu", enabled=autocast):
                loss = model(x).float().square().mean()
            loss.backward()
    found, expected = ([model.mean, *(each.grad for each in model.parameters())] for model in pair)
    close(found, expected, **({"rtol": 0.05, "atol": 0.01} if autocast else {}))
    compiled_only(pair[0], traces=1)


def test_saved_tensor_hooks_hold_all_that_backward_uses():
    model, eager = compiled_and_eager(Stack(boundary=True))
    x, store = torch.randn(5, 8), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: store.append(t.clone()) or len(store), lambda n: store[n - 1]
    ):
        found = gradients(model, x)
    close(found, gradients(eager, x))
    assert store and explain(model).kept_bytes == kept_bytes(model, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backward_is_right_with_each_matrix_kernel(monkeypatch, dtype):
    base, x = Mlp(width=64).to(dtype), torch.randn(48, 64, dtype=dtype)
    exact = gradients(copy.deepcopy(base).double(), x.double())[1]

    def error(model):
        return max(
            (found - wanted).abs().max() / wanted.abs().max()
            for found, wanted in zip(gradients(model, x)[1], exact, strict=True)
        )

    for winner in ("ATen", "oneDNN", "in-place"):
        monkeypatch.setattr(
            autotune.Tuner,
            "choose",
            lambda self, problem, names, w=winner: self.choices.setdefault(f"{problem}:", w if w in names else "ATen"),
        )
        model = magi_compile(copy.deepcopy(base))
        assert error(model) <= max(3 * error(base), 1e-5)
        assert any("by columns" in problem for problem in compiled_only(model).kernels)


def test_the_policy_is_in_the_key():
    x = torch.randn(8, 32)
    models = [magi_compile(Mlp(), **options) for options in (policy(), policy("HANDCRAFT"), policy("HANDCRAFT"))]
    for model in models:
        model(x)
    assert [explain(model).traces for model in models] == [1, 1, 0]
    assert "recompute_policy: HEURISTIC -> HANDCRAFT" in explain(models[1]).reasons[0]
    assert explain(models[2]).kept_bytes == explain(models[1]).kept_bytes < explain(models[0]).kept_bytes


def test_bad_budgets(monkeypatch):
    with pytest.raises(MagiError, match="AUTOSEARCH needs"):
        magi_compile(Mlp(), **policy("autosearch"))
    with pytest.raises(MagiError, match="memory_budget cannot be 1.5"):
        magi_compile(Mlp(), **policy("HANDCRAFT", memory_budget=1.5))
    with pytest.warns(MagiWarning, match="HEURISTIC policy has no budget"):
        magi_compile(Mlp(), **policy(memory_budget=0.2))
    with pytest.raises(MagiError, match="custom_compute_sensitive_ops names 'recompute::chaep'.*recompute::cheap"):
        magi_compile(Mlp(), **policy(custom_compute_sensitive_ops=["recompute::chaep"]))(torch.ones(2, 32))
    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "eager")
    with pytest.warns(MagiWarning, match="no effect with the backend 'eager'"):
        magi_compile(Mlp(), **policy("HANDCRAFT"))(torch.ones(2, 32))


Option = collections.namedtuple("Option", "bytes work")


@pytest.mark.parametrize("seed", range(20))
def test_a_shared_budget_is_met_at_near_the_least_work(seed):
    draw = random.Random(seed)
    menus = []
    for _ in range(4):
        prices, sizes = sorted(draw.sample(range(1, 50), 3)), [draw.randint(1, 20) for _ in range(3)]
        menus.append([Option(5 + sum(sizes[n:]), sum(map(int.__mul__, prices[:n], sizes))) for n in range(4)])

    def total(options):
        return sum(option.bytes for option in options)

    limit = draw.randint(20, total(menu[0] for menu in menus))
    chosen = knapsack.fit(menus, total, limit)
    best = min(
        sum(option.work for option in options) for options in itertools.product(*menus) if total(options) <= limit
    )
    one_step = max(b.work - a.work for menu in menus for a, b in itertools.pairwise(menu))
    assert total(chosen) <= limit and sum(option.work for option in chosen) <= best + one_step


def test_a_kept_tensor_whose_size_takes_a_square_root(inductor):
    def as_image(x, weight):
        side = int(x.size(0) ** 0.5)
        return (x[:side] @ weight).sin() @ weight

    compiled = magi_compile(as_image, dynamic_arg_dims={"x": 0})
    given = torch.randn(16, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(*given).sum(), given) for each in (compiled, as_image)))
    report = explain(compiled)
    assert report.compiled_calls == 1 and report.kept_bytes > 0 and not report.notes
