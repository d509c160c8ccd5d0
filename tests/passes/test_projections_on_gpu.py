"""Which linear layers get call sites on a GPU, what those take in, and that each arrangement gives eager's answer."""

import json

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, is_hit, settings
from torch import nn
from torch.nn import functional as F

from magi_compiler.backends.inductor import compile as inductor_compile
from magi_compiler.kernels.cuda.projections import TritonProjections

pytestmark = pytest.mark.gpu
WIDTH = 256


class Layers(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.biased, self.scale, self.body = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.rand(WIDTH) + 0.5), body

    def norm(self, x, dim=-1):
        wide = x.to(torch.float32)
        return self.scale * (wide * torch.rsqrt(wide.pow(2).mean(dim, keepdim=True) + 1e-6)).to(x.dtype)

    def forward(self, input):
        return self.body(self, input)


@pytest.fixture
def sites(monkeypatch):
    """Lists the call sites of each piece in words, such as "norm silu*none residual". Only ATen is offered at them."""
    found, real = [], inductor_compile._run_passes

    def run_passes(graph, *others):
        real(graph, *others)
        for node in (each for each in graph.nodes if "projection" in str(each.target)):
            (_, norm, _, _, gate, residual, options) = node.args
            epilogues, is_product, _ = json.loads(options)
            parts = [norm and "norm", "+*"[is_product].join(epilogues), gate and "gate", residual and "residual"]
            found.append(" ".join(filter(None, parts)))

    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "inductor")
    monkeypatch.setattr(inductor_compile, "_run_passes", run_passes)
    monkeypatch.setattr(TritonProjections, "variants", classmethod(lambda cls, operation: []))
    return found


def check(model, *shapes, dims=None, **patch):
    options = {"dynamic_arg_dims": {"input": dims or []}, "config_patch": settings(**patch)}
    model, eager = compiled_and_eager(model.cuda().bfloat16(), **options)
    for shape in shapes:
        x = torch.randn(*shape, WIDTH, dtype=torch.bfloat16, device="cuda")
        with torch.no_grad():
            close((model(given := x.clone()), given), (eager(x), x), rtol=0.03, atol=0.03)
    assert compiled_only(model, traces=1).notes == []


def block(m, x):
    q, k, v = (layer(h) for h in [m.norm(x)] for layer in (m.a, m.b, m.c))
    x = x + m.d(q - k - v)
    h = F.rms_norm(x, (WIDTH,), m.scale, 1e-5)
    return x + m.biased(F.silu(m.a(h)) * m.b(h))


def test_each_layer_of_a_decoding_step_has_four_sites_for_any_batch(sites):
    check(nn.Sequential(*(Layers(block) for _ in range(3))), (2, 1), (70, 1), dims=[0], frozen_weights=True)
    assert sites == ["norm none+none+none", "none residual", "norm silu*none", "none residual"]


def test_the_switches(sites):
    check(Layers(block), (1, 2), pass_config={"norm_fusion": False, "horizontal_fusion": False})
    assert sites == ["none", "none", "none", "none residual", "silu", "none gate", "none residual"]


@pytest.mark.parametrize(("shape", "dims"), [((1, 5), [1]), ((5,), [0]), ((65, 1), [0]), ((1, 65), [])])
def test_layers_that_may_have_many_rows_are_left_to_inductor(sites, shape, dims):
    check(Layers(lambda m, x: m.a(x)), shape, dims=dims)
    assert sites == []


def test_on_many_rows_only_a_gelu_between_layers_gets_a_site(sites):
    def body(m, x):
        def gelu(layer, y, approximate="tanh"):
            return F.gelu(layer(y), approximate=approximate)

        between = m.a(F.dropout(gelu(m.biased, m.norm(x)), 0.1, training=False))
        return between, m.a(gelu(m.biased, x * 2, "none")), m.a(gelu(m.b, x * 3)), gelu(m.biased, x * 4) + x

    check(Layers(body), (1, 300), (1, 5), dims=[1])
    assert sites == ["gelu_tanh"]


def test_what_must_not_be_fused(sites):
    def body(m, x):
        returned = m.norm(x)
        found = [returned, m.a(returned), m.a(m.norm(x, dim=0)), m.a(h := m.norm(x * 2)) + h]
        gate = F.silu(m.a(y := x * 3))
        found += [gate, m.b(y) * gate, m.a(y := x * 4) * m.biased(y)]
        before_a_write = m.norm(x)
        x.add_(1)
        return *found, m.c(before_a_write)

    check(Layers(body), (3,))
    assert sites == ["none", "none", "none residual", "silu", "none gate", "none", "none gate", "none"]


def test_a_restart_runs_our_kernel_without_triton(project):
    project.write(
        "main.py",
        """
        from magi_compiler._torch import cuda_launch
        from magi_compiler.kernels.cuda import timing

        loaded, load = [], cuda_launch.load
        cuda_launch.load = lambda *args: loaded.append(args[1]) or load(*args)
        timing.fastest = lambda candidates, *others: list(candidates)[-1]
        model = nn.Sequential(nn.RMSNorm(256, 1e-5), nn.Linear(256, 256), nn.SiLU()).cuda().half()
        x = torch.randn(1, 256, device="cuda").half()
        with torch.no_grad():
            expected = model(x)
            magi_compile(model, dynamic_arg_dims={"input": []})
            torch.testing.assert_close(model(x), expected, rtol=2e-3, atol=2e-3)
        heavy = [name for name in ("torch._inductor.compile_fx", "triton") if name in sys.modules]
        emit(model, loaded=loaded, heavy=heavy)
        """,
    )
    cold = project.run(MAGI_COMPILE_BACKEND="inductor")
    warm = project.run(MAGI_COMPILE_BACKEND="inductor", SEED=1, PATH="", CC="none", CXX="none")
    assert cold["loaded"] == ["project"] * 2  # of the three tiles, two are the same at this width
    assert [name.split()[0] for name in warm["kernels"].values()] == ["Triton"]
    assert is_hit(warm) and (warm["loaded"], warm["heavy"], warm["stderr"]) == (["project"], [], "")
