"""Our patches spare Inductor slow steps and further compiles, and it generates the same code."""

import contextlib

import pytest
import sympy
import torch
from support import agrees, close, compiled_and_eager, compiled_only, gradients
from torch import nn
from torch._inductor import compile_fx, cpu_vec_isa
from torch._inductor.fx_passes import joint_graph
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._sympy.functions import FloorDiv

from magi_compiler import explain, magi_compile
from magi_compiler._torch.inductor import codegen, shortcuts


def generated_code(function, *arguments):
    compiled = magi_compile(function, dynamic_arg_dims={"x": 1})
    agrees(compiled, *arguments)
    return "".join(piece.texts["generated code"] for piece in explain(compiled).variants[0].pieces)


def test_indices_with_divisions_get_the_same_kernels(inductor, monkeypatch, tmp_path):
    strides = shortcuts.STRIDES

    def function(x, scale):
        spread = (x * scale[:, None]).flatten(0, 1).softmax(-1)
        return spread.unflatten(0, (2, -1)).transpose(1, 2).repeat_interleave(2, 1).flatten(1).sin()

    found = []
    for name in ("with", "without"):
        for cached in (strides.stride_at, strides.stride_at_vec_range, strides.simplify_index_in_vec_range):
            cached.cache_clear()
        monkeypatch.setenv("MAGI_COMPILE_CACHE_ROOT_DIR", str(tmp_path / name))
        found.append(generated_code(function, torch.randn(2, 19, 32), torch.randn(2, 32)).split("'''")[1:-1:2])
        monkeypatch.setattr(shortcuts, "taken", contextlib.nullcontext)
    assert found[0] == found[1] and "Vectorized" in "".join(found[0])


def test_attention_is_still_recognised_after_a_graph_without_it(inductor):
    def attention(x):
        return (x @ x.transpose(-2, -1)).div(8.0).softmax(-1) @ x

    generated_code(lambda x: x.sin() + 1, torch.randn(2, 3))
    assert "bmm(" not in generated_code(attention, torch.randn(2, 3, 5, 64))


def test_attention_patterns_are_loaded_only_for_a_batched_product(monkeypatch):
    loads = []
    monkeypatch.setattr(joint_graph, "lazy_init", lambda *args, **kwargs: loads.append(1))
    for function, count in ((torch.mul, 0), (torch.bmm, 1)):
        module = make_fx(lambda x: (function(x, x),), tracing_mode="fake")(torch.ones(2, 3, 3))  # noqa: B023
        with shortcuts.taken(), V.set_fake_mode(next(iter(module.graph.nodes)).meta["val"].fake_mode):
            compile_fx.joint_graph_passes(module)
        assert len(loads) == count


def test_a_plain_index_is_not_simplified_in_full(monkeypatch):
    row, lane = sympy.symbols("only_row only_lane", integer=True)
    monkeypatch.setattr(sympy, "simplify", lambda index: pytest.fail(f"{index} was simplified"))
    with shortcuts.taken():
        assert shortcuts.STRIDES.stride_at(7 * FloorDiv(row, 3) + 2 * lane, lane) == 2
        size = sympy.Symbol("only_size", integer=True, positive=True)
        assert shortcuts.STRIDES.stride_at(row * size**2 + lane * size + size, lane) == size


def test_only_the_allowed_instruction_sets_are_tried():
    with codegen.settings({}, trust_cpu_flags=True, cpu_target="x86-64-v2"):
        assert cpu_vec_isa.valid_vec_isa_list() == []


def test_a_sum_is_traced_once_for_short_and_long_rows(inductor):
    compiled = magi_compile(lambda x: x.sum(1), dynamic_arg_dims={"x": 1})
    for length in (50, 5000):
        agrees(compiled, torch.rand(3, length))
    compiled_only(compiled, traces=1, piece_compiles=1)


def test_a_convolution_trains_at_any_size_after_one_trace(inductor):
    model, eager = compiled_and_eager(nn.Conv2d(2, 3, 3), dynamic_arg_dims={"input": [0, 2, 3]})
    for shape in ((2, 2, 11, 13), (3, 2, 7, 9), (17, 2, 30, 24)):
        close(gradients(model, x := torch.randn(shape) / 30), gradients(eager, x), rtol=1e-3, atol=1e-3)
    compiled_only(model, traces=1, piece_compiles=1)


def test_a_convolutions_input_gets_its_gradient_at_any_length(inductor):
    model, eager = compiled_and_eager(nn.Conv1d(2, 3, 3, bias=False), dynamic_arg_dims={"input": 2})
    for length in (11, 30):
        x = torch.randn(2, 2, length, requires_grad=True)
        close(*(torch.autograd.grad(each(x).sum(), x) for each in (model, eager)))
    compiled_only(model, traces=1, piece_compiles=1)


def test_only_a_loop_that_may_be_long_gets_threads(inductor):
    code = generated_code(lambda x, short: (x.sin(), short.cos()), torch.randn(1, 3), torch.randn(40))
    assert code.count("#pragma omp for") == 1
