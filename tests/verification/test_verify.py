"""`verify` passes what is right, names the stage or piece that is wrong, and leaves the user's objects alone."""

import copy
import dataclasses
import functools
import pickle
import random
import threading

import pytest
import torch
from support import Block, Stack, close, settings
from torch import Tensor, nn
from torch.nn import functional as F

from magi_compiler import (
    Backend,
    MagiError,
    backends,
    disabled,
    explain,
    magi_compile,
    register_backend,
    register_pass,
    verify,
)
from magi_compiler.passes import manager

X = torch.linspace(-1, 1, 24).reshape(3, 8)
CALLS = 0
SEEN = []
TOTAL = torch.zeros(8)


@pytest.fixture(autouse=True)
def private_registries(monkeypatch):
    monkeypatch.setattr(backends, "_registered", {})
    monkeypatch.setattr(manager, "_passes", {})


def replace(module, old, new):
    for node in module.graph.find_nodes(op="call_method", target=old):
        node.op, node.target = "call_function", new
    module.recompile()
    return module


def with_backend(old, new):
    """The settings of a backend that calls the function `new` in place of the tensor method `old`."""

    class Replacing(Backend):
        def compile(self, piece):
            return piece.module()

        def save(self, compiled):
            return pickle.dumps(compiled)

        def load(self, saved):
            return replace(pickle.loads(saved), old, new)

    register_backend("replacing", Replacing)
    return settings(backend="replacing")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(8, 2)

    def forward(self, x: Tensor, counts=None):
        if counts is not None:
            counts.add_(1)
        x = F.dropout(self.norm(x), 0.25, self.training)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).sigmoid()


def test_it_leaves_the_model_the_arguments_the_generators_and_the_reports_alone():
    model = magi_compile(Net())
    magi_compile(model.layers[0])
    model(X).sum().backward()
    x, counts = X.clone().requires_grad_(), torch.zeros(2)

    def snapshot():
        tensors = (model.state_dict(), [each.grad for each in model.parameters()], x, counts, torch.get_rng_state())
        return copy.deepcopy(tensors), (explain(model).to_dict(), explain(model.layers[0]).to_dict(), random.getstate())

    before, targets = snapshot(), set(explain())
    result = verify(model, x * 2, counts=counts)
    assert result and result.compared["gradients"] == 11 and "Net agrees with eager" in str(result)
    close(snapshot()[0], before[0], rtol=0, atol=0)
    assert snapshot()[1] == before[1] and x.grad is None and set(explain()) <= targets


def test_every_kind_of_target_is_run_with_its_own_settings():
    wrong = functools.partial(magi_compile, config_patch=with_backend("tanh", torch.sin))

    @wrong
    class Decorated(Block):
        pass

    class Plain:
        def __init__(self):
            self.lock, self.library = threading.Lock(), torch  # neither can be copied

        @wrong
        def encode(self, x):
            return x.tanh()

        @classmethod
        @wrong
        def build(cls, x):
            return x.tanh()

    targets = [wrong(Block()), Decorated(), Decorated().forward, wrong(Block().forward), wrong(lambda x: x.tanh())]
    for target in (*targets, Plain().encode, Plain.build):
        assert verify(target, X).stage == "backend", target
    for target in (Decorated, 3, Plain()):
        with pytest.raises(MagiError, match="Pass "):
            verify(target, X)


def test_an_undecorated_target_is_compiled_and_stays_undecorated():
    model = Block()
    model.register_forward_pre_hook(lambda module, args: args[:1])
    assert verify(model, X, "for the hook") and "forward" not in vars(model)
    assert verify(model.forward, X) and verify(torch.sin, X) and verify(functools.partial(F.linear, weight=X), X)


def test_under_inference_mode_and_with_graph_breaks():
    def broken(x):
        y = x.cos()
        torch._dynamo.graph_break()
        return y.tanh()

    model = Net().eval()
    with torch.inference_mode():
        assert verify(model, X.clone(), counts=torch.zeros(2))
    assert verify(magi_compile(broken, config_patch=settings(fullgraph=False)), X)


def count(x):
    global CALLS
    CALLS += 1
    SEEN.append(x.tanh())
    TOTAL.add_(x.detach().sum(0))
    return x * CALLS


def test_closures_and_globals_are_copied_and_compared():
    model, steps = Net(), 0

    def step(x):
        nonlocal steps
        steps += 1
        return count(model.norm(x)) + steps

    result = verify(step, X)
    assert result and result.compared["gradients"] == 2, result
    result = verify(magi_compile(step, config_patch=with_backend("tanh", torch.sin)), X)
    assert result.differences[0].startswith("SEEN[0]: ")
    assert (CALLS, SEEN, steps, model.norm.num_batches_tracked, model.norm.weight.grad) == (0, [], 0, 0, None)
    assert not TOTAL.any()


@pytest.mark.parametrize(
    ("op", "piece", "where"), [("tanh", 2, ["layers.0", "layers.1", "layers.2"]), ("sigmoid", 3, [])]
)
def test_it_names_the_piece_that_a_backend_gets_wrong(op, piece, where):
    result = verify(magi_compile(Net(), config_patch=with_backend(op, torch.sin)), X)
    assert not result and (result.stage, result.piece, result.where) == ("backend", piece, where)
    assert f"piece {piece} (" in str(result) and "output: " in str(result)
    assert list(backends._registered) == ["replacing"]


@dataclasses.dataclass
class Output:
    parts: dict


def nested(x, out):
    out.copy_(x.detach().cos())
    return Output({"a": [x.exp(), (x.detach().tanh(), 3)]})


FAULTS = {
    "output.parts['a'][1][0]: 22 of 24": ("tanh", lambda x: x.tanh() * 1.001),
    "output.parts['a'][1][0]: its dtype": ("tanh", lambda x: x.tanh().double()),
    "out: ": ("cos", torch.sin),
    "the gradient of x: ": ("exp", lambda x: x.exp().detach() + (x - x.detach())),
    "the random generator of cpu": ("cos", lambda x: x.cos() + 0 * torch.rand(1)),
    "The compiled call raised ZeroDivisionError": ("cos", lambda x: 1 / 0),
}


@pytest.mark.parametrize("expected", FAULTS)
def test_each_kind_of_difference_is_found(expected):
    target = magi_compile(nested, config_patch=with_backend(*FAULTS[expected]))
    result = verify(target, X.clone().requires_grad_(), torch.zeros(3, 8))
    assert result.stage == "backend" and len(result.differences) == 1 and result.differences[0].startswith(expected)


def test_it_names_the_pass_that_is_wrong():
    register_pass(lambda module: None, name="harmless")
    register_pass(lambda module: replace(module, "tanh", torch.sin), name="careless")
    register_pass(lambda module: None, name="later")
    result = verify(Stack(), X)
    assert result.stage == "pass" and "the pass careless" in result.cause


def test_it_names_the_trace_and_tells_it_from_code_that_is_not_repeatable():
    assert verify(lambda x: x + torch.compiler.is_compiling(), X).stage == "trace"
    assert verify(lambda x: x + random.SystemRandom().random(), X).stage == "eager"


def test_it_names_the_cache(monkeypatch):
    from magi_compiler.backends.eager import EagerBackend

    def save(self, compiled):
        spoilt = [each._replace(method="sin") if "tanh" in each else each for each in compiled.instructions]
        return original(self, compiled._replace(instructions=spoilt))

    original, model = EagerBackend.save, magi_compile(Block())
    with monkeypatch.context() as patch:
        patch.setattr(EagerBackend, "save", save)
        model(X)
    assert verify(model, X).stage == "cache"


def test_a_call_that_ran_eagerly_is_not_a_pass():
    for options in (
        {"enable_if": lambda: False},
        {"config_patch": settings(compile_mode="NONE")},
        {"config_patch": settings(compile_on_miss=False)},
    ):
        result = verify(magi_compile(Block(), **options), X)
        assert not result and result.stage == "not compiled" and "ran eagerly" in str(result)
    with disabled():
        assert verify(Block(), X).stage == "not compiled"
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        verify(Block(), X.T)


def unrounded_tanh(x):
    """As right as eager's, but with other rounding errors."""
    return 2 * (2 * x).sigmoid() - 1


def biased_tanh(x):
    return x.tanh() * 1.25


@pytest.mark.parametrize("case", ["bfloat16", "autocast", "noise"])
def test_low_precision_is_judged_against_eagers_own_error(case):
    class Noisy(Stack):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

    dtype = torch.float32 if case == "autocast" else torch.bfloat16
    model, x = (Noisy if case == "noise" else Stack)(6, 32).to(dtype), torch.randn(16, 32, dtype=dtype) * 2
    with torch.autocast("cpu", torch.bfloat16, enabled=case == "autocast"):
        for tanh, is_right in ((unrounded_tanh, True), (biased_tanh, False)):
            result = verify(magi_compile(model, config_patch=with_backend("tanh", tanh)), x)
            assert bool(result) == is_right, result


def test_a_transformers_output_with_a_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).eval()
    tokens = torch.arange(6)[None]
    with torch.no_grad():
        past = model(tokens).past_key_values
        result = verify(magi_compile(model), tokens[:, :2], past_key_values=past)
    assert result and result.compared["outputs"] >= 3 and past.get_seq_length() == 6, result


def test_with_inductor_it_passes_and_names_a_wrong_matrix_kernel(inductor, monkeypatch):
    from magi_compiler.kernels.sites.linear import LinearSite

    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), torch.randn(32, 64)
    original = LinearSite.function_for
    with torch.no_grad():
        assert verify(model, x)
        monkeypatch.setattr(LinearSite, "function_for", lambda *args: lambda *given: original(*args)(*given) + 0.01)
        result = verify(model, x)
    assert (result.stage, result.piece) == ("matrix kernel", 1), result
