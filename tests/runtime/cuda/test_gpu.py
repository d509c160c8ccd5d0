"""The main paths on a CUDA device."""

import pytest
import torch
from support import Stack, close, compiled_only, gradients, is_hit, settings, twins

from magi_compiler import explain, wait_for_compiles

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("boundary", [False, True])
def test_inference_and_gradients(boundary, backend):
    model, eager = twins(Stack(boundary=boundary).cuda())
    for rows in (4, 9):
        x = torch.randn(rows, 8, device="cuda")
        close(gradients(model, x), gradients(eager, x))
        with torch.no_grad():
            close(model(x), eager(x))
    compiled_only(model, traces=2)


def test_moving_to_the_device_and_random_numbers(backend):
    model, eager = twins(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5)))
    for device in ("cpu", "cuda"):
        x = torch.randn(4, 8, device=device)
        close(gradients(model.to(device), x), gradients(eager.to(device), x))
    compiled_only(model, traces=2)


def test_a_restart(project):
    project.write(
        "main.py",
        """
        from magi_compiler.demo.workloads import diffusion_transformer
        workload = diffusion_transformer(depth=3).to("cuda")
        with torch.no_grad():
            expected = workload.run()
            torch.testing.assert_close(workload.run(workload.magi_compile()), expected, rtol=1e-3, atol=1e-3)
        emit(workload.model)
        """,
    )
    project.run(MAGI_COMPILE_BACKEND="inductor")
    assert is_hit(project.run(MAGI_COMPILE_BACKEND="inductor"))


def test_compiling_in_the_background(inductor):
    pytest.importorskip("cloudpickle")
    model, eager = twins(Stack(boundary=True).cuda(), config_patch=settings(compile_on_miss="background"))
    x = torch.randn(4, 8, device="cuda")
    for _ in range(2):
        close(gradients(model, x), gradients(eager, x))
        assert wait_for_compiles(200)
    report = explain(model)
    assert (report.traces, report.background_compiles, report.cache_hits, report.eager_calls) == (0, 1, 1, 1)
