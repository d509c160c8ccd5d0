"""An op that is only attention between views runs as one call of our kernel, and still gives eager's answer."""

import sys
import types

import pytest
import torch
from support import close
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from magi_compiler import magi_compile, magi_register_custom_op
from magi_compiler.demo import dit
from magi_compiler.kernels import autotune
from magi_compiler.kernels.sites.attention_replay import Replay

SCALE = 0.5


@pytest.fixture(autouse=True)
def replayed(monkeypatch):
    """The result of each call that was replayed. Our kernel always wins here, and no piece needs compiling."""
    results, real = [], Replay.run

    def run(self, tensors):
        result = real(self, tensors)
        results.extend([] if result is None else [result])
        return result

    monkeypatch.setenv("MAGI_COMPILE_BACKEND", "inductor")
    monkeypatch.setattr(Replay, "run", run)
    monkeypatch.setattr(autotune.Tuner, "choose", lambda self, problem, candidates: list(candidates)[-1])
    with torch.no_grad():
        yield results


def compiled(kernel, **options):
    op = magi_register_custom_op("replayed::attend", is_subgraph_boundary=True, **options)(kernel)
    return op, magi_compile(lambda *args: op(*args))


def operands(tokens=5, dtype=torch.float32):
    return [torch.randn(2, tokens, 2, 8).to(dtype) for _ in range(3)]


def check(op, target, make=operands, calls=4):
    for _ in range(calls):
        given = make()
        found, expected = target(*given), op(*given)
        close(found, expected, equal_nan=True, **({"atol": 0.02} if found.dtype is torch.bfloat16 else {}))
        assert found.stride() == expected.stride()


def with_a_generator(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (torch.permute(each, (0, 2, 1, 3)) for each in (q, k, v))
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=q.shape[-1] ** -1)
    return result.movedim(1, 2).contiguous()


@pytest.mark.parametrize("kernel", [dit.attention, with_a_generator])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_size_is_replayed_from_its_third_call(replayed, kernel, dtype):
    op, target = compiled(kernel)
    for tokens in (5, 40):
        check(op, target, lambda tokens=tokens: operands(tokens, dtype))
    assert [each.size(1) for each in replayed] == [5, 5, 40, 40]


def packed(qkv: Tensor, mask: Tensor, which: int) -> Tensor:
    q, k, v = qkv.view(qkv.size(0), qkv.size(1), 3, 2, -1).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v, mask.unbind()[which], scale=0.1).transpose(1, 2).flatten(2)


def test_offsets_masks_and_constants(replayed):
    op, target = compiled(packed, infer_output_meta_fn=lambda qkv, mask, which: qkv.new_empty(2, 6, 16))
    for which in (1, 2, 3, 2):
        check(op, target, lambda which=which: (torch.randn(3, 6, 48)[1:], torch.rand(4, 6, 6) < 0.8, which))
    assert len(replayed) == 2 + 2 + 2 + 4


def scaled(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q * 2, k, v)


def with_a_global(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, scale=SCALE)


def twice(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v), k, v)


def in_place(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    result = F.scaled_dot_product_attention(q, k, v)
    result += q
    return result


def with_a_copy(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k.transpose(0, 1).reshape(k.shape), v)


def by_data(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v if q[0, 0, 0, 0] > 0 else k)


@pytest.mark.parametrize("kernel", [scaled, with_a_global, twice, in_place, with_a_copy, by_data])
def test_a_function_that_does_more_always_runs(replayed, kernel):
    check(*compiled(kernel), calls=6)
    assert not replayed


def test_a_tensor_that_is_given_twice_is_not_taken_for_the_rule(replayed):
    op, target = compiled(dit.attention)
    check(op, target, lambda: operands()[:1] * 3)
    assert not replayed
    check(op, target)
    check(op, target, lambda: operands()[:1] * 3)
    assert len(replayed) == 2


def test_other_strides_nan_and_a_named_kernel_go_back_to_the_function(replayed):
    def with_nan():
        q, k, v = operands()
        return q, k, v.index_fill(1, torch.tensor(2), torch.nan)

    op, target = compiled(dit.attention)
    check(op, target)
    check(op, target, with_nan)
    with sdpa_kernel(SDPBackend.MATH):
        check(op, target)
    assert len(replayed) == 2
    check(op, target, lambda: [torch.randn(2, 2, 5, 8).transpose(1, 2) for _ in range(3)])


def own(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k.view(k.shape), v)


def negated(*args):
    return -torch._C._nn.scaled_dot_product_attention(*args)


CHANGES = {
    "kernel": lambda patch, op: op.register_kernel("cpu", scaled),
    "code": lambda patch, op: patch.setattr(own, "__code__", scaled.__code__),
    "global": lambda patch, op: patch.setattr(
        sys.modules[__name__], "F", types.SimpleNamespace(scaled_dot_product_attention=negated)
    ),
    "attention": lambda patch, op: patch.setattr(F, "scaled_dot_product_attention", negated),
    "view": lambda patch, op: patch.setattr(Tensor, "view", lambda self, shape: -self, raising=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_what_the_function_does_is_followed(replayed, change):
    op, target = compiled(own)
    check(op, target)
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[change](patch, op)
        check(op, target)
    assert len(replayed) == 2
