"""A training piece as its generated forward and backward, joined by an autograd function of ours."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from support import ROOT, assert_fully_planned, close, compiled_and_eager, compiled_only, is_hit
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from magi_compiler import magi_compile, magi_register_custom_op
from magi_compiler._torch import autograd_metadata
from magi_compiler.backends.inductor.load import torch_loader
from magi_compiler.errors import BackwardError


class Net(nn.Module):
    """It updates statistics, draws, saves sizes and a constant, and has an output that takes no gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, x: Tensor):
        hidden = nn.functional.dropout(self.norm(self.first(x)), 0.25)
        result = (self.last(hidden) * torch.tensor([1.0, 0.5, 0.25]) / x.shape[0]).exp()
        return result, result.argmax(1)


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("training")


@pytest.fixture
def joined(inductor, shared_cache, monkeypatch):
    """No piece may need torch's loader. The tests share a cache, so most of them run a stored program."""
    monkeypatch.setenv("MAGI_COMPILE_CACHE_ROOT_DIR", str(shared_cache))
    monkeypatch.setattr(torch_loader, "load", lambda *_: pytest.fail("a piece needs Inductor to load"))


@pytest.fixture
def pair(joined):
    model, eager = compiled_and_eager(Net(), dynamic_arg_dims={"x": 0})
    yield model, eager
    compiled_only(model)


def forward(model, rows=5):
    torch.manual_seed(rows)
    x = torch.randn(rows, 4, requires_grad=True)
    return model(x)[0], [x, *model.parameters()]


def agree(pair, step):
    close(*(step(model) for model in pair), atol=1e-4)


def test_steps_at_several_sizes(pair):
    def step(model):
        found = []
        for rows in (5, 9, 3):
            result, leaves = forward(model, rows)
            found += [result, torch.autograd.grad(result.square().sum(), leaves), torch.rand(1)]
        return found, list(model.buffers())

    agree(pair, step)
    version = pair[0].norm.running_mean._version
    result, choice = pair[0](torch.randn(4, 4, requires_grad=True))
    assert result.requires_grad and not choice.requires_grad and pair[0].norm.running_mean._version > version


LOSSES = {
    "expanded": lambda result: result.sum(),
    "transposed": lambda result: (result.t().contiguous() * torch.arange(5.0)).sum(),
    "of another dtype": lambda result: result.double().square().sum(),
    "zeros without memory": lambda result: result.sgn().sum(),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_any_kind_of_gradient(pair, kind):
    def step(model):
        result, leaves = forward(model)
        return torch.autograd.grad(LOSSES[kind](result), leaves)

    agree(pair, step)


@pytest.mark.parametrize(
    "disguised", [Tensor.to_sparse, lambda each: torch._neg_view(-each)], ids=["sparse", "negated"]
)
def test_a_gradient_that_is_not_plain_memory_under_autocast(pair, disguised):
    given = torch.randn(5, 3)
    expected = torch.autograd.grad(*forward(pair[1]), given)
    result, leaves = forward(pair[0])
    with torch.autocast("cpu"):
        close(torch.autograd.grad(result, leaves, disguised(given)), expected, atol=1e-4)


def test_a_graph_serves_again_only_if_it_is_retained(pair):
    result, leaves = forward(pair[0])
    loss = result.sum()
    close(torch.autograd.grad(loss, leaves, retain_graph=True), torch.autograd.grad(loss, leaves), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_nothing_outlives_its_graph(pair):
    forward(pair[0])
    gc.disable()
    try:
        result, (x, *_) = forward(pair[0])
        gone = [weakref.ref(each) for each in (result, x, result.grad_fn)]
        del result, x
        assert [each() for each in gone] == [None] * 3
    finally:
        gc.enable()


def penalised(result, leaves):
    slopes = torch.autograd.grad(result.sum(), leaves, create_graph=True)
    return slopes, torch.autograd.grad(slopes[0].square().sum() + result.mean(), leaves)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_gradients_can_be_differentiated_again_with_the_same_draws_and_no_further_writes(pair, is_checkpointed):
    def step(model):
        torch.manual_seed(1)
        x = torch.randn(5, 4, requires_grad=True)
        result, _ = checkpoint(model, x, use_reentrant=False) if is_checkpointed else model(x)
        torch.rand(1)
        return penalised(result, [x, *model.parameters()]), torch.rand(1), list(model.buffers())

    agree(pair, step)


def test_a_second_derivative_uses_what_forward_overwrote_and_its_autocast(joined):
    layers = (nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Tanh()) for _ in range(2))
    models, x, found = compiled_and_eager(nn.Sequential(*layers)), torch.randn(5, 4, requires_grad=True), []
    for model in models:
        for buffer in model.buffers():  # far from where the power iteration settles
            buffer.copy_(torch.tensor([0.5, -0.5, 0.5, 0.5]))
        with torch.autocast("cpu"):
            result = model(x).float()
        found.append(penalised(result, [x, *model.parameters()]))
    close(*found, rtol=0.05, atol=0.05)
    compiled_only(models[0])


def test_a_double_backward_that_cannot_run_is_an_error_whatever_is_asked_for(joined):
    @magi_register_custom_op("training::halved", backward_fn=lambda ctx, gradient: gradient / 2)
    def halved(x: Tensor) -> Tensor:
        return x / 2

    function, leaves = magi_compile(lambda x, y: halved(x * y).sin()), torch.randn(2, 4, requires_grad=True).unbind()
    found, expected = (
        torch.autograd.grad(each(*leaves).sum(), leaves, create_graph=True) for each in (function, function.original)
    )
    close(found, expected)
    for leaf in leaves:
        with pytest.raises(BackwardError, match="double backward.*training::halved.*is_repeatable"):
            torch.autograd.grad(found[0].square().sum() + leaf.sum(), leaf, retain_graph=True)


def test_what_backward_cannot_do_is_named(pair):
    result, leaves = forward(pair[0])
    with pytest.raises(BackwardError, match="a batch of gradients"):
        torch.autograd.grad(result, leaves, torch.ones(2, 5, 3), is_grads_batched=True, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(BackwardError, match="before the forward"):
            result.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    with torch.autograd.graph.saved_tensors_hooks(torch.flatten, lambda tensor: tensor):
        result, _ = forward(pair[0])
    with pytest.raises(BackwardError, match="now has the shape"):
        result.sum().backward()


def test_hooks_may_give_back_another_layout(pair):
    def step(model):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().t().contiguous(), torch.t):
            result, leaves = forward(model)
        return torch.autograd.grad(result.square().sum(), leaves)

    agree(pair, step)


def test_a_weight_may_get_another_layout_between_forward_and_backward(pair):
    def step(model):
        found = []
        for is_moved in (False, True):
            (result, leaves), weight = forward(model), model.last.weight
            if is_moved:
                weight.data = weight.data.t().contiguous().t()
            found.append(torch.autograd.grad(result.square().sum(), leaves))
        return found

    agree(pair, step)


def test_saved_tensors_whose_sizes_depend_on_data(joined):
    def function(x, weight):
        return (x[x[:, 0] > 0] * weight).sin().sum()

    compiled, weight = magi_compile(function, dynamic_arg_dims={}), torch.randn(4, requires_grad=True)
    batches = [torch.arange(24.0).view(6, 4) - start for start in (5, 13)]
    close(*(torch.autograd.grad(sum(each(x, weight) for x in batches), weight) for each in (compiled, function)))
    compiled_only(compiled, traces=1)


def test_inside_a_checkpoint(pair):
    def step(model):
        torch.manual_seed(1)
        result, _ = checkpoint(model, torch.randn(5, 4, requires_grad=True), use_reentrant=False)
        return torch.autograd.grad(result.square().sum(), list(model.parameters())), list(model.buffers())

    agree(pair, step)


@pytest.mark.parametrize("written", range(3))
def test_a_write_to_what_is_saved_is_an_error(joined, written):
    @magi_compile
    def function(x, weight):
        return (x.flatten(0, 1) @ weight.t()).exp().unflatten(0, (2, 3))

    leaves = [torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)]
    for each in (function.original, function, function):
        result = each(*leaves)
        with torch.no_grad():
            [*leaves, result][written].add_(1)
        try:
            found = torch.autograd.grad(result, leaves, torch.ones(2, 3, 5))
        except RuntimeError as error:
            assert "modified" in str(error)
        else:  # backward computes the result again, from what it has not seen change
            assert each is function and written == 2
            close(found, torch.autograd.grad(function.original(*leaves).sum(), leaves))
    compiled_only(function)


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = x.sum(0)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale


def test_a_detached_input_a_stashed_tensor_and_a_write_to_the_output(joined):
    def function(x, other):
        return Stashing.apply(x).t() + other.detach()

    found, leaves = [], [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
    for each in (compiled := magi_compile(function), function):
        other = leaves[1].exp()
        other.sum().backward()  # its history cannot be run again
        found.append(torch.autograd.grad(each(leaves[0], other).mul_(3).square().sum(), leaves, allow_unused=True))
    close(*found)
    assert found[0][1] is None and compiled_only(compiled)


def test_an_output_without_a_gradient_gives_none(joined):
    class Withheld(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, gate: x * gate)
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    model, x = magi_compile(Net(), dynamic_arg_dims={"x": 0}), torch.randn(5, 3, requires_grad=True)
    gate, leaves = forward(model)
    Withheld.apply(x, gate).sum().backward()
    assert x.grad is not None and [each.grad for each in leaves] == [None] * len(leaves) and compiled_only(model)


def test_under_autocast_and_channels_last(joined):
    eager = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh()).to(memory_format=torch.channels_last)
    model, found = magi_compile(copy.deepcopy(eager), dynamic_arg_dims={"input": 0}), []
    x = torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last)
    for each in (model, eager):
        with torch.autocast("cpu"):
            result = each(x)
        found.append((result, torch.autograd.grad(result.flatten().float().cumsum(0).mean(), list(each.parameters()))))
    close(*found, rtol=0.05, atol=0.1)
    compiled_only(model)


def test_what_our_function_cannot_express_goes_to_torchs_loader(inductor, monkeypatch):
    def function(x, y):
        return x.mul_(y).sin()

    loaded, original = [], torch_loader.load
    monkeypatch.setattr(torch_loader, "load", lambda *given: loaded.append(given) or original(*given))
    found, leaves = [], [torch.randn(4, requires_grad=True) for _ in range(2)]
    for each in (compiled := magi_compile(function), function):
        x = leaves[0].clone()
        found.append((x, torch.autograd.grad((each(x, leaves[1]) * x).sum(), leaves)))
    close(*found)
    assert loaded and compiled_only(compiled)


def test_a_field_that_a_later_torch_adds_must_be_unused():
    record = dataclasses.make_dataclass("Record", ["is_leaf", "added"])
    assert [autograd_metadata._has_only(record(True, each), {"is_leaf"}) for each in ([], [0])] == [True, False]


RESTART = """
    started = []
    sys.addaudithook(lambda event, details: event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system")
                     and started.append(str(details[:2])))
    exec(os.environ["MODEL"])
    before = set(sys.modules)
    started.clear()
    magi_compile(model.train(), dynamic_arg_dims=dims)
    for size in (6, 9):
        arguments, found = inputs(size), []
        for function in (model, model.forward.original):
            result = function(**arguments)
            loss = result.square().mean() if isinstance(result, Tensor) else result.loss
            found.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
        with torch.no_grad():
            for weight, gradient in zip(model.parameters(), found[0][1]):
                weight -= 0.1 * gradient
    heavy = [name for name in set(sys.modules) - before if name.startswith(("torch._dynamo", "torch._inductor"))]
    emit(model, heavy=heavy, started=started)
"""
MODELS = {
    "dit": """
sys.path.append(os.environ['BENCHMARKS'])
from training import attention, dit
model, dims = dit.DiT(2, 32, 2), {'x': 1}
model.use_attention(attention)
inputs = lambda n: model.example(2, n)
assert 'torch._dynamo' not in sys.modules""",
    "llama": """
import transformers
config = transformers.LlamaConfig(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=3,
                                  num_attention_heads=4, num_key_value_heads=2, use_cache=False)
model, dims = transformers.LlamaForCausalLM(config), {'input_ids': 1, 'labels': 1}
inputs = lambda n: {name: torch.randint(50, (2, n)) for name in dims}""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_after_a_restart_with_no_compiler(project, name):
    project.write("main.py", RESTART)
    variables = {"MAGI_COMPILE_BACKEND": "inductor", "MODEL": MODELS[name], "BENCHMARKS": ROOT / "benchmarks"}
    cold = project.run(**variables)
    assert (cold["traces"], cold["eager_calls"], cold["notes"]) == (1, 0, [])
    checks = ["assert_size_stride", "assert_size_stride_grouped"]  # of backward's inputs
    assert_fully_planned(
        cold, [*checks, *(f"torch.ops.aten.{op}.default" for op in ("cumsum", "embedding_dense_backward"))]
    )
    warm = project.run(**variables)
    assert is_hit(warm) and warm["heavy"] == warm["started"] == []
