"""Our passes and users' share one order, one switch, one key and one error."""

import operator
import sys

import pytest
import torch
from support import Stack, agrees, close, compiled_and_eager, compiled_only, run, settings

from magi_compiler import (
    CompileConfig,
    MagiError,
    magi_compile,
    register_pass,
    unregister_pass,
)
from magi_compiler.passes import activation_fusion, manager


@pytest.fixture(autouse=True)
def no_registered_passes(monkeypatch):
    monkeypatch.setattr(manager, "_passes", {})


def scaling_pass(factor):
    """Changes the meaning, so that the tests can see where it ran."""

    def scale(module):
        for node in module.graph.find_nodes(op="call_method", target="tanh"):
            with module.graph.inserting_after(node):
                scaled = module.graph.call_function(operator.mul, (node, factor))
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)

    return scale


@pytest.mark.parametrize("stage", ["graph", "piece"])
def test_a_pass_runs_and_is_in_the_key(stage, backend):
    x = torch.randn(4, 8)

    def check(factor, traces, **passes):
        model, eager = compiled_and_eager(Stack(), config_patch=settings(pass_config=passes))
        for layer in eager.layers:
            layer.scale *= factor
        with torch.no_grad():
            close(model(x), eager(x))
        return compiled_only(model, traces=traces, unique_pieces=2)

    register_pass(scaling_pass(2), stage=stage)
    check(2, traces=1)
    check(2, traces=0)
    register_pass(stage=stage)(scaling_pass(3))
    assert check(3, traces=1).reasons[0].startswith(f"pass scale: {stage} pass 1 #")
    check(1, traces=1, skip_passes=["scale"])
    unregister_pass("scale")
    check(1, traces=1)


def test_bad_passes():
    def widen(module):
        module.graph.find_nodes(op="call_method", target="sin")[0].target = "double"

    with pytest.raises(MagiError, match="stage cannot be 'early'"):
        register_pass(widen, stage="early")
    register_pass(widen)
    with pytest.raises(MagiError, match="pass widen failed.*dtypes of the graph's outputs"):
        magi_compile(lambda x: x.sin())(torch.ones(2))
    with pytest.raises(MagiError, match="no pass 'wide'. Did you mean 'widen'"):
        magi_compile(lambda x: x.sin(), config_patch=settings(pass_config={"skip_passes": "wide"}))(torch.ones(2))


@pytest.mark.parametrize("switch", [{"skip_passes": ["matrix_kernels"]}, {"matrix_kernels": False}])
def test_one_of_ours_is_turned_off_by_its_name_or_its_field(switch):
    register_pass(scaling_pass(2))
    usual, config = CompileConfig(), CompileConfig(pass_config=switch)
    others = [each.name for each in manager.BUILT_IN if each.name != "matrix_kernels"]
    assert [each.name for each in manager.active(config)] == ["scale", *others]
    assert manager.tunes_kernels(usual) and not manager.tunes_kernels(config)
    assert manager.ingredients(usual) != manager.ingredients(config)


def test_a_users_pass_may_have_the_name_of_one_of_ours():
    register_pass(scaling_pass(2), name="matrix_kernels")
    assert len(manager.ingredients(CompileConfig())) == 1 + len(manager.BUILT_IN)
    assert manager.active(CompileConfig(pass_config={"skip_passes": ["matrix_kernels"]})) == list(manager.BUILT_IN)


def test_a_failure_of_one_of_ours_is_named_and_can_be_skipped(inductor, monkeypatch):
    monkeypatch.setattr(activation_fusion, "rewrite", lambda graph, config: 1 / 0)
    with pytest.raises(MagiError, match="pass activation_fusion failed: ZeroDivisionError"):
        magi_compile(lambda x: x @ x)(torch.ones(2, 2))
    function = magi_compile(lambda x: x @ x, config_patch=settings(pass_config={"skip_passes": ["activation_fusion"]}))
    agrees(function, torch.ones(2, 2))
    compiled_only(function)


def test_making_a_key_imports_no_pass():
    source = """if True:
        import sys
        from magi_compiler import CompileConfig
        from magi_compiler.passes import manager
        manager.ingredients(CompileConfig())
        print([name for name in sys.modules if name.startswith("magi_compiler.passes.")])"""
    assert run(sys.executable, "-c", source).strip() == "['magi_compiler.passes.manager']"
