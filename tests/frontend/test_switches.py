"""Turning the compiler off, and the settings that trade safety or completeness for something else."""

import asyncio
import re
import threading

import pytest
import torch
from support import ROOT, Stack, close, compiled_and_eager, compiled_only, gradients, settings, wave
from torch import Tensor

import magi_compiler
from magi_compiler import (
    MagiError,
    MagiWarning,
    can_compile,
    disabled,
    explain,
    is_enabled,
    machine,
    magi_compile,
    set_enabled,
    switches,
)
from magi_compiler._torch import versions
from magi_compiler._torch.dynamo import capturing

X = torch.ones(3)


@pytest.fixture
def probe():
    """Returns whether it ran compiled."""
    function = magi_compile(lambda x: x + torch.compiler.is_compiling())
    assert function(X)[0] == 2
    return lambda call=function: bool(call(X)[0] == 2), function


@pytest.mark.parametrize("stop", [None, "MAGI_COMPILE_DISABLE", "TORCH_COMPILE_DISABLE"])
@pytest.mark.parametrize("chosen", [None, True, False])
@pytest.mark.parametrize("variable", ["", "1", "0"])
def test_the_order_of_strength(probe, monkeypatch, stop, chosen, variable):
    is_compiled, function = probe
    monkeypatch.setenv("MAGI_COMPILE_ENABLE", variable)
    if stop:
        monkeypatch.setenv(stop, "1")
    assert set_enabled(chosen) is (variable != "0")
    assert is_compiled() is is_enabled() is (not stop and (variable != "0" if chosen is None else chosen))
    with disabled():
        assert not is_compiled() and not is_enabled()
        assert is_compiled(function.compiled) is (not stop)
    assert not is_compiled(function.original)
    assert explain(function).traces == 1


def test_a_target_decorated_while_off_compiles_once_on(monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_DISABLE", "yes")
    model, eager = compiled_and_eager(Stack())
    x = torch.randn(3, 8)
    close(model(x), eager(x))
    assert (explain(model).traces, explain(model).eager_calls) == (0, 1)
    monkeypatch.setenv("MAGI_COMPILE_DISABLE", "0")
    close(model(x), eager(x))
    assert (explain(model).traces, explain(model).eager_calls) == (1, 1)


def test_values(monkeypatch, capsys):
    monkeypatch.setattr(switches, "_announced", set())
    for expected, texts in (
        (True, ["1", " True", "YES ", "on", "", "  ", "1v", "1V"]),
        (False, ["0", "FALSE", "no", "\tOff", "0v"]),
    ):
        for text in texts:
            monkeypatch.setenv("MAGI_COMPILE_ENABLE", text)
            assert is_enabled() is is_enabled() is expected
    assert capsys.readouterr().err.splitlines() == [
        "magi_compiler is enabled (MAGI_COMPILE_ENABLE=1v)",
        "magi_compiler is disabled (MAGI_COMPILE_ENABLE=0v)",
    ]


@pytest.mark.parametrize("name", ["MAGI_COMPILE_ENABLE", "MAGI_COMPILE_DISABLE", "TORCH_COMPILE_DISABLE"])
def test_a_bad_value(probe, monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(MagiError, match=f"{name} is 'maybe'"):
        probe[0]()
    with pytest.raises(MagiError, match="Give True or False"):
        set_enabled("0")


def test_disabled_is_for_one_thread_or_task(probe):
    is_compiled, seen = probe[0], []

    async def task(off):
        with disabled() if off else torch.enable_grad():
            await asyncio.sleep(0)
            return is_compiled()

    async def both():
        return await asyncio.gather(task(True), task(False))

    assert asyncio.run(both()) == [False, True]
    with pytest.raises(KeyError), disabled():
        thread = threading.Thread(target=lambda: seen.append(is_compiled()))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [True] and is_compiled()


def test_a_machine_that_cannot_compile(monkeypatch):
    assert can_compile()
    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "inductor")
    monkeypatch.setattr(machine, "wanted_compiler", lambda: "no-such-c++")
    assert not can_compile()
    with pytest.raises(MagiError, match=r"no working C\+\+ compiler \(no-such-c\+\+"):
        set_enabled(True)
    set_enabled(set_enabled(False))
    assert is_enabled()


def breaking(x: Tensor, log):
    x.add_(1)
    log.append("before")
    torch._dynamo.graph_break()
    return wave(x * 2).sum()


def test_on_error_warns_once_and_has_each_effect_once():
    function = magi_compile(breaking, config_patch=settings(on_error=" Eager", fullgraph=True))
    x, log = torch.zeros(3), []
    with pytest.warns(MagiWarning, match="runs eagerly, as on_error is 'eager'.*cannot be captured") as caught:
        results = [function(x, log) for _ in range(3)]
    assert len([each for each in caught if each.category is MagiWarning]) == 1
    assert log == ["before"] * 3 and x[0] == 3 and explain(function).eager_calls == 3
    close(results[-1], 3 * torch.tensor(6.0).sin())
    assert [stage.name for stage in explain(function).timeline].count("tracing") == 1


def test_on_error_still_compiles_other_calls_and_does_not_rerun_a_failing_kernel():
    runs = []

    @magi_compiler.magi_register_custom_op("switches::fails")
    def fails(x: Tensor) -> Tensor:
        runs.append(1)
        raise KeyError("the user's")

    @magi_compile(config_patch=settings(on_error="eager"))
    def function(x, breaks):
        return print(end="") if breaks else fails(x)

    with pytest.warns(MagiWarning):
        function(X, True)
    with pytest.raises(KeyError):
        function(X, False)
    assert runs == [1] and explain(function).traces == 1


def test_a_private_name_that_is_gone(monkeypatch):
    monkeypatch.delattr(capturing.convert_frame, "fullgraph_capture")
    with pytest.raises(MagiError, match="lacks a private name.*fullgraph_capture.*on_error='eager'"):
        magi_compile(lambda x: x + 1)(X)
    with pytest.warns(MagiWarning, match="lacks a private name"):
        close(magi_compile(lambda x: x + 1, config_patch=settings(on_error="eager"))(X), X + 1)


@pytest.mark.parametrize("owner", [versions, X, torch.fx.Graph(), None], ids=["our module", "tensor", "graph", "None"])
def test_a_mistake_of_ours_is_not_blamed_on_torch(owner):
    with pytest.raises(AttributeError), versions.explaining_missing_names():
        eval("owner.torch_name", {"__name__": "magi_compiler.api", "owner": owner})


def test_a_name_that_is_gone_before_the_import(project):
    (project.folder / "main.py").write_text(
        "import json, torch\n"
        "del torch._C._dynamo.guards.assert_alignment, torch._C._dynamo.eval_frame._FrameAction\n"
        "from magi_compiler import magi_compile\n"
        "print(json.dumps({'found': magi_compile(lambda x: x + 1)(torch.ones(1)).item()}))"
    )
    found = project.run(MAGI_COMPILE_ON_ERROR="eager")
    assert found["found"] == 2 and "lacks a private name that magi_compiler needs: torch._C._dynamo" in found["stderr"]


@pytest.mark.parametrize("tested", [((2, 0), (2, 1)), ((2, 0), (9, 0))], ids=["newer", "in a gap"])
def test_an_untested_torch_gets_one_warning(tested, monkeypatch):
    monkeypatch.setattr(versions, "TESTED", tested)
    versions.warn_if_untested.cache_clear()
    with pytest.warns(MagiWarning, match="is not tested with torch"):
        magi_compile(lambda x: x + 1)(X)
    close(magi_compile(lambda x: x + 2)(X), X + 2)


def test_the_tested_releases_are_those_that_the_script_runs():
    matrix = re.search(r"MATRIX:-(.*)}", (ROOT / ".ci" / "versions").read_text())[1]
    assert {(2, int(minor)) for minor in re.findall(r":2\.(\d+)", matrix)} == set(versions.TESTED)


def test_graph_breaks_with_fullgraph_off(backend):
    for start in ("cold", "warm"):
        function = magi_compile(breaking, config_patch=settings(fullgraph=False))
        for size in (3, 5, 9):
            x, log = torch.zeros(size), []
            close(function(x, log), size * torch.tensor(2.0).sin())
            assert log == ["before"] and x[0] == 1 and not vars(x)
        report = compiled_only(function)
        assert (report.traces, report.piece_compiles) == ((2, 3) if start == "cold" else (0, 0))
        assert "support::wave" in str(report)


def test_fullgraph_off_shares_layers_trains_and_notices_aliasing(backend):
    model, eager = compiled_and_eager(Stack(depth=5), config_patch=settings(fullgraph=False))
    for rows in (4, 7):
        x = torch.randn(rows, 8)
        close(gradients(model, x), gradients(eager, x))
    assert compiled_only(model, traces=1, pieces=6).unique_pieces <= 3

    function = magi_compile(lambda a, b: a.add_(1) * b, config_patch=settings(fullgraph=False))
    close(function(torch.ones(4), torch.ones(4)), torch.full((4,), 2.0))
    close(function(x := torch.ones(4), x[:]), torch.full((4,), 4.0))


def test_unsafe_inputs_only(dispatcher):
    model, eager = compiled_and_eager(Stack(), config_patch=settings(guard_mode="unsafe_inputs_only"))
    x = torch.randn(4, 8)
    close(model(x), eager(x))
    model.layers[1].scale = 9
    model.head.weight = eager.head.weight = torch.nn.Parameter(torch.randn(2, 8))
    close(model(x), eager(x))  # the weight is live, and the attribute is not looked at
    compiled_only(model, traces=1)
    eager.layers[1].scale = 9
    close(model(x[:1]), eager(x[:1]))
    with torch.no_grad():
        assert not model(x).requires_grad
    compiled_only(model, traces=3)
