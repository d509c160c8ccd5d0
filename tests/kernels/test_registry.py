"""A kernel that is declared once is offered at every kind of call site."""

import pytest
import torch
from support import close, compiled_and_eager, compiled_only, gradients, settings
from torch import nn

from magi_compiler.kernels import autotune, operations, registry
from magi_compiler.kernels.sites.matmul import MatmulSite


@pytest.fixture
def calls(monkeypatch):
    """Registers a kernel named "new" that always wins autotuning, and lists the (n, k) of each of its calls."""
    made = []

    class New(registry.GemmKernel):
        name = "new"

        def takes(self, gemm):
            return gemm.k % 16 == 0

        def bind(self, gemm):
            def function(x, weight, bias):
                made.append(tuple(weight.shape))
                return operations.EPILOGUES[gemm.epilogue](x @ weight.T + (0 if bias is None else bias))

            return function

    registry.sources(operations.Gemm)  # ours must be in the table before it is copied
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    monkeypatch.setattr(autotune, "fastest", lambda names: "new" if "new" in names else "ATen")
    registry.register(New)
    return made


@pytest.mark.parametrize("kind", ["linear", "frozen linear", "product"])
def test_a_new_kernel_is_offered_in_inference_and_in_training(kind, calls, inductor):
    layers = nn.Sequential(nn.Linear(32, 72), nn.ReLU(), nn.Linear(72, 40))
    model, eager = compiled_and_eager(layers, config_patch=settings(frozen_weights=kind == "frozen linear"))
    x = torch.randn(64, 32)
    for _ in range(2):
        calls.clear()  # so that only the calls after autotuning remain
        if kind == "product":
            close(gradients(model, x), gradients(eager, x), atol=1e-4)
        else:
            with torch.no_grad():
                close(model(x), eager(x))
    assert (72, 32) in calls and all(k % 16 == 0 for _, k in calls)
    assert any(name == "new" and each.startswith(kind) for each, name in compiled_only(model).kernels.items())


def test_a_winner_gets_only_the_sizes_of_its_class_that_it_takes(calls):
    site = MatmulSite("", {}, autotune.Tuner(lambda question: "new", lambda question, choice: None))
    for k in (32, 34, 48):
        left, right, out = torch.randn(64, k), torch.randn(k, 64), torch.empty(64, 64)
        site.run(None, left, right, out)
        close(out, left @ right)
    assert calls == [(64, 32), (64, 48)]


def test_a_kernel_is_offered_only_for_its_device(calls):
    gemm = operations.Gemm(torch.float32, 32, 32, "rows")
    on_cpu = type(registry.offered(gemm, {})["new"])
    on_gpu = registry.register(type("OnGpu", (on_cpu,), {"device": "cuda"}))
    offered = registry.offered(gemm._replace(device="cuda"), {})
    assert list(offered) == ["ATen", "new"] and type(offered["new"]) is on_gpu
    assert type(registry.offered(gemm, {})["new"]) is on_cpu
