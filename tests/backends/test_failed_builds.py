"""What becomes of a piece when Inductor fails on it, or when its kernels or a registered one do not build."""

from concurrent.futures import Future

import pytest
import torch
from support import close, compiled_and_eager, compiled_only
from torch import nn
from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides
from torch._inductor.scheduler import Scheduler

from magi_compiler import explain
from magi_compiler.backends.inductor.cpp import bindings, toolchain
from magi_compiler.errors import CompileError, MagiWarning


@pytest.mark.parametrize("error, is_stored", [(toolchain.BuildInterrupted, False), (CompileError, True)])
def test_the_piece_is_used_but_is_stored_only_if_the_source_is_at_fault(error, is_stored, inductor, monkeypatch):
    def run(**counts):
        model, eager = compiled_and_eager(nn.Linear(8, 8))
        with torch.no_grad():
            close(model(x := torch.randn(4, 8)), eager(x))
        return compiled_only(model, **counts)

    failed = Future()
    failed.set_exception(error("The compiler stopped."))
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "build_kernel_libraries", lambda *_: {"in_place.cpp": failed})
        assert "The compiler stopped." in str(run(piece_compiles=1))
    later = run(piece_compiles=0 if is_stored else 1)
    assert is_stored or "The compiler stopped." not in str(later)
    run(traces=0, piece_compiles=0)


def test_a_piece_whose_cpp_does_not_compile_runs_op_by_op_also_after_a_restart(inductor, monkeypatch):
    def run(compiles):
        model, eager = compiled_and_eager(nn.Sequential(nn.Tanh(), nn.Softsign()))
        with pytest.warns(MagiWarning, match="op by op, because .* does not compile.*no_such_tanh") as caught:
            for _ in range(2):
                close(model(x := torch.randn(4, 8)), eager(x))
        report = explain(model)
        assert [each.category for each in caught].count(MagiWarning) == 1 and "no_such_tanh" in str(report.notes)
        assert (report.traces, report.piece_compiles, report.eager_calls) == (compiles, compiles, 0)

    for overrides in (CppOverrides, CppVecOverrides):
        monkeypatch.setattr(overrides, "tanh", staticmethod(lambda x: f"no_such_tanh({x})"))
    run(compiles=1)
    run(compiles=0)


def test_a_compiler_that_cannot_build_any_module_is_an_error(inductor, monkeypatch):
    monkeypatch.setattr(bindings, "_SUPPORT", "#error too old")
    monkeypatch.setattr(bindings, "HEADER", "")  # which saves the time to parse it
    monkeypatch.setattr(bindings, "_LIGHT_HEADER", "")
    monkeypatch.setattr(bindings, "_includes", lambda kernels: [])
    with pytest.raises(CompileError, match="(?s)could not build a kernel.*Set CXX"):
        compiled_and_eager(nn.Sequential(nn.Tanh(), nn.Softsign()))[0](torch.randn(4, 8))


@pytest.mark.parametrize("error", [AssertionError, OSError])
def test_a_bug_of_inductor_costs_only_speed_but_a_full_disk_is_an_error(error, inductor, monkeypatch):
    def fail(*args):
        raise error("planted")

    monkeypatch.setattr(Scheduler, "codegen", fail)
    model, eager = compiled_and_eager(nn.Sequential(nn.Tanh(), nn.Softsign()))
    x = torch.randn(4, 8, requires_grad=True)
    with pytest.raises(CompileError) if error is OSError else pytest.warns(MagiWarning) as caught:
        close(*(torch.autograd.grad(each(x).sum(), x) for each in (model, eager)))
    assert "planted" in str(caught.value if error is OSError else caught.pop(MagiWarning).message)
