"""Backends and the fusion controls."""

import pickle
import sys
import textwrap

import pytest
import torch
from support import Stack, agrees, close, compiled_and_eager, compiled_only, gradients, settings, wave
from torch import Tensor

from magi_compiler import (
    Backend,
    MagiError,
    backends,
    explain,
    magi_compile,
    register_backend,
)


@pytest.fixture(autouse=True)
def no_registered_backends(monkeypatch):
    monkeypatch.setattr(backends, "_registered", {})


class Pickling(Backend):
    def supports(self, node):
        return node.target != "tanh"

    def compile(self, piece):
        module = piece.module()
        assert all(map(self.supports, module.graph.nodes))
        assert len(piece.example_inputs()) == len(module.graph.find_nodes(op="placeholder"))
        return module

    def save(self, compiled):
        return pickle.dumps(compiled)

    def load(self, saved):
        return pickle.loads(saved)


def test_a_backend_takes_some_nodes_and_restarts():
    register_backend("pickling", Pickling)
    for traces in (1, 0):
        model, eager = compiled_and_eager(Stack(), config_patch=settings(backend="pickling"))
        for rows in (4, 6):
            x = torch.randn(rows, 8)
            close(gradients(model, x), gradients(eager, x))
        variant = compiled_only(model, traces=traces, pieces=7).variants[0]
        assert {piece.backend for piece in variant.pieces} == {"pickling"}
        assert {step.why for step in variant.steps if step.op} == {"the backend 'pickling' does not take it"}

    register_backend("pickling")(type("Pickling", (Pickling,), {"version": "2"}))
    model = magi_compile(Stack(), config_patch=settings(backend="pickling"))
    model(x)
    assert explain(model).reasons[0].startswith("backend: 'pickling' #")


@pytest.mark.parametrize("asks_again", [False, True])
def test_what_a_backend_assumes_of_a_size_is_guarded(asks_again):
    @register_backend("static")
    class Static(Backend):
        def compile(self, piece):
            size = int(piece.example_inputs()[-1].shape[0])
            if asks_again:
                piece.example_inputs()
            return size

        def save(self, compiled):
            return bytes([compiled])

        def load(self, saved):
            return lambda *inputs: (inputs[-1][: saved[0]] + 1,)

    @magi_compile(config_patch=settings(backend="static"))
    def function(x: Tensor):
        return x + 1

    for size in (3, 5, 3):
        agrees(function, torch.randn(size))
    compiled_only(function, traces=2)


@pytest.mark.parametrize("fixed", [0, 1])
def test_a_size_that_one_piece_fixes_stays_symbolic_in_the_others(fixed):
    sizes = []

    @register_backend("partly static")
    class PartlyStatic(Backend):
        def compile(self, piece):
            size = piece.example_inputs()[-1].shape[0]
            sizes.append(int(size) if len(sizes) == fixed else size)
            return len(sizes) % 2

        def save(self, compiled):
            return bytes([compiled])

        def load(self, saved):
            return lambda *inputs: (inputs[-1] + 1 if saved[0] else inputs[-1] * 2,)

    @magi_compile(config_patch=settings(backend="partly static"))
    def function(x: Tensor):
        return wave(x + 1) * 2

    agrees(function, torch.randn(3))
    compiled_only(function, traces=1, piece_compiles=2)
    assert sizes[fixed] == 3 and sizes[1 - fixed].node.expr.is_Symbol


def test_the_built_in_backends_follow_the_protocol():
    assert all(issubclass(backends.find(name), Backend) for name in ("inductor", "eager"))


def test_an_entry_point_is_loaded_only_when_named(tmp_path, monkeypatch):
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info" / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (tmp_path / "plug-1.dist-info" / "entry_points.txt").write_text(
        "[magi_compiler.backends]\nplug = plug_backend:Plug\nbroken = no_such_module:Plug\n"
    )
    source = "from test_extensions import Pickling\nclass Plug(Pickling): pass"
    (tmp_path / "plug_backend.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MagiError, match="no backend 'plugg'. Did you mean 'plug'"):
        magi_compile(Stack(), config_patch=settings(backend="plugg"))
    assert "plug_backend" not in sys.modules
    agrees(function := magi_compile(lambda x: x.sin(), config_patch=settings(backend="plug")), torch.ones(2))
    assert compiled_only(function).variants[0].pieces[0].backend == "plug"
    with pytest.raises(MagiError, match="cannot be loaded from no_such_module"):
        magi_compile(Stack(), config_patch=settings(backend="broken"))


def test_bad_backends():
    for name, backend, message in (
        ("inductor", Pickling, "cannot be named"),
        ("mine", lambda module: module, "subclass of magi_compiler.Backend"),
        ("mine", type("Half", (Backend,), {"compile": None}), "lacks load and save"),
    ):
        with pytest.raises(MagiError, match=message):
            register_backend(name, backend)
    for method, message in (
        ("compile", "could not compile"),
        ("save", "could not compile"),
        ("load", "could not load"),
    ):
        register_backend("mine", type("Failing", (Pickling,), {method: lambda *_: 1 / 0}))
        with pytest.raises(MagiError, match=f"'mine' {message} a piece: ZeroDivisionError"):
            magi_compile(lambda x: x + 1, config_patch=settings(backend="mine"))(torch.ones(2))


@pytest.mark.parametrize("spelling", ["aten::softmax", "softmax", "torch.softmax", "torch.ops.aten.softmax.int"])
def test_skip_ops(spelling):
    function = magi_compile(
        lambda x: (x * 2).softmax(0) / 3, config_patch=settings(pass_config={"skip_ops": [spelling]})
    )
    agrees(function, torch.randn(4))
    steps = compiled_only(function, pieces=2).variants[0].steps
    assert [(step.op, step.why) for step in steps][1] == ("aten::softmax", "it is in skip_ops")


@pytest.mark.parametrize("is_on", [True, False])
def test_singleton_fusion(is_on, inductor):
    options = {"singleton_fusion": is_on, "skip_ops": "div"}
    function = magi_compile(lambda x: (x.t().sin() / 3).cos().exp(), config_patch=settings(pass_config=options))
    agrees(function, torch.randn(4, 2))
    pieces = compiled_only(function, piece_compiles=1 + is_on).variants[0].pieces
    assert [piece.backend for piece in pieces] == ["inductor" if is_on else "eager", "inductor"]
