"""Which calls of `scaled_dot_product_attention` reach our kernel, with what operands, and that eager's answer stays."""

import copy
import functools

import pytest
import torch
from support import agrees, close, compiled_only, settings
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from magi_compiler import CompileConfig, magi_compile, register_pass, unregister_pass
from magi_compiler.kernels import autotune
from magi_compiler.kernels.cpu.attention.fused_attention import FusedAttention
from magi_compiler.kernels.cpu.attention.trained_attention import FusedBackward, FusedForward
from magi_compiler.passes import fused_attention

sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def ours_wins(inductor, monkeypatch):
    monkeypatch.setattr(autotune.Tuner, "choose", lambda self, problem, candidates: list(candidates)[-1])
    with torch.no_grad():
        yield


@pytest.fixture
def served(monkeypatch):
    """The operands and the result of each call that our kernel answers."""
    monkeypatch.setenv("MAGI_COMPILE_CHECK_PIECES", "0")  # its trials would be among them
    calls, real = [], FusedAttention.bind

    def bind(kernel, attention):
        function = real(kernel, attention)
        function.reference = lambda *operands: pytest.fail("the kernel declined")
        return lambda *operands: calls.append((*operands, function(*operands))) or calls[-1][-1]

    monkeypatch.setattr(FusedAttention, "bind", bind)
    return calls


def operands(queries=5, keys=7, heads=4, key_heads=4):
    return torch.randn(2, heads, queries, 8), torch.randn(2, key_heads, keys, 8), torch.randn(2, key_heads, keys, 8)


def expanded(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(len(x), -1, *x.shape[2:])


def test_repeated_keys_are_not_copied_and_joining_the_heads_is_free(served):
    def tokens_first(x):
        return x.transpose(1, 2)[:, :, :, None].expand(-1, -1, -1, 2, -1).flatten(2, 3).transpose(1, 2)

    @magi_compile(dynamic_arg_dims={"q": 2, "k": 2, "v": 2, "mask": [0, 1]})
    def attend(q, k, v, mask):
        return (
            sdpa(q, expanded(k), expanded(v), attn_mask=mask, scale=0.3).transpose(1, 2).flatten(2),
            sdpa(q, k.repeat_interleave(2, dim=-3), tokens_first(v), None, 0.0, True),
            sdpa(q, k, v, enable_gqa=True),
        )

    for queries, keys in ((5, 7), (30, 200)):
        served.clear()
        given = (*operands(queries, keys, key_heads=2), torch.rand(queries, keys) < 0.5)
        results = agrees(attend, *given)
        assert [each.stride() for each in results] == [each.stride() for each in attend.original(*given)]
        assert [(k.data_ptr(), v.data_ptr()) for _, k, v, *_ in served] == [
            (given[1].data_ptr(), given[2].data_ptr())
        ] * 3
        assert results[0].data_ptr() in [call[-1].data_ptr() for call in served]
    compiled_only(attend, traces=1)


def test_keys_that_only_look_repeated_are_used_as_they_are(served):
    @magi_compile
    def attend(q, k, v):
        tiled = [x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2) for x in (k, v)]
        first = sdpa(q, *tiled) + sdpa(q, expanded(k), tiled[1])
        keys, values = expanded(k), expanded(v)
        values[:, 0] = 1
        second = sdpa(q, keys, values)
        keys, values = expanded(k), expanded(v)
        k.mul_(2)
        return first, second, sdpa(q, keys, values)

    agrees(attend, *operands(key_heads=2))
    assert [call[1].size(1) for call in served] == [4] * 4


def test_a_hidden_nan_is_not_lost():
    attend = magi_compile(lambda q, k, v, mask: sdpa(q, expanded(k), expanded(v), mask), dynamic_arg_dims={"q": 2})
    for queries in (2, 30):
        q, k, v = operands(queries, 200, key_heads=2)
        for value in (1, torch.nan, 2):
            v[0, 0, -1, 0] = value
            assert agrees(attend, q, k, v, torch.arange(200)[None] < 9).isnan().any() == (value is torch.nan)


def test_the_result_has_eagers_layout(served):
    @magi_compile
    def attend(q, k, v):
        return sdpa(q, k, v), sdpa(q[0], k[0], v[0]), sdpa(q, k, v[..., :3])

    given = [torch.randn(5, 2, 4, 8).permute(1, 2, 0, 3) for _ in range(3)]
    assert [each.stride() for each in agrees(attend, *given)] == [each.stride() for each in attend.original(*given)]
    assert len(served) == 3


def test_autocast_rounds_the_operands_and_the_mask(served):
    attend = magi_compile(lambda q, k, v, mask: sdpa(q, expanded(k), expanded(v), mask))
    given = (*operands(key_heads=2), 300 + torch.randn(5, 7))
    with torch.autocast("cpu", torch.bfloat16):
        close(attend(*given), attend.original(*given), atol=0.02, rtol=0.02)
    assert [each.dtype for each in served[0]] == [torch.bfloat16] * 5


def test_other_calls_stay_with_torch():
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            named = sdpa(q, k, v)
        wide = sdpa(q.double(), k.double(), v.double())
        return (
            named,
            wide,
            sdpa(q, k, v, dropout_p=0.5),
            sdpa(q[:1], k, v),
            sdpa(q[None], k[None], v[None]),
            sdpa(q, k, v),
        )

    def note(module):
        graph = copy.deepcopy(module.graph)
        fused_attention.rewrite(graph, CompileConfig())
        taken.extend(node.target is not sdpa for node in graph.nodes if "attention" in str(node.target))

    taken = []
    register_pass(note)
    try:
        magi_compile(attend, config_patch=settings(backend="eager", disable_cache=True))(*operands())
    finally:
        unregister_pass("note")
    assert taken == [False] * 5 + [True]


def test_the_pass_has_a_switch(served):
    attend = magi_compile(lambda q, k, v: sdpa(q, k, v), config_patch=settings(pass_config={"fused_attention": False}))
    agrees(attend, *operands())
    assert not served


def test_training_runs_our_forward_and_backward(monkeypatch):
    def bind(kernel, operation, real):
        function = real(kernel, operation)
        function.reference = lambda *operands: pytest.fail("the kernel declined")
        return lambda *operands: results.append(function(*operands)) or results[-1]

    results = []
    monkeypatch.setenv("MAGI_COMPILE_CHECK_PIECES", "0")
    for kernel in (FusedForward, FusedBackward):
        monkeypatch.setattr(kernel, "bind", functools.partialmethod(bind, real=kernel.bind))
    attend = magi_compile(lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.3, enable_gqa=True))
    given = [each.requires_grad_() for each in operands(30, 30, key_heads=2)]
    with torch.enable_grad():
        close(*(torch.autograd.grad(each(*given).sum(), given) for each in (attend, attend.original)))
    assert list(map(len, results)) == [2, 3]
