"""torchao's quantised models, compiled against eager."""

import copy

import pytest
import torch
from support import Stack, close, compiled_only, settings
from torch import nn
from torch.nn import functional as F

from magi_compiler import explain, magi_compile, verify
from magi_compiler.backends.inductor.load import torch_loader
from magi_compiler.guards import steps
from magi_compiler.kernels import autotune, quantised
from magi_compiler.kernels.sites.quantised_linear import QuantisedLinearSite

ao = pytest.importorskip("torchao.quantization")
int4 = pytest.importorskip("torchao.prototype.quantization.int4")

LOCAL = {"set_inductor_config": False}  # or torchao changes torch's settings for the whole process
INT8 = ao.Int8WeightOnlyConfig(**LOCAL)
DYNAMIC = ao.Int8DynamicActivationInt8WeightConfig(**LOCAL)
UNPACKED = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
PACKED = int4.PrototypeInt4WeightOnlyConfig(group_size=32, **LOCAL)
KNOWN = [
    *(INT8, DYNAMIC, UNPACKED, PACKED),
    ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(16), **LOCAL),
    ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), **LOCAL),
    ao.Int8DynamicActivationInt8WeightConfig(reduce_range=True, **LOCAL),
    ao.Int8DynamicActivationInt8WeightConfig(granularity=[ao.PerRow(), ao.PerTensor()], **LOCAL),
    ao.IntxWeightOnlyConfig(torch.int4),
]
UNKNOWN = [
    ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType.ASYMMETRIC, **LOCAL),
    ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor(), **LOCAL),
    ao.Int8DynamicActivationIntxWeightConfig(torch.int4),
]


def quantise(module, config):
    ao.quantize_(module, config, filter_fn=lambda each, _: isinstance(each, nn.Linear | nn.Embedding))
    return module


class SideBySide(nn.Module):
    def __init__(self, configs, dtype=torch.float32):
        super().__init__()
        layers = (quantise(nn.Linear(64, 96, bias=at % 2, dtype=dtype), each) for at, each in enumerate(configs))
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


class Tied(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 64, padding_idx=0), quantise(nn.Linear(64, 50), config)
        self.embedding.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def graphs(model):
    return "\n".join(piece.texts["graph"] for piece in explain(model).variants[-1].pieces)


def is_taken_apart(model):
    return "torchao" not in graphs(model)


@torch.no_grad()
def matches(model, x):
    tolerances = {"rtol": 0, "atol": 2**-5} if x.dtype == torch.bfloat16 else {}
    close(model(x), model.forward.original(x), **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_known_kind_reaches_the_piece_as_plain_tensors(dtype):
    model = magi_compile(SideBySide(KNOWN, dtype))
    matches(model, torch.randn(2, 5, 64, dtype=dtype))
    assert is_taken_apart(model) and compiled_only(model, pieces=1)


def test_other_kinds_stay_whole():
    model = magi_compile(SideBySide(UNKNOWN))
    matches(model, torch.randn(5, 64))
    assert graphs(model).count("torchao") == len(UNKNOWN)


@pytest.mark.parametrize("config", [INT8, DYNAMIC, UNPACKED])
def test_an_embedding_and_its_tied_head(config):
    model = magi_compile(Tied(config))
    matches(model, torch.randint(50, (2, 7)))
    assert is_taken_apart(model)


def test_layers_share_a_bare_call_that_runs_our_kernel_and_is_stored(inductor, monkeypatch):
    monkeypatch.setattr(autotune, "fastest", lambda candidates: list(candidates)[-1])
    monkeypatch.setattr(torch_loader, "load", lambda *_: pytest.fail("a piece needs Inductor to load"))
    eager = nn.Sequential(
        Tied(DYNAMIC), nn.Linear(50, 64), Stack(width=64), nn.Linear(2, 64), SideBySide([UNPACKED, PACKED])
    )
    quantise(eager[2], INT8)
    for counts in ({"traces": 1}, {"traces": 0, "piece_compiles": 0}):
        model = magi_compile(copy.deepcopy(eager), dynamic_arg_dims={"input": 1})
        for length in (3, 20):
            matches(model, torch.randint(50, (1, length)))
        report = compiled_only(model, pieces=5, unique_pieces=3, **counts)
        chosen = [name for problem, name in report.kernels.items() if problem.startswith("quantised")]
        assert len(chosen) >= 10 and set(chosen) == {"quantised"}


class Block(SideBySide):
    def forward(self, x, y):
        gate, up, q, k, v, other = self.layers
        return y + F.silu(gate(x)) * up(x), q(y[..., :64]), *(each(x) for each in (k, v, other))


def test_siblings_activations_gates_and_residuals_are_fused(inductor, monkeypatch):
    """Even frozen weights are neither merged nor copied."""
    monkeypatch.setattr(autotune, "fastest", lambda candidates: list(candidates)[-1])
    model = magi_compile(Block([INT8, INT8, INT8, INT8, UNPACKED, DYNAMIC]), config_patch=settings(frozen_weights=True))
    x, y = torch.randn(2, 5, 64), torch.randn(2, 5, 96)
    with torch.no_grad():
        close(model(x, y), model.forward.original(x, y))
    sites = [
        problem.partition(", 8 to 15 rows")[0].split(", torch.float32, ") for problem in compiled_only(model).kernels
    ]
    assert {(layers.count("groups"), layers.partition(" with ")[2], options) for layers, options in sites} == {
        (3, "", "int8, float32, silu none none"),
        (1, "a gate with a residual", "int8, float32, none"),
        (1, "", "int8, float32, none"),
        (1, "", "int8 x int8, float32, none"),
    }


@pytest.mark.slow
@torch.no_grad()
def test_verify_names_a_wrong_quantised_kernel(inductor, monkeypatch):
    real = QuantisedLinearSite.function_for
    monkeypatch.setattr(QuantisedLinearSite, "function_for", lambda *args: lambda *given: real(*args)(*given) + 1)
    result = verify(SideBySide([INT8]), torch.randn(3, 64))
    assert result.stage == "matrix kernel" and "quantised_kernels" in result.cause, result


def test_weights_stay_live():
    model, x = magi_compile(SideBySide([INT8, PACKED])), torch.randn(3, 64)
    matches(model, x)
    first, second = model.layers
    first.weight.qdata[0] = 5
    first.weight.scale = first.weight.scale * 2
    second.weight = quantise(nn.Linear(64, 96), PACKED).weight
    matches(model, x)
    compiled_only(model, traces=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: setattr(weight, "act_quant_kwargs", None),
        lambda weight: setattr(weight.act_quant_kwargs, "reduce_range", True),
        lambda weight: setattr(weight.act_quant_kwargs, "granularity", ao.PerTensor()),
        lambda weight: setattr(weight.act_quant_kwargs, "mapping_type", ao.MappingType.ASYMMETRIC),
        lambda weight: setattr(weight, "act_pre_scale", torch.rand(64)),
        lambda weight: weight.block_size.__setitem__(1, 32),
        lambda weight: setattr(weight, "zero_point", None),
    ],
)
def test_guards_notice_a_change_without_flattening_the_weight(change):
    model, x = magi_compile(SideBySide([DYNAMIC])), torch.randn(3, 64)
    matches(model, x)
    loads = [each for each in model.forward.target.variants[0].program.guards.steps if isinstance(each, steps.Load)]
    assert "flatten" not in str(loads) and "metadata" not in str(loads)
    change(model.layers[0].weight)
    matches(model, x)
    compiled_only(model, traces=2)


def test_a_formula_that_is_not_torchaos_is_not_used(monkeypatch):
    monkeypatch.setitem(quantised.LARGEST_ACTIVATION, "int8 x int8", 126)
    model = magi_compile(SideBySide([DYNAMIC]))
    matches(model, torch.randn(3, 64))
    assert not is_taken_apart(model)


def test_a_weight_that_the_call_writes_to_stays_whole():
    def double_and_use(x, weight):
        weight.scale.mul_(2)
        return F.linear(x, weight)

    function, x, weight = magi_compile(double_and_use), torch.randn(3, 64), SideBySide([INT8]).layers[0].weight
    copied = copy.deepcopy(weight)
    close(function(x, weight), double_and_use(x, copied))
    assert not is_taken_apart(function)


def test_gradients_pass_through_torchaos_own_code():
    model, x = magi_compile(SideBySide([INT8])), torch.randn(3, 64, requires_grad=True)
    close(*(torch.autograd.grad(run(x)[0].square().sum(), x) for run in (model, model.forward.original)))
    assert not is_taken_apart(model)


def test_the_switch():
    model = magi_compile(SideBySide([INT8]), config_patch=settings(pass_config={"quantised_weights": False}))
    matches(model, torch.randn(3, 64))
    assert not is_taken_apart(model)
