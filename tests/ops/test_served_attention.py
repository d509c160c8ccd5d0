"""Our attention kernel inside a boundary op: the op's own function runs, and its answer is eager's."""

import functools

import pytest
import torch
from support import agrees, close, is_hit, settings
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from magi_compiler import magi_compile, magi_register_custom_op
from magi_compiler.kernels import autotune
from magi_compiler.kernels.native import NativeFunction


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """The queries of each call of our kernel, which always wins here. No piece needs compiling."""
    calls, real = [], NativeFunction.__call__
    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "inductor")
    monkeypatch.setattr(NativeFunction, "__call__", lambda self, *given: calls.append(given[0]) or real(self, *given))
    monkeypatch.setattr(autotune.Tuner, "choose", lambda self, problem, candidates: list(candidates)[-1])
    with torch.no_grad():
        yield calls


def target_of(kernel, **options):
    op = magi_register_custom_op("served::attend", is_subgraph_boundary=True)(kernel)
    return magi_compile(lambda x: op(x), dynamic_arg_dims={"x": 2}, **options)


def heads(tokens=128):
    return torch.randn(2, tokens, 2, 64).transpose(1, 2)


def is_under_a_mode(x):
    return torch.overrides.has_torch_function((x,))


def test_the_function_runs_once_for_each_call_and_small_calls_lose_the_mode(served, capsys):
    def attend(x: Tensor) -> Tensor:
        print("mode" if is_under_a_mode(x) else "plain")
        return F.scaled_dot_product_attention(x, x[:, :1], x[:, 1:], is_causal=True, enable_gqa=True) * 2

    target = target_of(attend)
    for tokens in (4, 4, 128, 128, 4):
        x = heads(tokens)
        close(target(x), 2 * F.scaled_dot_product_attention(x, x[:, :1], x[:, 1:], is_causal=True, enable_gqa=True))
    assert capsys.readouterr().out.split() == ["mode", "plain", "mode", "mode", "plain"] and len(served) == 2


def test_layouts_are_eagers_and_special_calls_stay_with_torch(served):
    def attend(x: Tensor) -> Tensor:
        sdpa, mask = F.scaled_dot_product_attention, x[0, 0, :, :1] > x[0, 0, :, 0]
        for order in ((0, 1, 2, 3), (2, 0, 1, 3), (1, 0, 2, 3)):
            q = torch.empty_permuted(x.shape, order).copy_(x)
            assert sdpa(q, x, x, mask, scale=0.1).stride() == q.stride()
        with sdpa_kernel(SDPBackend.MATH):
            total = sdpa(x, x, x)
        with torch.autocast("cpu", torch.bfloat16):
            total += sdpa(x, x, x)
        with torch.enable_grad():
            assert sdpa(x.detach().requires_grad_(), x, x).requires_grad
        with pytest.raises(RuntimeError):
            sdpa(x.repeat(1, 2, 1, 1), x, x)
        negated = torch.complex(x, x).conj().imag
        total += sdpa(x, x, x, dropout_p=0.5) + sdpa(x, x, negated) + sdpa(x[0], x[0], x[0]) + sdpa(*[x.double()] * 3)
        return torch.empty_like(x).copy_(total)

    x, results = heads(), []
    for function in (target_of(attend), attend):
        torch.manual_seed(0)
        results.append(function(x))
    close(*results)
    assert len(served) == 3


def test_a_call_that_is_nearly_the_last_one_is_checked_again(served):
    def attend(x: Tensor) -> Tensor:
        sdpa, k, v = F.scaled_dot_product_attention, x + 1, x + 2
        total = sdpa(x, k, v) + sdpa(x, k, v) + sdpa(x, k, v, scale=0.1) + sdpa(x, k, v, is_causal=True) + sdpa(x, k, v)
        with FlopCounterMode(display=False):
            total += sdpa(x, k, v)
        with torch.autocast("cpu", torch.bfloat16):
            total += sdpa(x, k, v)
        return total + sdpa(x, k, torch._neg_view(v))

    x = heads()
    close(target_of(attend)(x), attend(x))
    assert len(served) == 5


def test_calls_of_one_size_may_differ_in_their_dtypes(served):
    def attend(x: Tensor) -> Tensor:
        sdpa, mask = F.scaled_dot_product_attention, x[0, 0, :, :1] > x[0, 0, :, 0]
        return sdpa(*[x.bfloat16()] * 3) / 1e3 + sdpa(x, x, x) + sdpa(x, x, x, mask * 9.0) + sdpa(x, x, x, mask)

    x = heads()
    close(target_of(attend)(x), attend(x), atol=1e-4)
    assert len(served) == 4


def test_the_forward_of_an_op_with_a_backward_is_served_too(served):
    def attend(x: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(x, x, x)

    def setup(ctx, inputs, output):
        assert not is_under_a_mode(output)
        ctx.save_for_backward(output)

    op = magi_register_custom_op(
        "served::trained",
        setup_context_fn=setup,
        backward_fn=lambda ctx, grad: grad * ctx.saved_tensors[0],
        is_subgraph_boundary=True,
    )(attend)
    x, results = heads().requires_grad_(), []
    for function in (magi_compile(lambda x: op(x)), op):
        with torch.enable_grad():
            results.append((result := function(x), torch.autograd.grad(result.sum(), x)))
    close(*results)
    assert len(served) == 1


def test_an_error_leaves_no_mode_behind():
    def attend(x: Tensor) -> Tensor:
        raise KeyError(F.scaled_dot_product_attention(x, x, x).shape)

    with pytest.raises(KeyError):
        target_of(attend)(x := heads())
    assert not is_under_a_mode(x)


def test_other_ops_get_no_mode_and_there_is_a_switch():
    def attend(x: Tensor) -> Tensor:
        assert not is_under_a_mode(x)
        return F.scaled_dot_product_attention(x, x, x)

    decorated = functools.wraps(attend)(lambda x: attend(x))

    def through_a_decorator(x: Tensor) -> Tensor:
        return decorated(x)

    def without_attention(x: Tensor) -> Tensor:
        return x + is_under_a_mode(x)

    agrees(target_of(attend, config_patch=settings(pass_config={"fused_attention": False})), heads())
    agrees(target_of(through_a_decorator), heads())
    agrees(target_of(without_attention), heads())


@pytest.mark.slow
def test_a_restart_has_the_kernel_without_inductor(project):
    project.write(
        "main.py",
        """
        from magi_compiler.demo import dit
        from magi_compiler.kernels import autotune

        offered = []
        autotune.Tuner.choose = lambda self, problem, names: offered.append(list(names)) or list(names)[-1]
        op = dit.register_attention()
        target, x = magi_compile(lambda x: op(x, x, x)), torch.randn(2, 128, 2, 64)
        with torch.no_grad():
            same(target(x), dit.attention(x, x, x))
        emit(target, offered=offered, imported="torch._inductor" in sys.modules)
        """,
    )
    assert project.run()["offered"] == [["ATen", "fused"]]
    warm = project.run()
    assert is_hit(warm) and warm["offered"] == [["ATen", "fused"]] and not warm["imported"]
