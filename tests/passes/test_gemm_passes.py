"""Which products share a call site or take an epilogue, and that each arrangement gives eager's answer."""

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, settings
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

from magi_compiler.backends.eager import EagerBackend
from magi_compiler.backends.inductor import compile as inductor_compile
from magi_compiler.kernels import autotune
from magi_compiler.passes.site_ops import may_have_sites


class Layers(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(12, 12, bias=has_bias) for has_bias in (True, False, True, True))
        self.body = body

    def forward(self, x, y):
        return self.body(self, x, y)


@pytest.fixture
def sites(inductor, monkeypatch):
    """Lists the call sites of each piece in words, such as "linear silu gate". Our kernel always wins autotuning."""
    found, real = [], inductor_compile._run_passes

    def run_passes(graph, *others):
        real(graph, *others)
        for node in graph.nodes:
            if getattr(node.target, "namespace", None) == "magi_compiler":
                extras = [name for name, each in zip(("gate", "residual"), node.args[3:-1], strict=False) if each]
                found.append(" ".join([node.target.name().split("::")[1], node.args[-1], *extras]))

    monkeypatch.setattr(inductor_compile, "_run_passes", run_passes)
    monkeypatch.setattr(autotune, "fastest", lambda names: "in-place" if "in-place" in names else "ATen")
    return found


def check(body, **switches):
    options = {"dynamic_arg_dims": {"x": 1, "y": 1}, "config_patch": settings(pass_config=switches)}
    model, eager = compiled_and_eager(Layers(body), **options)
    for length in (5, 2, 40):
        x, y = torch.randn(2, length, 12), torch.randn(2, length, 12)
        eager_x, eager_y = x.clone(), y.clone()
        with torch.no_grad():
            close((model(x, y), x, y), (eager(eager_x, eager_y), eager_x, eager_y), check_stride=True)
    compiled_only(model, traces=1)


def block(m, x, y):
    swiglu = x + m.c(F.silu(m.a(y)) * m.b(y))
    return m.a(swiglu), m.b(swiglu).relu(), m.d(swiglu)


def test_a_transformers_block_needs_no_kernel_between_its_products(sites):
    check(block)
    assert sites == ["linear silu", "linear none gate", "linear none residual", "sibling_linear none relu none"]


def test_the_switches(sites):
    check(block, residual_fusion=False, horizontal_fusion=False)
    assert sites == ["linear silu", "linear none", "linear none", "linear none", "linear relu", "linear none"]


def test_a_layer_that_writes_to_out_gets_no_site(sites):
    check(lambda m, x, y: m.b(F.linear(x, m.a.weight, out=y)))
    assert sites == ["linear none"]


def test_steps_in_place_and_products_that_are_written_with_an_operator(sites):
    def body(m, x, y):
        h = F.relu(m.a(x), inplace=True)
        h *= y
        h += x
        return h, h @ m.b.weight.T + y @ m.c.weight

    check(body)
    assert sites == ["linear relu gate residual", "linear none", "linear none residual"]


def test_a_product_does_not_move_across_a_write(sites):
    def body(m, x, y):
        first, second = m.a(x), m.b(y)
        x.mul_(2)
        y += second
        return first + y, m.c(x)

    check(body)
    assert sites == ["linear none"] * 3


def test_what_an_epilogue_cannot_express_stays_outside(sites):
    def body(m, x, y):
        twice, used_before = m.a(x), m.b(y)
        before = used_before.sum()
        broadcast, scaled = m.c(x.sin()) * y[:, :1], torch.add(m.d(x.cos()), y, alpha=2)
        return twice + twice, before, used_before.relu_(), broadcast, scaled, m.a(y.sin()) + y.double()

    check(body)
    assert sites == ["linear none"] * 5


def test_a_later_change_of_an_operands_shape_misleads_no_pass(sites):
    def body(m, x, y):
        h = x[:1] * 2
        return m.a(h), h.squeeze_(0)

    check(body)
    assert sites == []


def forward_mode(m, x, y):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, y)
        return forward_ad.unpack_dual(m.a(dual) + dual).tangent


def recorded(m, x, y):
    with torch.enable_grad():
        return m.a(x)


@pytest.mark.parametrize(
    "body, expected", [(forward_mode, False), (recorded, False), (lambda m, x, y: x @ m.a.weight.T, True)]
)
def test_derivatives_pass_through_no_site(body, expected, monkeypatch):
    found, real = [], EagerBackend.compile

    def compile(self, request):
        found.append(may_have_sites(request.piece.graph))
        return real(self, request)

    monkeypatch.setattr(EagerBackend, "compile", compile)
    model, _ = compiled_and_eager(Layers(body), dynamic_arg_dims={})
    with torch.no_grad():
        model(torch.randn(3, 12), torch.randn(3, 12))
    assert found == [expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_experts_of_a_mixture_get_a_call_site(sites, dtype):
    moe = pytest.importorskip("transformers.integrations.moe")

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.randn(3, 8, 16))

        def forward(self, x, ends):
            return moe._grouped_linear(x, self.weights, ends) * 2

    model, eager = compiled_and_eager(Experts().to(dtype), dynamic_arg_dims={"x": 0})
    for ends in ([2, 2, 5], [0, 30, 70]):
        operands = torch.randn(ends[-1], 16, dtype=dtype), torch.tensor(ends, dtype=torch.int32)
        with torch.no_grad():
            close(model(*operands), eager(*operands), rtol=1e-4 if dtype is torch.float32 else 0.02)
    assert not compiled_only(model, traces=1).notes and sites == ["grouped_linear "]
