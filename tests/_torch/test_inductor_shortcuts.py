"""Inductor generates the same code with our shortcuts as without."""

import contextlib

import torch
from support import agrees

from magi_compiler import explain, magi_compile
from magi_compiler._torch.inductor import shortcuts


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
