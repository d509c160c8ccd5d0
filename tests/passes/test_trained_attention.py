"""Which calls of `scaled_dot_product_attention` become sites in training on a GPU, and their gradients."""

import math

import pytest
import torch
from support import close, compiled_and_eager, compiled_only
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from magi_compiler import explain, magi_compile
from magi_compiler._torch import attention_backends
from magi_compiler.kernels.cuda import timing

pytestmark = pytest.mark.gpu
HALF = {"rtol": 4e-2, "atol": 4e-2}


@pytest.fixture(autouse=True)
def offered(inductor, monkeypatch):
    """The candidates that matched ATen, for each tuning of a site. The last of them wins."""
    found = []

    def last(candidates, handicaps=None):
        found.extend([list(candidates)] if "ATen" in candidates else [])
        return list(candidates)[-1]

    monkeypatch.setattr(timing, "fastest", last)
    return found


def attend(q, k, v, mask):
    v = v[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
    return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v, mask)


def operands(tokens, dtype=torch.bfloat16):
    """Two texts, of which the first is padded on the left, so that some of its queries see no key."""
    q, k, v = (torch.randn(2, tokens, heads, 16, dtype=dtype, device="cuda").transpose(1, 2) for heads in (4, 2, 2))
    at = torch.arange(tokens, device="cuda")
    mask = (at[:, None] >= at) & (at >= torch.tensor([5, 0], device="cuda")[:, None, None, None])
    return q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), mask


def with_gradients(function, q, k, v, mask):
    result = function(q, k, v, mask)
    return result, result.stride(), torch.autograd.grad(result.sum() + result.square().sum() / 8, (q, k, v))


def count_sites(compiled):
    texts = [piece.texts.get("plan of backward", "") for each in explain(compiled).variants for piece in each.pieces]
    return sum(text.count("= gpu_attention_backward") for text in texts)


def test_one_program_trains_at_any_length_and_keeps_no_repeated_heads(offered):
    compiled = magi_compile(attend, dynamic_arg_dims={"q": 2, "k": 2, "v": 2, "mask": [2, 3]})
    for tokens in (24, 17, 3):
        given = operands(tokens)
        close(with_gradients(compiled, *given), with_gradients(attend, *given), **HALF)
    kept = compiled_only(compiled, traces=1).variants[0].kept
    q, k, v, mask = operands(24)
    assert sum(row.bytes for row in kept) == 2 * q.nbytes + k.nbytes + v.nbytes + mask.nbytes + 4 * q[..., 0].numel()
    assert count_sites(compiled) == 1 and len(offered) == 2 and all(len(names) > 1 for names in offered)


def test_the_caller_may_overwrite_what_eager_does_not_save():
    compiled, (q, k, v, mask) = magi_compile(attend, dynamic_arg_dims={}), operands(20)
    found = []
    for function in (compiled, attend):
        copies = k.clone(), v.clone(), mask.clone()
        result = function(q, *copies)
        for each in copies:
            each.detach().zero_()
        found.append(torch.autograd.grad(result.square().sum() / 8, (q, k, v)))
    close(*found, **HALF)
    assert count_sites(compiled) == 1


def test_under_autocast_and_in_a_checkpoint():
    def function(*given):
        with torch.autocast("cuda", torch.bfloat16):
            return checkpoint(attend, *given, use_reentrant=False)

    compiled, given = magi_compile(function, dynamic_arg_dims={}), operands(20, torch.float32)
    close(with_gradients(compiled, *given), with_gradients(function, *given), **HALF)
    assert count_sites(compiled) == 1


def test_each_head_of_an_expanded_leaf_gets_its_own_gradient():
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k.flatten(1, 2), v.flatten(1, 2), mask)

    compiled, (q, *shared, mask) = magi_compile(function, dynamic_arg_dims={}), operands(20)
    given = q, *(each.detach()[:, :, None].expand(-1, -1, 2, -1, -1).requires_grad_() for each in shared), mask
    close(with_gradients(compiled, *given), with_gradients(function, *given), **HALF)
    compiled_only(compiled)


def test_aten_gets_dense_heads_where_eager_had_a_copy(monkeypatch):
    def checking(real, heads_of):
        def function(backend, *given):
            strides.extend(each.stride(3) for each in heads_of(given)[:3])
            return real(backend, *given)

        return function

    strides, (q, k, v, mask) = [], operands(20)
    monkeypatch.setattr(attention_backends, "forward", checking(attention_backends.forward, lambda given: given))
    monkeypatch.setattr(attention_backends, "backward", checking(attention_backends.backward, lambda given: given[0]))
    compiled, given = magi_compile(attend, dynamic_arg_dims={}), (q, k.mT.contiguous().mT, v, mask)
    close(with_gradients(compiled, *given), with_gradients(attend, *given), **HALF)
    assert set(strides) == {1} and count_sites(compiled) == 1


def _overwrites_the_mask(q, k, v, mask):
    result = attend(q, k, v, mask := mask.clone())
    return result + attend(q, k, v, mask.logical_not_().bfloat16())


def _needs_torchs_loader(q, k, v, mask):
    return torch.cond(mask.any(), torch.sin, torch.cos, (attend(q, k, v, mask).contiguous(),))


def _repeats_with_no_gradient(q, k, v, mask):
    with torch.no_grad():
        repeated = k.repeat_interleave(2, 1)
    return F.scaled_dot_product_attention(q, repeated, v.repeat_interleave(2, 1), mask) + k[:, :1]


@pytest.mark.parametrize("function", [_overwrites_the_mask, _needs_torchs_loader, _repeats_with_no_gradient])
def test_some_pieces_are_left_to_aten(function):
    compiled, given, found = magi_compile(function, dynamic_arg_dims={}), operands(20), []
    for each in (compiled, function):
        found.append(torch.autograd.grad(sum(part.square().sum() for part in each(*given)) / 8, given[:3]))
    close(*found, rtol=0.1, atol=0.1)
    compiled_only(compiled)
    assert not count_sites(compiled)


@pytest.mark.slow
def test_a_padded_llama_shares_one_mask_among_its_layers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=3, use_cache=False, **sizes)
    model, eager = compiled_and_eager(transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16))
    ids, at = torch.randint(64, (2, 24), device="cuda"), torch.arange(24, device="cuda")
    is_text, found = torch.stack([at >= 5, at < 15]), []
    for each in (model, eager):
        output = each(input_ids=ids, attention_mask=is_text.long(), labels=ids.where(is_text, -100))
        output.loss.backward()
        found.append([output.loss, output.logits, *(weight.grad for weight in each.parameters())])
    for ours, eagers in zip(*found, strict=True):
        assert (ours - eagers).float().norm() <= 0.03 * eagers.float().norm()
    kept = compiled_only(model).variants[0].kept
    assert count_sites(model) and sum(row.bytes == 2 * 24 * 24 for row in kept) == 1
    assert not any("_squeeze" in each.texts["plan of backward"] for each in compiled_only(model).variants[0].pieces)


def written_out(q, k, v, mask):
    return F.softmax(q @ k.mT * 0.25 + mask, dim=-1, dtype=torch.float32).to(q.dtype) @ v


def test_written_out_attention_is_fused_and_keeps_eagers_gradients_of_hidden_rows(offered):
    compiled = magi_compile(written_out, dynamic_arg_dims={"q": 2, "k": 2, "v": 2, "mask": [2, 3]})
    lowest = torch.finfo(torch.bfloat16).min
    for tokens, spoiler in ((21, 0), (24, -math.inf), (19, math.nan)):
        q, k, v = (torch.randn(2, tokens, 2, 16).cuda().bfloat16().transpose(1, 2).requires_grad_() for _ in range(3))
        mask = torch.randn(2, 1, tokens, tokens, dtype=torch.bfloat16, device="cuda")
        mask[:, :, :3], mask[:, :, 3], mask[:, :, 4, 5:], mask[:, :, 2, :-3] = lowest, -1e9, lowest, -math.inf
        mask[1, :, 7] = spoiler
        gradient = torch.randn_like(q)
        results = [each(q, k, v, mask) for each in (compiled, written_out)]
        close(*([each, *torch.autograd.grad(each, (q, k, v), gradient)] for each in results), equal_nan=True, **HALF)
    (variant,) = compiled_only(compiled, traces=1).variants
    assert "bmm(" not in variant.pieces[0].texts["plan"] + variant.pieces[0].texts["plan of backward"]
    assert count_sites(compiled) == 1 and len(offered) == 1 and len(offered[0]) > 1


def test_written_out_attention_is_fused_in_a_checkpoint_and_with_a_mask_of_keys():
    def plain(q, k, v, mask):
        return (q @ k.mT / 4 + mask).softmax(-1) @ v

    def function(q, k, flat, mask):
        return checkpoint(plain, q, k, flat[3:].view(2, 1, 21, 24), mask, use_reentrant=False)

    q, k, flat = (torch.randn(each).cuda().half().requires_grad_() for each in ((2, 1, 17, 16), (2, 1, 21, 16), 1011))
    mask = torch.full((2, 1, 1, 21), torch.finfo(torch.float16).min, dtype=torch.float16, device="cuda")
    mask[1, ..., :5] = 0
    compiled = magi_compile(function, dynamic_arg_dims={})
    close(with_gradients(compiled, q, k, flat, mask), with_gradients(function, q, k, flat, mask), **HALF)
    assert count_sites(compiled) == 1


def _learns_the_mask(q, k, v, mask):
    return written_out(q, k, v, mask + q[..., :1])


def _scores_with_no_gradient(q, k, v, mask):
    with torch.no_grad():
        scores = q @ k.mT
    return (scores + mask).softmax(-1) @ v + q * k


def _clears_the_mask(q, k, v, mask):
    return written_out(q, k, v, mask := mask.clone()) + mask.zero_()[:, :1]


def test_written_out_attention_stays_where_fusing_would_change_a_gradient():
    def function(*given):
        return sum(each(*given) for each in (_learns_the_mask, _scores_with_no_gradient, _clears_the_mask)) / 4

    q, k, v = (torch.randn(1, 2, 16, 16).cuda().bfloat16().requires_grad_() for _ in range(3))
    compiled, given = magi_compile(function, dynamic_arg_dims={}), (q, k, v, torch.randn(16, 16).cuda().bfloat16())
    close(with_gradients(compiled, *given), with_gradients(function, *given), **HALF)
    assert not any("attention" in each.texts["plan"] for each in compiled_only(compiled).variants[0].pieces)
