"""Which attention masks are dropped on a GPU, and that the results are still eager's."""

import math

import pytest
import torch
from support import close, compiled_and_eager, compiled_only
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from magi_compiler import magi_compile
from magi_compiler._torch import state
from magi_compiler.kernels.sites.attention import named
from magi_compiler.passes import needless_masks

gpu = pytest.mark.gpu
sdpa = F.scaled_dot_product_attention
HALF = {"rtol": 3e-2, "atol": 3e-2}


@pytest.fixture
def found(monkeypatch):
    """What each traced call of attention has after the pass: "mask", "causal" or "none"."""
    kinds, real = [], needless_masks.rewrite

    def rewrite(module, config):
        real(module, config)
        for call in module.graph.find_nodes(op="call_function", target=state.ATTENTION):
            given = named(call.args, call.kwargs)
            kinds.append("mask" if given.get("attn_mask") else "causal" if given.get("is_causal") else "none")

    monkeypatch.setattr(needless_masks, "rewrite", rewrite)
    return kinds


def heads(tokens, **options):
    return torch.randn(1, tokens, 2, 8, **{"device": "cuda", **options}).transpose(1, 2)


def ones(m, n):
    return torch.ones(m, n, dtype=torch.bool, device="cuda")


def at(*bounds, **options):
    return torch.arange(*bounds, device="cuda", **options)


def hidden(m, n):
    return torch.full((m, n), -math.inf, device="cuda")


def causal_masks(q, m, n):
    yield ones(m, n).tril()
    yield ~torch.triu(ones(m, n), diagonal=1)
    yield ones(n, m).triu().t().contiguous()
    yield torch.triu(hidden(m, n), 1)
    yield (at(m).view(-1, 1) >= at(n))[None, None].expand(1, 2, -1, -1)
    yield q.new_zeros(m, n).masked_fill(at(3, n + 3) > at(m).unsqueeze(1) + 3, -math.inf)
    yield torch.where(torch.ones(m + 2, n + 2, device="cuda").tril()[2:, 2:] == 1, 0.0, -math.inf)


def full_masks(q, m, n):
    yield ones(m, n)
    yield q.new_zeros(1, 1, 1, n)
    yield ones(m, n).tril(n - 1)
    yield (at(m)[:, None] >= 0) & (at(n) < n)


def near_misses(q, m, n):
    yield ones(m, n).tril(1)
    yield ones(m, n).tril(-1)
    yield ones(m, n).tril(n - 2)
    yield ones(m, n).triu()
    yield ones(m, n).tril(n - m)  # it ends at the bottom right corner
    yield ones(m, n).tril() & (at(m)[:, None] - at(n) < 6)  # a window that only the second call outgrows
    yield ones(m, n).tril() | (at(n) < 2)
    yield ones(1, n).tril()
    yield ones(m + 1, n).tril()[1:]
    yield ones(m, n).tril().float()  # a bias of 1
    yield at(m, dtype=torch.bfloat16)[:, None] >= at(n, dtype=torch.bfloat16)  # which rounds from 256 on
    yield ones(m, n).tril().double().view(torch.long) == 1
    yield torch.full((m, n), -1e4, device="cuda").triu(1)
    yield at(m)[:, None] >= torch.diff(at(n), prepend=at(1) - 2).cumsum(0) - 1


def changing_masks(q, m, n):
    yield ones(m, n).tril() & (q[0, 0, :, :1] < 2)
    written = ones(m, n).tril()
    yield written
    written[:, 1].fill_(True)
    yield written
    base = ones(m, n)
    view = base[None, None]
    base[-1, 1:] = False
    yield view


@gpu
@pytest.mark.parametrize(
    ("masks", "kind"), [(causal_masks, "causal"), (full_masks, "none"), (near_misses, "mask"), (changing_masks, "mask")]
)
def test_masks_at_dynamic_sizes(found, masks, kind):
    def attend(q, k):
        return [sdpa(q, k, k, mask) for mask in masks(q, q.size(2), k.size(2))]

    compiled = magi_compile(attend, dynamic_arg_dims={"q": 2, "k": 2})
    for sizes in ((5, 5), (13, 10), (3, 7)):
        q, k = map(heads, sizes)
        close(compiled(q, k), expected := attend(q, k))
    assert found[: len(expected)] == [kind] * len(expected)
    compiled_only(compiled)


@gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_query_after_a_cache_sees_every_key_and_two_do_not(found, mode):
    def attend(q, k):
        m, n = q.size(2), k.size(2)
        return sdpa(q, k, k, (at(n) <= at(m).reshape(-1, 1) + (n - m)).to(torch.bool).contiguous())

    compiled = magi_compile(attend, dynamic_arg_dims={"k": 2})
    with mode():
        for q, k in ((heads(1), heads(5)), (heads(1), heads(9)), (heads(2), heads(5))):
            close(compiled(q, k), attend(q, k))
    assert found == ["none", "mask"]


@gpu
def test_a_mask_that_is_an_input_stays_and_so_does_one_under_a_chosen_kernel(found):
    def attend(q, given):
        mask = ones(6, 6).tril()
        with sdpa_kernel(SDPBackend.MATH):
            chosen = sdpa(q, q, q, mask)
        return chosen, sdpa(q, q, q, given), sdpa(q, q, q, mask, scale=-1.0)

    compiled, q, given = magi_compile(attend, dynamic_arg_dims={}), heads(6), ones(6, 6).tril()
    close(compiled(q, given), attend(q, given))
    close(compiled(q, given.logical_not_()), attend(q, given))
    assert found == ["mask"] * 3


@gpu
@pytest.mark.slow
def test_gradients_under_autocast(found, inductor):
    def attend(q, k):
        with torch.autocast("cuda", torch.bfloat16):
            return sdpa(q, k, k, hidden(q.size(2), k.size(2)).triu(1))

    compiled = magi_compile(attend, dynamic_arg_dims={"q": 2, "k": 2})
    given = [heads(each).requires_grad_() for each in (7, 9)]
    results = [each(*given) for each in (compiled, attend)]
    close(*[(y, torch.autograd.grad(y.sum(), given)) for y in results], **HALF)
    assert found == ["causal"] and results[0].stride() == results[1].stride()
    compiled_only(compiled)


@gpu
def test_the_result_keeps_its_layout_where_another_kernel_has_another(found):
    def attend(q):
        return sdpa(q, q, q, ones(8, 8).tril())

    compiled, q = magi_compile(attend, dynamic_arg_dims={}), heads(8, dtype=torch.bfloat16).contiguous()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        close(compiled(q), attend(q), check_stride=True, **HALF)
    assert found == ["mask"]


def test_the_cpu_keeps_masks_since_nan_spreads_differently_without(found):
    def attend(q, k):
        mask = torch.ones(5, 5, dtype=torch.bool)
        return sdpa(q, k, k, mask), sdpa(q, k, k, mask.tril())

    q, k = heads(5, device="cpu"), heads(5, device="cpu")
    q[0, 0, 0, 0] = k[0, 1, -1, 0] = math.nan
    close(magi_compile(attend)(q, k), attend(q, k))
    assert found == ["mask"] * 2


@gpu
@pytest.mark.slow
def test_transformers_makes_no_mask_of_its_own_in_training_or_decoding(found):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=3, eos_token_id=None, **sizes)
    model, eager = compiled_and_eager(transformers.LlamaForCausalLM(config).cuda().bfloat16())
    ids = torch.randint(1, 50, (2, 17), device="cuda")
    for each in (model, eager):
        each(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    close(*([weight.grad for weight in each.parameters()] for each in (model, eager)), **HALF)
    with torch.no_grad():
        caches = [each.eval()(input_ids=ids, use_cache=True).past_key_values for each in (model, eager)]
        steps = [each(input_ids=ids[:, :1], past_key_values=x) for each, x in zip((model, eager), caches, strict=True)]
    close(*(each.logits for each in steps), **HALF)
    assert found == ["causal"] * 6 + ["none"] * 3
    compiled_only(model, traces=3)
